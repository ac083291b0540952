"""Differential privacy of the totals: parameters, accountant and mechanism."""
