"""Kernels with no reduction."""
