"""HIP source for AMD's GPUs."""
