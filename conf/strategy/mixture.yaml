# One level for all, valid for a stated mix of the sites.
_target_: fedcrc.strategies.mixture.Mixture
