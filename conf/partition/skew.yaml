# Patients are dealt at random to sites of growing sizes.
name: skew
sites: 20
skew: linear # or square, or exponential
