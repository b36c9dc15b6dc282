"""Python's own plumbing, which knows nothing of the IR."""
