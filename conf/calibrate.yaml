# fedcrc calibrate
defaults:
  - data: synthetic
  - strategy: hierarchical
  - loss: voxels
  - sets: margin
  - grid: logit
  - engine: inline
  - _self_

alpha: 0.1 # the mean loss that is allowed
structures: {} # what to outline: [a, b], or by name its labels, channels, alpha and loss
review: 0 # the share of all cases, the most doubtful, that a person will check
privacy: # differential privacy of the totals, for mixture, pooled and shrinkage
  epsilon: null # for all structures together; null adds no noise
  delta: null # null is 1e-6
  colluding_sites: null # how many sites may share their noise with the coordinator; null is 1
seed: 42 # of simulate's split, and of simulated noise
empty: exclude # cases without the structure stay out of the risk; zero counts them as 0
min_cases: 0 # a simulated site with fewer patients sends no summary, as a deployed one under 5
trial: false # with engine=deployed, true changes no hospital's calibration
out: null # a new folder under outputs/
