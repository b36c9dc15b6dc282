"""`grad` of NumPy code. The function is traced into a block of its own, which is differentiated."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensmith.frontend.gradient import Request
from tensmith.frontend.recognize import recognize
from tensmith.graph.gradient.reverse_mode import with_gradients
from tensmith_dialect.backward import has_cotangent
from tensmith_dialect.builder import Builder, rewrite_block
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops import flow

from .arrays import Traced
from .control import Leaf, region
from .numbers import number, polynomial_of
from .tracer import RUNNING, current, refusal
from .trees import leaves_of, mapped, paths_in, rebuilt


def gradient_of(
    function: Callable[..., Any], request: Request, jit: Callable[[Any], Any]
) -> Callable[..., Any]:
    """Outside a trace, what it gives compiles itself."""
    if request.names is not None:
        raise CompileError("wrt names a module's tensors: choose a function's arguments by argnums")
    value, aux = request.value, request.aux

    @functools.wraps(function, updated=())
    def gradient(*given: Any, **named: Any) -> Any:
        if RUNNING.tracer is None:
            return compiled[0](*given, **named)
        chosen = request.positions_among(len(given))
        result, gradients = _traced(function, given, named, chosen, aux)
        found = tuple(gradients) if isinstance(request.argnums, tuple) else gradients[0]
        return (result, found) if value else (found, result[1]) if aux else found

    compiled = (jit(gradient),)
    return gradient


def _variable(name: str, x: Any) -> Leaf:
    is_number = isinstance(x, Traced | int | float | complex) or hasattr(x, "dtype")
    if not is_number or not has_cotangent((leaf := Leaf.of(x)).value):
        kind = x.dtype if hasattr(x, "dtype") else type(x).__name__
        raise refusal(f"only floats have a gradient, but {name} has the type {kind}")
    return leaf


def _loss_in(result: Any, aux: bool) -> Leaf:
    if aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise refusal("with has_aux, the function has to give a pair: a number, and anything else")
    loss = result[0] if aux else result
    if not isinstance(loss, Traced | int | float) and not hasattr(loss, "dtype"):
        hint = ": has_aux=True takes a pair" * (type(loss) is tuple and not aux)
        kind = type(loss).__name__
        raise refusal(f"a gradient is that of one real number, not of a {kind}{hint}")
    if (type_ := (leaf := Leaf.of(loss)).value.tensor).rank or not type_.element.is_float:
        hint = ": reduce it, for example with np.sum" * bool(type_.rank)
        raise refusal(f"a gradient is that of one real number, not of a {type_}{hint}")
    return leaf


def _traced(
    function: Callable[..., Any],
    given: Sequence[Any],
    named: Mapping[str, Any],
    chosen: Sequence[int],
    aux: bool,
) -> tuple[Any, list[Any]]:
    """The function's result, and a gradient for each chosen argument.

    It sees new values in place of those arguments. So what it reads by another way, as from a
    closure, stays constant even where that is the same array.
    """
    g, trees = current(), [given[at] for at in chosen]
    names = (path for at in chosen for path in paths_in(given[at], f"argument {at}"))
    pairs = zip(names, leaves_of(trees), strict=True)
    leaves = [_variable(name, x) for name, x in pairs if x is not None]
    variables = [Value(leaf.value.type) for leaf in leaves]

    def holding(values: Sequence[Value]) -> list[Any]:
        rest = map(Leaf.holding, leaves, values)
        return list(mapped(lambda x: None if x is None else next(rest), trees))

    with g.nested() as ops, region() as written:
        own = dict(zip(chosen, holding(variables), strict=True))
        result = function(*(own.get(at, x) for at, x in enumerate(given)), **named)
        loss, others = _loss_in(result, aux), leaves_of(result[1]) if aux else []
        passed = [loss, *(Leaf.of(x) for x in others if _is_computed(x))]
        g.create(flow.YIELD, [*(x.value for x in passed), *(x.value for x in written)])
    actual = dict(zip(variables, (leaf.value for leaf in leaves), strict=True))
    results, gradients = _differentiated(ops, actual)
    for buffer, value in zip(written, results[len(passed) :], strict=True):
        buffer.assign(value)
    found, *rest = map(Leaf.holding, passed, results)
    if aux:
        outside = (rest.pop(0) if _is_computed(x) else _outside(x) for x in others)
        return (found, rebuilt(result[1], outside)), holding(gradients)
    return found, holding(gradients)


def _is_computed(x: Any) -> bool:
    return isinstance(x, Traced) and polynomial_of(x) is None


def _outside(x: Any) -> Any:
    return number(x.polynomial) if isinstance(x, Traced) else x


def _differentiated(
    ops: Sequence[Op], actual: dict[Value, Value]
) -> tuple[Sequence[Value], Sequence[Value]]:
    """Appends both passes to the trace, with the `actual` values in place of the variables."""
    g, b = current(), Builder()
    *named, end = recognize(Function("", Block((), ops), (), ())).body.ops
    b.taken_sizes = g.taken_sizes
    results, gradients = with_gradients(b, named, end.operands, [*actual])
    b.create(flow.YIELD, [*results, *gradients])
    b.renamed = dict(actual)
    *both, end = rewrite_block(b, Block((), b.ops), lambda *_: None).ops
    g.ops += both
    return end.operands[: len(results)], end.operands[len(results) :]
