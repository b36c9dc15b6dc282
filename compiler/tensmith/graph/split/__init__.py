"""Cuts ops that are too long for one kernel, or for one thread, into parts."""
