"""From what users bring to a module."""
