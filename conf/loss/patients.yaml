# alpha bounds the share of patients with more than `limit` missed.
defaults:
  - voxels
  - _self_

name: patients
