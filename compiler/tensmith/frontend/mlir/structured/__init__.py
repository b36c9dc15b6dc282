"""The importers of linalg, tensor, arith, math, complex and scf, which register themselves."""

from . import control, linalg, scalars, tensors  # noqa: F401
