"""Chooses how images and weights lie in memory."""
