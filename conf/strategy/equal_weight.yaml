# One level for all, with every site counting the same.
_target_: fedcrc.strategies.equal_weight.EqualWeight
