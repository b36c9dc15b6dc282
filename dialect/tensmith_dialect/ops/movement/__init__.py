"""Ops that make or move elements, and compute none."""
