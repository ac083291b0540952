# The Flower apps in this process.
name: inline
timeout: 600 # seconds, for each wait
