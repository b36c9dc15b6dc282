"""Turns a loop of the graph into a loop inside one kernel."""
