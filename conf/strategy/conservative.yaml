# The largest of mixture's level and every site's shrinkage level.
_target_: fedcrc.strategies.conservative.Conservative
n0: 19
