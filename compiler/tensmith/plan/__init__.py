"""Numbers the nodes, and selects a capsule for each."""
