"""A program's constants: read from users' files, and filled into compiled programs."""
