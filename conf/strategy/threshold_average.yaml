# One level for all, from a single number per site.
_target_: fedcrc.strategies.threshold_average.ThresholdAverage
