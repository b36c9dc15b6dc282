"""Tensmith behind ONNX's own interfaces. Importing this needs the `onnx` package."""

import tensmith.frontend.onnx  # noqa: F401 (it says what to install)

from . import backend

__all__ = ["backend"]
