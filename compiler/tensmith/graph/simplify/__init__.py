"""Passes over the graph dialect that change no bit of any result."""
