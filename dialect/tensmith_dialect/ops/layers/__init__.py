"""Ops on images, grids and positions."""
