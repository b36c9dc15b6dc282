"""The importers of linalg and the dialects that go with it, which register themselves."""

from . import affine, control, linalg, scalars, tensors  # noqa: F401
