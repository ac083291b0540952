"""A case, its nested sets, the kernels that count them, and the case table."""
