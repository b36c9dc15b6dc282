"""These ops have their weights in attributes, as lists or as tensors."""

from __future__ import annotations

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node
from tensmith.frontend.source import Unsupported
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import Array

ML = "ai.onnx.ml"


def array_in(g: Graph, n: Node, *names: str, default: Array | None = None) -> Array:
    """The first of these attributes that the node has, as a vector."""
    for given in (n[name] for name in names):
        if isinstance(given, Value):
            return g.contents(given).ravel()
        if given is not None and given != []:
            array = np.ravel(given)
            return array.astype(np.float32) if array.dtype.kind == "f" else array
    if default is not None:
        return default
    if any(name.endswith("_strings") for name in n.attributes):
        raise Unsupported("there are no strings")
    raise CompileError(f"it lacks the attribute '{names[0]}'")
