# fedcrc overlay
defaults:
  - data: folders
  - _self_

data:
  values: null # as calibrated; logits or probabilities, if these files differ in that
calibration: ??? # a calibration.json
site: null # may be left out where the calibration holds one site
structure: null # which of several
new_site: false # true serves a hospital that took no part
count: 6 # how many cases to draw, the most missed first
out: null # a new folder under outputs/
