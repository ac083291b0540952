"""Studies and benchmarks: one runnable module for each claim in the docs."""
