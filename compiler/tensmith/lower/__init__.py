"""The passes that take kernels to loop functions."""
