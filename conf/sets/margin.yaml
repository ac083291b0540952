# Thresholds down to 0.002, then margins around that set.
name: margin
unit: auto # mm where files have a spacing, else diagonal: a share of the image's diagonal
