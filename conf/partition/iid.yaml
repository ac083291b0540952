# Patients are dealt at random to sites of one size.
name: iid
sites: 20
