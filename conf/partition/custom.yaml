# Any partitioner of Flower Datasets. Add its arguments as +partition.NAME=VALUE.
_target_: ???
sites: 20 # its num_partitions
by: site # its partition_by
