"""Fourier transforms of a symbolic length, which the kernel plans as it runs."""
