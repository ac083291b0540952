"""What the coordinator asks, what a site answers, and the calibration that comes of it."""
