"""Sorts of runs, and their merges."""
