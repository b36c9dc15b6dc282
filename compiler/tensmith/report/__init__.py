"""The plan as data, for `program.plan` and the commands."""
