# Small synthetic 3-D volumes, at sites whose true risks are known.
kind: synthetic
sites: null # how many; null is one per size
# Cases per site, repeated as needed. These are FeTS-2022's.
sizes: [511, 6, 15, 47, 22, 34, 12, 8, 8, 14, 11, 35, 6, 13, 30, 9, 382, 33, 35, 7]
shape: [24, 24, 24] # voxels of 2 mm
shift: 1.0 # how much sites differ; 0 makes them alike
seed: 0 # of the population; the top-level seed only splits it
truth_cases: 1000 # further cases that give a site's true risk; 0 does without
model: null # a, b, c, d or e, each with other faults; null is a
models: null # for an ensemble; null is [a, b]
own_models: false # with engine=deployed, true lets the hospitals hold different models
