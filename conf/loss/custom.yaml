# Your own function or class. Add its options as +loss.NAME=VALUE.
defaults:
  - voxels
  - _self_

name: null # what results call it; null goes by _target_
_target_: ???
