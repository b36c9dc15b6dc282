"""Writes loop IR from Python."""
