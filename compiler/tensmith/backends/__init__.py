"""From loop IR to code that a device runs."""
