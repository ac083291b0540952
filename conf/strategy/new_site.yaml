# One level for all, valid for a hospital that took no part.
_target_: fedcrc.strategies.new_site.NewSite
