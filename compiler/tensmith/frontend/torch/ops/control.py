"""Branches, loops, assertions, and numbers that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tensmith.frontend.branches import branch, fail_if
from tensmith.frontend.graph import Graph
from tensmith.frontend.loops import Outcome, loop
from tensmith.frontend.torch.node import IMPORTERS, Node, Operand, imports, typed
from tensmith_dialect.ir import Value
from tensmith_dialect.types import I1

# Notes for PyTorch's own reasoning. What has to hold at run time has an assertion besides.
_NOTES = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
IMPORTERS.update(dict.fromkeys(_NOTES, lambda *_: None))


def _flag(g: Graph, x: Operand) -> Value:
    return g.shaped(typed(g, x, I1), ())


@imports("_local_scalar_dense", "item")
def _item(g: Graph, n: Node, x: Value) -> Value:
    widest = n.walk.symbols.value({"float": 0.0, "bool": False}.get(x.tensor.element.kind, 0))
    return g.to(g.shaped(x, ()), widest.tensor.element)


@imports("_assert_scalar", "_assert_async")
def _assert(g: Graph, n: Node, holds: Operand, message: str = "an assertion has failed") -> None:
    fail_if(g, g.not_(_flag(g, holds)), message)


@imports("higher_order.cond")
def _cond(
    g: Graph, n: Node, flag: Operand, yes: Any, no: Any, operands: Sequence[Any]
) -> list[Any]:
    def side(module: torch.fx.GraphModule) -> list[Value]:
        return _values(n, n.walk.inlined(module, operands))

    return [*branch(g, _flag(g, flag), lambda: side(yes), lambda: side(no))]


@imports("higher_order.while_loop")
def _while_loop(
    g: Graph, n: Node, test: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]
) -> list[Any]:
    def asked(values: Sequence[Any]) -> Outcome:
        return Outcome(values, goes_on=_flag(g, *n.walk.inlined(test, [*values, *others])))

    def step(number: Value, values: Sequence[Any]) -> Outcome:
        return asked(_values(n, n.walk.inlined(body, [*values, *others])))

    return [*loop(g, None, asked(_values(n, carried)), step).carried]


def _values(n: Node, items: Sequence[Any]) -> list[Any]:
    return [x if x is None or isinstance(x, Value) else n.walk.symbols.value(x) for x in items]
