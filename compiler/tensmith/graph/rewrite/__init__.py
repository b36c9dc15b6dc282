"""Rewrites change what is computed, so each needs a licence from the numerics profile."""
