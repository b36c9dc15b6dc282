"""The passes that take graph IR to graph IR."""
