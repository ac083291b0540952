# A table of each case's loss at each threshold, in place of masks and maps. Its thresholds are the levels.
kind: losses
table: ??? # CSV or .xlsx: case, and loss_0.9, loss_0.5, ...; or case, threshold and loss
encoding: null # of a text table that is not UTF-8, such as cp1252 or utf-16
site: site # the site's name, if there is no site column
columns: # their headings, or none, where fedcrc asks
  patient: null
  site: null
exclude: null # cases to leave out, as CASE or SITE/CASE; the result counts them
