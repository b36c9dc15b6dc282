"""Sums of products, of floats and of quantized numbers."""
