# @package _global_
# The experiments of Shahid, "When Average Calibration Fails", on plain thresholds.
sweeps:
  # The main table and the alpha sweep
  - strategy=pooled,local,equal_weight,threshold_average alpha=0.05,0.1,0.15,0.2
    sets=threshold grid=uniform repeats=30
  # The n0 dial, at each alpha
  - strategy=shrinkage strategy.n0=1,3,5,7,9,11,13,15,17,19,21,25,30,40,50,loso
    alpha=0.05,0.1,0.15,0.2 sets=threshold grid=uniform repeats=30
  - strategy=conservative strategy.n0=9 sets=threshold grid=uniform repeats=30
  - strategy=lagrangian strategy.cap=null,0.03 sets=threshold grid=uniform repeats=30
  # The ablations
  - strategy=shrinkage strategy.correction=false strategy.n0=9,15,19
    sets=threshold grid=uniform repeats=30
  - strategy=shrinkage strategy.n0=15 grid.size=50,100,500
    sets=threshold grid=uniform repeats=30
  # fedcrc's defaults, for comparison
  - strategy=hierarchical sets=margin grid=logit repeats=30
