"""Where cases come from: files, models, arrays or the synthetic population."""
