# Evenly spaced thresholds, as in the papers.
name: uniform
size: 200 # levels
