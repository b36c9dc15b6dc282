"""Runs the loop dialect with NumPy, before and after `legalize`. It says what a renderer must do,
and shares nothing with the code generator."""
