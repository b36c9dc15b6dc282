"""Depthwise convolutions and pools."""
