"""A program's constants: read from users' arrays and files, and filled into compiled programs."""
