"""Turns a loop of the graph into a loop inside one kernel."""

from tensmith_dialect.ops.flow import REPEAT, WHILE

LOOPS = (REPEAT, WHILE)  # that can move there
