# Thresholds evenly spaced in log-odds, where networks put their values.
name: logit
size: 200 # levels
