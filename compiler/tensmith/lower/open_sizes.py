"""Lets kernels that differ only in their sizes share one piece of code, whose launches pass those.

The code is lowered for their least general generalization. A length that they all have stays a
number. Any other becomes a name times its greatest common divisor, and lengths that vary together
get the same name. For ResNet's 3 x 3 convolutions:

    height      channels    the filters' rows        with   size0   size1
    28          128         1152                            4       1
    14          256         2304                            2       2
    7           512         4608                            1       4
    7 * size0   128 * size1 1152 * size1

So a recipe still sees which axes are whole vectors, and which lie next to each other in memory.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import asdict, replace
from functools import cache
from typing import Any, TypeAlias

from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, fresh_name
from tensmith_dialect.ops.kernel import WRITE
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Monomial, Shape, Size

from .request import Request, copied
from .schedules import recipe_of, schedule_of

Opened: TypeAlias = tuple[Request, dict[str, Size]]

# A factor below this in an index is a window's stride or dilation, which shapes the loops.
_LEAST_PITCH = 8
_BLANK = sizes.symbol("$length")
_PLAIN = ("kernel.read", "kernel.holds", "kernel.contract", WRITE)


def with_open_sizes(
    requests: Mapping[str, Request], target: Target, runs_once: bool
) -> dict[str, Opened]:
    """Those that share code: each one's new request, and what the names in that stand for."""

    def family(request: Request) -> str | None:
        can_share = runs_once or recipe_of(request.kernel, target).essentials
        return request.kernel.family if can_share else None

    @cache
    def likeness(request: Request) -> tuple[Any, Hashable] | None:
        """The schedule to state, and all else that kernels with one code have to agree in."""
        kernel = request.kernel
        if runs_once:  # it takes less time to run than to compile, under any schedule
            return None, tuple(kernel.extents[axis] for axis in sorted(kernel.all_summed))
        essentials, schedule = recipe_of(kernel, target).essentials, schedule_of(kernel, target)
        found = essentials(kernel, target, schedule) if essentials else None
        return None if found is None else (schedule, found)

    groups, opened = [requests], dict[str, Opened]()
    for key in _op_names, family, _form, likeness:  # each takes longer than the one before
        groups = [part for group in groups for part in _parted(group, key)]
    for group in groups:
        first = next(iter(group.values()))
        op, meanings = _generalized(group.values())
        if (alike := likeness(first)) and alike[0]:  # names would mislead the default schedule
            op.attributes = {**op.attributes, "schedule": asdict(alike[0])}
        shared = replace(first, op=op)
        if family(shared) == family(first) and likeness(shared) == alike:  # no name hides too much
            opened |= {name: (shared, x) for name, x in zip(group, meanings, strict=True)}
    return opened


def _parted(
    requests: Mapping[str, Request], key: Callable[[Request], Hashable]
) -> list[Mapping[str, Request]]:
    """Into several that have equal keys, which are not None."""
    parts = defaultdict[Hashable, dict[str, Request]](dict)
    for name, request in requests.items():
        parts[key(request)][name] = request
    return [part for found, part in parts.items() if found is not None and len(part) > 1]


def _op_names(request: Request) -> Hashable:
    """None unless all its lengths stand where `_resized` finds them."""
    op, ops = request.op, request.op.regions[0].ops
    is_plain = all(x.name in _PLAIN or (x.name.startswith("graph.") and not x.regions) for x in ops)
    is_whole = all(x.tensor.count and x.tensor.element.block == 1 for x in op.operands)
    if not (is_plain and is_whole and op["into"] is None and len(op.results) == 1):
        return None
    return None if request.steps else tuple(sorted(x.name for x in ops))


def _form(request: Request) -> Hashable:
    blank = replace(request, op=_resized(request.op, lambda length: _BLANK))
    return repr(blank.structure()), blank.names


def _generalized(requests: Collection[Request]) -> tuple[Op, list[dict[str, Size]]]:
    """One kernel for several of one form, and for each of them what its new names stand for."""
    ops, taken = [x.op for x in requests], {name for x in requests for name in x.names}
    names: dict[Shape, str] = {}

    def general(lengths: Shape) -> Size:
        if len(set(lengths)) == 1:
            return lengths[0]
        unit = math.gcd(*(factor for x in lengths for _, factor in sizes.terms(x)))
        values = tuple(sizes.divide(x, unit)[0] for x in lengths)
        return unit * sizes.symbol(names.setdefault(values, fresh_name(f"size{len(names)}", taken)))

    columns = zip(*map(_lengths_in, ops), strict=True)
    op = _resized(ops[0], lambda length: general(next(columns)))
    return op, [{name: values[at] for values, name in names.items()} for at in range(len(ops))]


def _lengths_in(op: Op) -> list[Size]:
    lengths: list[Size] = []

    def noted(length: Size) -> Size:
        lengths.append(length)
        return length

    _resized(op, noted)
    return lengths


def _resized(op: Op, change: Callable[[Size], Size]) -> Op:
    """A copy with other lengths: of its axes and tensors, between rows, and up to an edge."""
    new = copied(op)
    (body,) = new.regions

    def shape(old: Shape) -> Shape:
        return tuple(x if x in (0, 1) else change(x) for x in old)

    def index(old: Size, is_condition: bool = False) -> Size:
        parts: list[Size] = []
        for axes, factor in _by_axes(old).items():
            least = _LEAST_PITCH if axes else 1
            is_long = factor >= least if isinstance(factor, int) else Ranges().nonnegative(factor)
            is_length = is_long and (is_condition or bool(axes))
            parts.append((change(factor) if is_length else factor) * sizes.from_terms({axes: 1}))
        return sizes.total(parts)

    new.attributes = {**new.attributes, "extents": shape(new["extents"])}
    for value in (*new.operands, *new.results):
        value.type = value.tensor.with_shape(shape(value.tensor.shape))
    for operand, argument in zip(new.operands, body.arguments, strict=True):
        argument.type = operand.type
    for inner in body.ops:
        stated = dict(inner.attributes)
        for key in (key for key in ("at", "where") if key in stated):
            stated[key] = tuple(index(x, key == "where") for x in stated[key])
        inner.attributes = stated
    return new


def _by_axes(index: Size) -> dict[Monomial, Size]:
    """As a polynomial in the kernel's axes, whose factors are the program's sizes."""
    factors = defaultdict[Monomial, Size](int)
    for monomial, factor in sizes.terms(index):
        axes = tuple(atom for atom in monomial if "$" in atom)
        rest = tuple(atom for atom in monomial if "$" not in atom)
        factors[axes] += sizes.from_terms({rest: factor})
    return dict(sorted(factors.items()))
