"""The language server: what the parser knows of a text, for an editor."""
