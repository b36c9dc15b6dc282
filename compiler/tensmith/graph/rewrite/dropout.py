"""Attention whose probabilities are scaled one by one, or zeroed, before they weigh the values.

With y = (p * m) v, the gradient has dp = (dy v^T) * m. So the sum of p dp along a row is still that
of y dy, and needs no pass over the tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tensmith_dialect.ir import Op, Value
from tensmith_dialect.types import F64

from .licensed import Graph
from .probabilities import Flow, has_product, slopes_in
from .weighing import are_turned, is_same

_Step = tuple[str, Value]  # what it does, and its factor or its condition
_LINEAR_IN = {"mul": (0, 1), "mul_no_nan": (0, 1), "div": (0,), "select": (1, 2)}


def result_and_cotangent(graph: Graph, flow: Flow, op: Op) -> tuple[Value, Value] | None:
    """y and dy, if `op` is the sum of p dp and the flow's one forward product is y."""
    if len(flow.forward) != 1 or not (slopes := slopes_in(graph, flow.source, op)):
        return None
    (forward,) = flow.forward
    p, scale, steps = _behind_scalings(graph, forward.operands[0], flow.matrices.__contains__)
    product, again, mirrored = _behind_scalings(graph, slopes, partial(has_product, graph))
    if p is not flow.source.result or not (matmul := graph.made_by(product, "matmul")):
        return None
    (dy, turned), pairs = matmul.operands, zip(steps, reversed(mirrored), strict=False)
    fits = (
        dy.type == forward.result.type
        and are_turned(turned, forward.operands[1])
        # The gradient of a division has the reciprocal, which is rounded.
        and math.isclose(scale, again, rel_tol=2.0 ** (-52 if p.tensor.element is F64 else -23))
        and len(steps) == len(mirrored)
        and all(name == other and is_same(y, x) for (name, x), (other, y) in pairs)
    )
    return (forward.result, dy) if fits else None


def _behind_scalings(
    graph: Graph, value: Value, leads_on: Callable[[Value], bool]
) -> tuple[Value, float, list[_Step]]:
    """What it is made from, the product of the literal factors, and the other steps."""
    scale, steps = 1.0, list[_Step]()
    while op := graph.made_by(value, *_LINEAR_IN):
        name = op.name.removeprefix("graph.")
        at = next((at for at in _LINEAR_IN[name] if leads_on(op.operands[at])), None)
        if at is None or op.operands[at].type != value.type:
            break
        others = [x for n, x in enumerate(op.operands) if n != at]
        number = graph.number_in(others[-1])
        if name == "select":
            if number != 0:
                break
            steps.append(("keep" if at == 1 else "drop", others[0]))
        elif number:
            scale *= 1 / number if name == "div" else number
        else:
            steps.append((name.removesuffix("_no_nan"), others[0]))
        value = op.operands[at]
    return value, scale, steps
