"""Compiles and launches HIP source, on an AMD GPU or on the host."""
