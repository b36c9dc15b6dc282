"""The launcher that every kind of GPU shares. A device adds a driver, and a module of kernels."""
