# Apart from simulate.yaml, whose own override would win over an experiment's.
defaults:
  - calibrate
  - override engine: auto
