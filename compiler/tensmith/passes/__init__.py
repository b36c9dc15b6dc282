"""What every pass stands on: the pass manager, and the compiler's discardable attributes."""
