"""Speed and memory, each as a ratio to an alternative that is timed in the same run."""
