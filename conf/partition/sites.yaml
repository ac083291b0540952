# The real sites. Each one's patients stand for its population, and calibration draws from them.
name: sites
