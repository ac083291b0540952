# The smallest sets whose risks average to alpha.
_target_: fedcrc.strategies.lagrangian.Lagrangian
cap: null # how far above alpha a site's bound may go
