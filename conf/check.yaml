# fedcrc check
defaults:
  - data: folders
  - strategy: hierarchical
  - loss: voxels
  - sets: margin
  - grid: logit
  - _self_

alpha: 0.1 # these as in calibrate, whose outlines are shown
structures: {}
review: 0
privacy: {epsilon: null, delta: null, colluding_sites: null}
empty: exclude
min_cases: 0
