"""The front end for NumPy code, which it runs on stand-ins for the arrays."""
