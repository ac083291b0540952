# Learn-then-test over blends and votes of several models.
_target_: fedcrc.strategies.ltt_ensemble.LttEnsemble
delta: 0.1 # the chance that the promise fails
family: blends # or votes, or both
blends: null # weights per model, as [[0.5, 0.5], [1, 0]]; null is a grid in quarters
vote_weights: null # one per blend; null is equal
quorums: [0.2, 0.4, 0.6, 0.8] # a voxel needs more than this share of the votes
shares: null # of delta, one per trajectory, adding up to delta; null is equal
p_value: hinge # or hoeffding_bentkus, or prw
testing: fixed_sequence # or bonferroni, or holm
per_site: false # true: each site tests and chooses alone
