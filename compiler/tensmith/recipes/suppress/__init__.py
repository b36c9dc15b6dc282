"""Non-maximum suppression among the boxes whose scores have passed a threshold."""
