"""ONNX's and NumPy's names for the kinds of graph.compare, graph.reduce and graph.scan.

They exist only in the text: the parser writes each as the op that it stands for.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensmith_dialect.attributes import INTEGER, Attribute
from tensmith_dialect.ir import Attributes

from .reductions.reduction import OPS
from .reductions.scan import SCANNING

_REDUCE = next(op for op in OPS if op.name == "graph.reduce").attributes


@dataclass(frozen=True)
class Shorthand:
    op: str
    kind: str
    attributes: Mapping[str, Attribute]

    def expand(self, given: Attributes) -> dict[str, Any]:
        expanded = {"kind": self.kind, **given}
        if self.op == "graph.reduce" and (axis := self.attributes.get("axis")):
            expanded["axes"] = (expanded.pop("axis", axis.default),)
        return expanded


_COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "less_or_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "greater_or_equal": "ge",
}
_OVER_AXES = {name: _REDUCE[name] for name in ("axes", "keepdims", "noop_with_empty_axes")}
_ALONG_AXIS = {"axis": INTEGER.optional(0)} | {
    name: _REDUCE[name] for name in ("keepdims", "select_last_index")
}
_RUNNING = {"axis": INTEGER.optional(0)} | {
    name: SCANNING[name] for name in ("exclusive", "reverse")
}

SHORTHANDS: Mapping[str, Shorthand] = {
    **{
        f"graph.{name}": Shorthand("graph.compare", kind, {}) for name, kind in _COMPARISONS.items()
    },
    **{
        f"graph.reduce_{kind}": Shorthand("graph.reduce", kind, _OVER_AXES)
        for kind in ("sum", "prod", "max", "min", "mean", "l2")
    },
    **{
        f"graph.{name}": Shorthand("graph.reduce", name.replace("_", ""), _ALONG_AXIS)
        for name in ("argmax", "arg_max", "argmin", "arg_min")
    },
    **{f"graph.cum{kind}": Shorthand("graph.scan", kind, _RUNNING) for kind in ("sum", "prod")},
}
