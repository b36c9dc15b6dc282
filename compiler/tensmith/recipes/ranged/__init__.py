"""A product that also finds the extremes of each run of its columns."""
