"""Groups graph ops into kernels."""
