"""Tensmith behind ONNX's own interfaces. Importing this needs the `onnx` package."""

from tensmith.frontend.onnx.package import schemas as _schemas

_schemas()  # without the package, this says what to install

from . import backend  # noqa: E402

__all__ = ["backend"]
