# @package _global_
# Every strategy for one model, with and without margins.
sweeps:
  - strategy=pooled,mixture,local,equal_weight,threshold_average,new_site,shrinkage,conservative,lagrangian,hierarchical
    sets=threshold,margin seed=42,1337,2024
