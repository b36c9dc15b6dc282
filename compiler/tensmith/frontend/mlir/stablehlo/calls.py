"""Calls, which are inlined, and what JAX adds to a module whose shapes are symbolic."""

from __future__ import annotations

import operator
import re
from dataclasses import replace
from typing import Any

from tensmith.frontend.mlir.nodes import Node, Region
from tensmith.frontend.mlir.translate import IMPORTERS, Translator, importer
from tensmith.frontend.symbolic import is_symbolic
from tensmith_dialect.ir import Value

from .regions import spellings

# Python's a // b and a % b, as JAX spells them. As ops on sizes they would each need guards.
_FLOORED = {
    "select(and(NE(sign(a),sign(b)),NE(remainder(a,b),0)),subtract(divide(a,b),1),divide(a,b))": (
        operator.floordiv
    ),
    "select(and(NE(LT({r},0),LT({b},0)),NE({r},0)),add({r},{b}),{r})".format(
        b=(_DIVISOR := "select(EQ(b,0),1,b)"), r=f"remainder(a,{_DIVISOR})"
    ): operator.mod,
}


@importer("func.call")
def _call(t: Translator, n: Node, *arguments: Any) -> list[Any]:
    callee = t.function(n["callee"])
    return _of_sizes(t, callee, *arguments) or t.run(callee, *arguments)


def _of_sizes(t: Translator, callee: Region, *arguments: Any) -> list[Value] | None:
    """Every function of an export takes the dimension variables first."""
    g = t.g
    known = [g.known[x] for x in arguments[-2:] if x in g.known and not x.tensor.rank]
    if len(known) != 2 or not any(map(is_symbolic, known)):
        return None
    names = "ab".rjust(len(arguments), "_")
    spelled = spellings(t, callee, dict(zip(callee.arguments, names, strict=True)))
    divisions = [_FLOORED.get(spelled.get(x, "")) for x in callee.results]
    element, (a, b) = arguments[-1].tensor.element, (x.item() for x in known)
    if None in divisions or element.kind != "signed" or not g.at_least(b, 1, True):
        return None
    return [g.to(g.size(divide(a, b)), element) for divide in divisions if divide]


@importer("stablehlo.composite")
def _composite(t: Translator, n: Node, *operands: Value) -> Any:
    """An export wraps a CHLO op in one."""
    if (name := n["name"]) in ("chlo.top_k", "chlo.erf"):
        op = replace(n, name=name, attributes=n.get("composite_attributes", {}))
        return IMPORTERS[name](t, op, *operands)
    return t.run(t.function(n["decomposition"]), *operands)


@importer("the custom call @shape_assertion")
def _shape_assertion(t: Translator, n: Node, flag: Value, *shown: Value) -> list[Value]:
    def size(place: re.Match[str]) -> str:
        x = shown[int(place[1])]
        return str(t.g.known[x].item()) if x in t.g.known else "?"

    t.check(flag, re.sub(r"\{(\d+)\}", size, n["error_message"]))
    return []


importer("the custom call @mhlo.erf")(lambda t, n, x: t.g.erf(x))
importer(
    "stablehlo.optimization_barrier",
    "sdy.sharding_constraint",
    *(f"the custom call @{name}" for name in ("Sharding", "annotate_device_placement")),
)(lambda t, n, *operands: [*operands])
