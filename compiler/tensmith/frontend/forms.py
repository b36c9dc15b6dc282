"""How tensors and lists pass through control flow, whose regions take and yield only tensors."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

from tensmith_dialect import sizes
from tensmith_dialect.ir import Value

from . import lists
from .graph import Graph
from .lists import Flat, Mismatch, Pattern, Ragged, Stacked, TensorList, Tensors

Passed: TypeAlias = Value | TensorList | None  # None for a value that is left out
# "tensor" or "none"; or a list, as its number of items, or packed for items of a pattern.
Form: TypeAlias = str | int | Pattern


def form_of(x: Passed) -> Form:
    if x is None or isinstance(x, Value):
        return "none" if x is None else "tensor"
    return len(x.items) if isinstance(x, Tensors) else lists.common_pattern(x)


def common_form(items: Sequence[Passed], inner: Collection[str]) -> Form:
    """One that holds each of them, outside the region that binds the `inner` sizes."""
    forms = {*map(form_of, items)}
    if len(forms) == 1 and not isinstance(form := next(iter(forms)), Pattern):
        return form
    listed = [x for x in items if isinstance(x, TensorList)]
    if len(listed) < len(items):
        raise Mismatch("a value would have to be of two kinds: a tensor, a sequence or none")
    pattern = lists.common_pattern(*listed)
    is_inner = (
        size is not None and not sizes.names(size).isdisjoint(inner) for size in pattern.shape
    )
    shape = (None if hidden else size for size, hidden in zip(pattern.shape, is_inner, strict=True))
    return Pattern(pattern.element, tuple(shape))


def flattened(g: Graph, items: Iterable[Passed], forms: Iterable[Form]) -> list[Value]:
    def tensors(x: Passed, form: Form) -> Sequence[Value]:
        if x is None or isinstance(x, Value):
            return [x] if x else []
        x = lists.packed(g, x, form) if isinstance(form, Pattern) else x
        if isinstance(x, Tensors):
            return x.items
        if isinstance(x, Flat):
            return [x.vectors.whole, x.vectors.ends, x.shapes]
        return [x.whole, x.ends] if isinstance(x, Ragged) else [x.whole]

    return [x for pair in zip(items, forms, strict=True) for x in tensors(*pair)]


def rebuilt(tensors: Iterable[Value], forms: Iterable[Form]) -> list[Passed]:
    return [*map(functools.partial(_take, iter(tensors)), forms)]


def _take(tensors: Iterator[Value], form: Form) -> Passed:
    if isinstance(form, str):
        return next(tensors) if form == "tensor" else None
    if isinstance(form, int):
        return Tensors(tuple(next(tensors) for _ in range(form)))
    if len(form.open_axes) > 1:
        return Flat(Ragged(next(tensors), next(tensors), 0), next(tensors), form)
    if form.open_axes:
        return Ragged(next(tensors), next(tensors), *form.open_axes)
    return Stacked(next(tensors))
