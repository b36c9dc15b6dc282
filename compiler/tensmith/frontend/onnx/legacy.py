"""Restates a node from before opset 7 as the importers know it.

`consumed_inputs` and `output_sequence` were hints, and mean nothing to a result. Nor does `is_test`
here: as from opset 7 on, a node that gives no statistics is read for inference.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensmith.frontend.graph import Graph
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.site import normal_axis
from tensmith_dialect.types import I64

from .node import Item, Node
from .package import TensorProto


def upgraded(g: Graph, n: Node, inputs: Sequence[Item]) -> tuple[Node, Sequence[Item]]:
    if n.version >= 7:
        return n, inputs
    return replace(n, attributes={**n.attributes, **_attributes(n)}), _inputs(g, n, inputs)


def _attributes(n: Node) -> dict[str, Any]:
    match n.op, n.version:
        case "Cast", 1:
            if (name := n["to"].upper()) not in TensorProto.DataType.keys():  # noqa: SIM118
                raise CompileError(f"ONNX has no element type '{n['to']}'")
            return {"to": TensorProto.DataType.Value(name)}
        case "Clip", 1:
            return {"min": -math.inf, "max": math.inf, **n.attributes}
        case "Concat", 1:
            return {"axis": 1, **n.attributes}
        case "GRU", 1 if n["direction"] == "foward":  # so the schema spells its default
            return {"direction": "forward"}
        case "Pad", 1:
            return {"pads": n["paddings"]}
        case "Split", 1:
            return {"axis": 0, **n.attributes}
        case "Upsample", 1:
            return {"scales": [1.0, 1.0, n["height_scale"], n["width_scale"]]}
    return {}


def _inputs(g: Graph, n: Node, inputs: Sequence[Item]) -> Sequence[Item]:
    match n.op, n.version, inputs:
        case _, _, [Value() as a, Value() as b] if n["broadcast"]:
            return a, _aligned(g, a, b, n["axis"])
        case "PRelu", _, [Value() as x, Value() as slope] if slope.tensor.rank == 1 < x.tensor.rank:
            return x, _aligned(g, x, slope, 1)  # a slope for each channel
        case "Reshape", 1, [x]:
            if n["shape"] is None:
                raise CompileError("it lacks the attribute 'shape'")
            return x, g.vector(tuple(n["shape"]))
        case "Split", 1, [x, Value() as lengths]:
            return x, g.to(lengths, I64)
        case "Tile", 1, [Value() as x, Value() as tiles, Value() as axis]:
            count, along = (g.size_in(g.to(each, I64)) for each in (tiles, axis))
            repeats = [1] * x.tensor.rank
            at = normal_axis(g.number(along), len(repeats))
            return x, g.vector((*repeats[:at], count, *repeats[at + 1 :]))
    return inputs


def _aligned(g: Graph, a: Value, b: Value, axis: int | None) -> Value:
    """`b`, such that its first axis broadcasts along `axis` of `a`."""
    if b.tensor.count == 1:
        return g.shaped(b, ())
    if axis is None:
        return b
    after = a.tensor.rank - normal_axis(axis, a.tensor.rank) - b.tensor.rank
    if after < 0:
        raise CompileError(f"a {b.type} does not fit into a {a.type} from axis {axis} on")
    return g.shaped(b, (*b.tensor.shape, *[1] * after))
