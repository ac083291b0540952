# One level for all, from every site's cases together.
_target_: fedcrc.strategies.pooled.Pooled
