"""The front end for NumPy code, which it runs on stand-ins for the arrays."""

from . import functions, ufuncs  # they fill the table of rules

__all__ = ["functions", "ufuncs"]
