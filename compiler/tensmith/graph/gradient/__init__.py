"""Reverse-mode differentiation. Each op's derivative stands in its record, in the dialect."""
