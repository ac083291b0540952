# fedcrc evaluate
defaults:
  - data: folders
  - engine: inline
  - loss: voxels # only to give a loss of your own again, as loss._target_
  - _self_

data:
  values: null # as calibrated; logits or probabilities, if these files differ in that
calibration: ??? # a calibration.json
structure: null # one of several, or a list; null is all
new_site: false # true gives sites that took no part the level for newcomers
out: null # a folder for result.json; by default nothing is written
