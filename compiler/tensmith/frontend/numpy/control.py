"""Control flow with JAX's signatures. On plain arrays each is a Python loop or branch.

A body may write to the arrays that it carries, which are copies, and to traced arrays around it.
The op then carries those too.
"""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensmith.frontend import formulas
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Block, Value
from tensmith_dialect.ops import flow

from .arrays import Traced, asarray
from .functions.creation import full
from .memory import Buffer
from .numbers import Number, is_weak, number, polynomial_of
from .tracer import RUNNING, current, element_for, refusal
from .trees import arranged, flatten, leaves_of, mapped, rebuilt


@dataclass(frozen=True)
class Leaf:
    """A value that crosses a region's border, and what Python takes it for."""

    value: Value
    is_weak: bool
    is_scalar: bool
    is_ordered: bool

    @staticmethod
    def of(x: Any) -> Leaf:
        array = asarray(x)
        return Leaf(array.value, is_weak(x), array.is_scalar, array.is_ordered)

    def holding(self, value: Value) -> Traced:
        result = Number(value) if self.is_weak else Traced(value, self.is_scalar)
        result.buffer.is_ordered = self.is_ordered
        return result

    def fitted(self, other: Leaf) -> Leaf:
        """A Python number takes the type of what stands in its place elsewhere."""
        own, wanted = self.value.tensor.element.dtype, other.value.tensor.element.dtype
        joint = replace(self, is_ordered=self.is_ordered and other.is_ordered)
        if not self.is_weak:
            return joint
        dtype = np.result_type(wanted, own.type(0).item())
        return replace(other, value=current().to(self.value, element_for(dtype)))


def _leaves(tree: Any) -> tuple[Hashable, list[Leaf]]:
    leaves: list[Any] = []
    structure = flatten(tree, leaves), *(x is None for x in leaves)
    return structure, [Leaf.of(x) for x in leaves if x is not None]


def _tree(like: Any, leaves: Sequence[Leaf], values: Sequence[Value]) -> Any:
    rest = map(Leaf.holding, leaves, values)
    return mapped(lambda x: None if x is None else next(rest), like)


def _conformed(leaves: Sequence[Leaf], others: Sequence[Leaf], rule: str) -> list[Value]:
    """Their values, in exactly the types of the others."""
    g, values = current(), []
    for leaf, other in zip(leaves, others, strict=True):
        own, wanted = (value := leaf.fitted(other).value).tensor, other.value.tensor
        reason = f"{rule}, but one is a {wanted} and the other a {own}"
        if (own.element, own.rank) != (wanted.element, wanted.rank):
            raise refusal(reason)
        for a, b in zip(own.shape, wanted.shape, strict=True):
            g.require(Condition(a, "eq", b, reason))
        values.append(g.shaped(value, wanted.shape))
    return values


@contextlib.contextmanager
def region() -> Iterator[dict[Buffer, Value | None]]:
    """Gives the buffers outside it that it writes. They have their former values afterwards."""
    (g := current()).writes.append(written := dict[Buffer, Value | None]())
    try:
        yield written
    finally:
        g.writes.pop()
        for buffer, value in written.items():
            buffer.restore(value)


def _flag(condition: Any) -> Value:
    flag = asarray(condition, bool)
    if flag.type.count != 1:
        raise refusal(
            f"a condition has one element, but this is a {flag.type}: use .any() or .all()"
        )
    return current().shaped(flag.value, ())


def _copied(tree: Any) -> Any:
    return mapped(lambda x: copy.copy(x) if isinstance(x, np.ndarray) else x, tree)


def stop_gradient(x: Any) -> Any:
    """A copy of an array, or of tuples, lists and dicts of them, that is a constant to `grad`."""

    def stopped(x: Any) -> Any:
        if not isinstance(x, Traced) or x.dtype.kind not in "fc":
            return _copied(x)
        return Leaf.of(x).holding(formulas.stopped(current(), x.value))

    return mapped(stopped, x)


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`. Only the side that is taken runs."""
    if not isinstance(pred, Traced):
        return _copied((true_fun if pred else false_fun)(*operands))
    g, flag = current(), _flag(pred)
    with g.nested() as yes_ops, region() as written:
        structure, yes = _leaves(like := true_fun(*operands))
        yes_wrote = {buffer: buffer.value for buffer in written}
    with g.nested() as no_ops, region() as written:
        other, no = _leaves(arranged(like, false_fun(*operands)))
        no_wrote = {buffer: buffer.value for buffer in written}
    if other != structure:
        raise refusal("the two sides of cond have to give the same tuples, lists and dicts")
    with g.nested() as casts:
        leaves = [*map(Leaf.fitted, yes, no)]
    buffers, regions = [*yes_wrote | no_wrote], []
    for ops, own, wrote in ([*yes_ops, *casts], leaves, yes_wrote), (no_ops, no, no_wrote):
        with g.nested() as ending:
            values = _conformed(own, leaves, "the two sides of cond have to give the same types")
            g.create(flow.YIELD, [*values, *(wrote.get(x) or x.value for x in buffers)])
        regions.append(Block((), [*ops, *ending]))
    types = [x.type for x in regions[0].ops[-1].operands]
    results = g.create(flow.IF, [flag], {}, types, regions).results
    for buffer, value in zip(buffers, results[len(leaves) :], strict=True):
        buffer.assign(value)
    return _tree(like, leaves, results)


def _loop(name: str, heads: Sequence[Value], step: Callable[..., Any], initial: Any) -> Any:
    """`step` takes the region's own arguments and the carried tree. It is traced again until it
    neither changes a Python number's type nor writes to an array that is not carried."""
    g, (structure, start), buffers = current(), _leaves(initial), list[Buffer]()
    while True:
        own = [Value(x.type) for x in heads]
        carried, outer = [Value(x.value.type) for x in start], [Value(x.type) for x in buffers]
        g.counters.update(own)
        with g.nested() as ops, region() as written:
            for buffer, value in zip(buffers, outer, strict=True):
                buffer.assign(value)
            other, following = _leaves(
                arranged(initial, step(*own, _tree(initial, start, carried)))
            )
            if other != structure:
                raise refusal("a loop's body has to give the tuples, lists and dicts that it takes")
            ends = [buffer.value for buffer in written]
        fitted = [*map(Leaf.fitted, start, following)]
        kinds = (
            [(x.value.type, x.is_weak, x.is_ordered) for x in each] for each in (start, fitted)
        )
        if len(written) == len(buffers) and operator.eq(*kinds):
            break
        start, buffers = fitted, [*written]
    with g.nested() as ending:
        values = _conformed(following, start, "a loop's body has to give the types that it takes")
        g.create(flow.YIELD, [*values, *ends])
    operands = [*heads, *(x.value for x in start), *(x.value for x in buffers)]
    body = Block([*own, *carried, *outer], [*ops, *ending])
    results = g.create(name, operands, regions=[body]).results
    for buffer, value in zip(buffers, results[len(start) :], strict=True):
        buffer.assign(value)
    return _tree(initial, start, results)


def _next(carried: Any, following: Any) -> Any:
    """On plain arrays: each carried array has memory of its own, as in a compiled loop."""
    before, after = leaves_of(carried), leaves_of(following := arranged(carried, following))
    if len(before) != len(after):
        return _copied(following)
    return rebuilt(
        following, (b if a is b else _copied(b) for a, b in zip(before, after, strict=True))
    )


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """`while cond_fun(value): value = body_fun(value)`, from a copy of `init_val`."""
    if RUNNING.tracer is None:
        value = _copied(init_val)
        while cond_fun(value):
            value = _next(value, body_fun(value))
        return value

    def step(value: Any) -> Any:
        with region() as written:
            flag = _flag(cond_fun(value))
        if written:
            raise refusal("the condition of while_loop cannot write to an array")
        current().create(flow.CONDITION, [flag])
        return body_fun(value)

    return _loop(flow.WHILE, [], step, init_val)


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any) -> Any:
    """`for i in range(lower, upper): value = body_fun(i, value)`, from a copy of `init_val`."""
    if RUNNING.tracer is None:
        value = _copied(init_val)
        for i in range(lower, upper):
            value = _next(value, body_fun(i, value))
        return value
    g, bounds = current(), [asarray(x) for x in (lower, upper)]
    if any(x.ndim or x.dtype.kind not in "iu" for x in bounds):
        raise refusal(
            f"fori_loop counts in integers, not from a {bounds[0].type} to a {bounds[1].type}"
        )
    first, last = (asarray(x, np.int64) for x in bounds)
    start = polynomial_of(lower) if isinstance(lower, Traced) else operator.index(lower)

    def step(count: Value, value: Any) -> Any:
        i = Number(g.add(count, first.value)) if start is None else number(start + g.counted(count))
        return body_fun(i, value)

    return _loop(flow.FOR, [(last if start == 0 else last - first).value], step, init_val)


def scan(
    f: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
) -> Any:
    """`carry, y = f(carry, x)` for each row of `xs`. It gives the last carry, and all the `y`."""
    is_traced = RUNNING.tracer is not None
    xs = mapped(lambda x: x if x is None else (asarray if is_traced else np.asarray)(x), xs)
    lengths = [x.shape[0] for x in leaves_of(xs) if x is not None] + [length] * (length is not None)
    if not lengths or any(n is not lengths[0] and n != lengths[0] for n in lengths):
        raise refusal("scan needs `xs` or `length`, and all have to agree on the number of steps")
    count, filled = lengths[0], full if is_traced else np.full

    def stacks_for(row: Any) -> Any:
        def stack(y: Any) -> Any:
            return None if y is None else filled((count, *np.shape(y)), 0, np.result_type(y))

        return mapped(stack, row)

    def step(i: Any, carried: Any) -> Any:
        (carry, stacks), at = carried, count - 1 - i if reverse else i
        carry, row = f(carry, mapped(lambda x: x if x is None else x[at], xs))
        stacks = stacks_for(row) if stacks is None else stacks
        for stack, y in zip(leaves_of(stacks), leaves_of(arranged(stacks, row)), strict=True):
            if y is not None:
                stack[at] = y
        return carry, stacks

    def blank(x: Any) -> Any:
        return None if x is None else filled(x.shape[1:], 0, x.dtype)[()]

    if not is_traced:
        if count == 0:
            return _copied(init), stacks_for(f(_copied(init), mapped(blank, xs))[1])
        return fori_loop(0, count, step, (init, None))

    def trial(_: Any, carry: Any) -> Any:
        carry, row = f(carry, mapped(blank, xs))
        rows[:] = [row, *(y.value.tensor for y in _leaves(row)[1])]
        return carry

    rows: list[Any] = []
    with current().nested(), region():  # only a step tells what the rows are like
        fori_loop(0, 1, trial, init)
    made = (full((count, *type.shape), 0, type.element.dtype) for type in rows[1:])
    stacks = mapped(lambda y: None if y is None else next(made), rows[0])
    if polynomial_of(count) == 0:
        return _copied(init), stacks
    return fori_loop(0, count, step, (init, stacks))
