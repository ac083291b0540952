# alpha bounds the mean share of a patient's lesions that are missed.
defaults:
  - voxels
  - _self_

name: lesions
