# Each group of patients is spread unevenly over the sites.
name: dirichlet
sites: 20
by: site # the groups: the site that a patient came from, or a manifest's column
alpha: 1.0 # the smaller, the more sites differ
