"""Compiles and launches Metal source, on an Apple GPU or on the host."""
