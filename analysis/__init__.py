"""Turns the studies' output into the tables and figures of the docs."""
