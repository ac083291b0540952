# Each site calibrates alone.
_target_: fedcrc.strategies.local.Local
