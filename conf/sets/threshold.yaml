# Thresholds alone, as in the papers.
name: threshold
