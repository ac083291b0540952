# Shrinkage that learns how much sites differ.
_target_: fedcrc.strategies.hierarchical.Hierarchical
confidence: 0.95 # the share of sites that should end at or under alpha
strict: false # true: each site's own cases must support its level too; takes 25 at alpha=0.1
