"""Ops that keep some elements, so that the data decides a size of their results."""
