# Real hospitals, through the coordinator that runs on this machine.
name: deployed
timeout: 120 # seconds, for the sites to be online and again for each round
folder: federation # the coordinator's folder
partial: false # true goes on without sites that fail, and records them
