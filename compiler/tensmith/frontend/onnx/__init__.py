"""The front end for ONNX models. Importing this needs the `onnx` package."""

from tensmith_dialect.errors import ResourceError

try:
    import onnx as _onnx  # noqa: F401
except ImportError:
    raise ResourceError("reading an ONNX model needs a package: pip install onnx") from None
