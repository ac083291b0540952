# fedcrc simulate and fedcrc sweep
defaults:
  - auto_engine
  - partition: none
  - _self_
  - optional experiment: null

calibration_share: 0.5 # of each site's patients, and at least 3
repeats: 1 # each with the next seed, so with a new partition and new cases
dial: [0.25, 0.5, 0.75, 1.5, 2] # with a partition: each rule is also asked for so many times alpha
# Compared where no strategy is named. The last is shown site by site.
compare: [pooled, local, equal_weight, shrinkage, lagrangian, hierarchical]
sweeps: [] # lines of overrides, each a grid of its own; experiments fill this
