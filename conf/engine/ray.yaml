# Flower's simulation engine.
name: ray
timeout: 600 # seconds, for each wait
address: null # HOST:PORT of an existing cluster; null starts a private Ray on loopback
cpus: 1 # on that cluster, for each site and each scoring task
gpus: 0 # on that cluster, for each scoring task
