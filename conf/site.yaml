# fedcrc site. What `init` and `join` are given is kept in the site's settings.yaml.
defaults:
  - data: folders
  - sets: margin # with grid: what is scored ahead; a request may ask for others
  - grid: logit
  - _self_

name: ??? # this hospital's name in the federation
structures: {} # as in calibrate; a calibration that is weaker than an alpha or loss here waits
min_cases: 5 # it sends no mean over fewer patients with the structure, or after fewer have changed
# What it gives. p90 and missed come close to single patients' values, so they are left out.
summaries: [risk, square, stretch, fpr, local_level, dice, iou, volume, lesions, patients, doubt]
share_curves: false # true lets the coordinator see its own curves, for strategies that need them
share_result: true # false keeps its level, counts and figures out of the coordinator's report
privacy: # with an epsilon, the site takes part only in differentially private runs
  epsilon: null # its total budget, over all runs and structures
  delta: null # null is 1e-6
  colluding_sites: null # runs must have noise for at least so many; null is 1
roster: null # a fingerprint: it takes part with exactly those sites; null pins the first run's
max_scorings: 8 # other sets, grids or ensembles that requests may make it score, in all
max_losses: 3 # other values of loss.cover, loss.min_voxels and loss.limit that it answers for, in all
max_tests: 20 # different questions that it answers on one set of new cases
max_levels: 500 # the finest grid that it answers on
max_alpha: null # a calibration above this waits for `fedcrc site accept`; 0 makes every one wait
new: # the cases for `evaluate`; each takes the place of the data setting of the same name
  root: null
  manifest: null
  masks: null
  predictions: null
  partition: null
