"""A CPU program as portable C11: a source file, its header and its weights."""
