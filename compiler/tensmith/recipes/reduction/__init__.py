"""Kernels that reduce rows, from a sum to a whole softmax."""
