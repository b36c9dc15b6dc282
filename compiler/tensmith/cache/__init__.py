"""What compilations remember: kernels, programs and tuning."""
