data:
  kind: folders
  root: DATA
  model: null
  models: null
  values: probabilities
  labels: null
  channels: null
  region: null
  skip_unpaired: false
  networks: {}
  own_models: false
sets:
  name: margin
  unit: auto
grid:
  name: logit
  size: 200
name: north
min_cases: 5
summaries:
- risk
- square
- stretch
- fpr
- local_level
- dice
- iou
max_scorings: 8
max_checks: 5
new:
  root: null
  manifest: null
  masks: null
  predictions: null
  partition: null
