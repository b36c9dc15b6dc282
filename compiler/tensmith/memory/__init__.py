"""Bufferization: writes in place, and the workspace's slots."""
