# @package _global_
# Shahid's grid for shrinkage: 15 n0, 4 alpha and 3 seeds.
sweeps:
  - strategy=shrinkage sets=threshold grid=uniform
    strategy.n0=1,3,5,7,9,11,13,15,17,19,21,25,30,40,50
    alpha=0.05,0.1,0.15,0.2 seed=42,1337,2024
