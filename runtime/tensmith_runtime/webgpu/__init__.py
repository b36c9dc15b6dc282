"""Launches an Executable's WGSL on any GPU that the `wgpu` package can open."""
