# Your own subclass of fedcrc.RiskStrategy. Add its options as +strategy.NAME=VALUE.
_target_: ???
