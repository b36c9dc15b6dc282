"""The two modules of the `onnx` package that reading a model needs: its messages and its schemas.

`import onnx` also imports ml_dtypes, which under NumPy 2.4 takes longer than compiling a small
model. Neither of these modules needs the rest of the package, so they are loaded without it. Code
that needs more, such as shape inference, imports `onnx` where it does.
"""

from __future__ import annotations

import os
import sys
import threading
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tensmith_dialect.errors import ResourceError

_MESSAGES, _NATIVE = "onnx.onnx_ml_pb2", "onnx.onnx_cpp2py_export"


class _Parts:
    """Loads each of the two modules once, whether this package asks first or `import onnx` does,
    on whichever thread. A native module cannot be loaded twice."""

    def __init__(self) -> None:
        self._loaded: dict[str, ModuleType] = {}
        self._lock = threading.RLock()

    def load(self, spec: ModuleSpec) -> ModuleType:
        with self._lock:
            if spec.name not in self._loaded and spec.loader:
                spec.loader.exec_module(module := module_from_spec(spec))
                # One from pybind11 enters itself, and `import onnx` would then not bind its name.
                sys.modules.pop(spec.name, None)
                self._loaded[spec.name] = module
            return self._loaded[spec.name]

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in (_MESSAGES, _NATIVE) or not (found := _spec_of(name)):
            return None
        return ModuleSpec(name, self, origin=found.origin, loader_state=found)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.load(spec.loader_state)

    def exec_module(self, module: ModuleType) -> None:
        """It has run."""


_PARTS = _Parts()
if "onnx" not in sys.modules:
    sys.meta_path.insert(0, _PARTS)


def _spec_of(name: str) -> ModuleSpec | None:
    package = find_spec("onnx")
    return package and PathFinder.find_spec(name, package.submodule_search_locations)


@cache
def _part(name: str) -> Any:
    try:
        if "onnx" not in sys.modules and _PARTS in sys.meta_path and (spec := _spec_of(name)):
            return _PARTS.load(spec)
        import_module("onnx")
        return import_module(name)
    except ImportError as error:
        cause = "" if error.name == "onnx" else f" ({error})"
        raise ResourceError(
            f"reading an ONNX model needs a package: pip install onnx{cause}"
        ) from None


def schemas() -> Any:
    """What `onnx.defs` wraps."""
    return _part(_NATIVE).defs


def newest_opset() -> int:
    return int(schemas().schema_version_map()[""][1])


def build() -> str:
    """Tells this installation from any other. Asking for its version would list every package."""
    spec = _spec_of(_NATIVE)
    if not spec or not spec.origin:
        return str(import_module("onnx").__version__)
    status = os.stat(spec.origin)
    return f"{spec.origin} {status.st_size} {status.st_ctime_ns}"


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        SparseTensorProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(_part(_MESSAGES), name)


__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "SparseTensorProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
]
