"""A Flower app that trains a small network on synthetic cases, and then calibrates it."""
