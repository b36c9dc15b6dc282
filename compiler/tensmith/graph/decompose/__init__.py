"""Writes composite ops in terms of those that fusion knows."""
