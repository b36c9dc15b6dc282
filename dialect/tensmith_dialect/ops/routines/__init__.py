"""Ops with an algorithm of their own: transforms, sorts and searches."""
