"""Reductions on a GPU."""
