"""What emitted programs share: kernels' symbols, constants, and their folder."""
