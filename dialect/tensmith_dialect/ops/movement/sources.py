"""Ops that make a tensor from no operand."""

from __future__ import annotations

import numpy as np

from tensmith_dialect.attributes import DENSE, INTEGER, SIZE, STRING
from tensmith_dialect.backward import ZERO
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.numerics import MOVES, Probe
from tensmith_dialect.ops.arithmetic import convert
from tensmith_dialect.site import Site, normal_axis
from tensmith_dialect.types import I64, NUMBERS, Array, TensorType


def _infer_iota(site: Site) -> TensorType:
    type = site.declared_tensor()
    site.element([type], NUMBERS)
    normal_axis(site["axis"], type.rank)
    return type


def _iota(op: Concrete) -> Array:
    shape = [1] * len(op.shape)
    shape[op["axis"]] = -1
    counts = convert(np.arange(op.shape[op["axis"]], dtype=np.int64), op.element)
    return np.broadcast_to(counts.reshape(shape), op.shape)


# fmt: off
OPS = (
    Definition("graph.constant", "A literal, written `graph.constant dense<...> : type`.", (),
               lambda site: site["value"].type, lambda op: op["value"].array(), {"value": DENSE},
               form="structure"),
    Definition("graph.parameter", "The tensor of this name among the program's `constants`.", (),
               Site.declared_tensor, attributes={"name": STRING}, form="structure"),
    Definition("graph.iota", "Each element's index along an axis.", (), _infer_iota, _iota,
               {"axis": INTEGER.optional(0)}, form="generator", promises=[MOVES],
               probes=[Probe(["M N"], {"axis": 1}, result="M N")], derivative=ZERO),
    Definition("graph.size", "The value of a size, as a `tensor<i64>`.", (),
               lambda site: TensorType((), I64), lambda op: np.array(op["of"], np.int64),
               {"of": SIZE}, form="generator", promises=[MOVES],
               probes=[Probe(["M N"], {"of": "M*N+1"}, result="")], derivative=ZERO),
)
# fmt: on
