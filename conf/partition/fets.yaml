# Patients are dealt at random to sites whose sizes are in FeTS-2022's proportions.
name: fets
sites: 20
