# Each site's curve is pulled toward the pooled one.
_target_: fedcrc.strategies.shrinkage.Shrinkage
n0: 19 # cases at which a site's own curve has half the weight; loso cross-validates it
correction: true # false drops the finite-sample terms, for the ablation
