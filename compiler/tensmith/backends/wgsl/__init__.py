"""The back end for WebGPU, whose language is WGSL."""
