"""Sums of products in Einstein's notation."""

from __future__ import annotations

import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensmith_dialect.attributes import STRING
from tensmith_dialect.definition import NUMBERS, Concrete, Definition, Site
from tensmith_dialect.errors import CompileError
from tensmith_dialect.numerics import PRODUCTS, ErrorModel, Probe
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import Array, TensorType

from .contraction import IN_BLOCKS

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class Equation:
    """One label for each axis. An ellipsis is spelled out in digits, which count from its end."""

    operands: tuple[str, ...]
    result: str

    @staticmethod
    def parse(text: str, ranks: Sequence[int]) -> Equation:
        left, arrow, right = text.replace(" ", "").partition("->")
        terms = left.split(",")
        if len(terms) != len(ranks):
            raise CompileError(f"'{text}' names {len(terms)} operands, but it has {len(ranks)}")
        operands = tuple(map(_labels, terms, ranks))
        uses = Counter("".join(operands))
        hidden = sum(label.isdigit() for label in uses)
        if not arrow:
            right = "..." + "".join(sorted(x for x in uses if x.isalpha() and uses[x] == 1))
        result = _labels(right, sum(map(str.isalpha, right)) + hidden * ("..." in right))
        for label in result:
            if label not in uses or result.count(label) > 1:
                raise CompileError(f"the result's '{label}' must stand once, and in an operand too")
        return Equation(operands, result)


def _labels(term: str, rank: int) -> str:
    if not (match := _TERM.fullmatch(term)):
        raise CompileError(f"'{term}' must be letters, with at most one '...' among them")
    before, ellipsis, after = match.groups()
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise CompileError(f"'{term}' does not label a tensor of rank {rank}")
    return before + string.digits[:hidden][::-1] + after


def label_extents(site: Site, equation: Equation) -> dict[str, Size]:
    """A literal 1 broadcasts against another operand's axis, but a diagonal's axes are equal."""
    extents: dict[str, Size] = {}
    for labels, type in zip(equation.operands, site.tensors, strict=True):
        own: dict[str, Size] = {}
        for label, size in zip(labels, type.shape, strict=True):
            own[label] = site.unify(own.get(label, size), size, "a diagonal needs equal axes")
        for label, size in own.items():
            if extents.get(label, 1) == 1:
                extents[label] = size
            elif size != 1:
                name = "..." if label.isdigit() else label
                extents[label] = site.unify(extents[label], size, f"the axes '{name}' must agree")
    return extents


def _infer_einsum(site: Site) -> TensorType:
    equation = Equation.parse(site["equation"], [type.rank for type in site.tensors])
    extents = label_extents(site, equation)
    shape = tuple(extents[label] for label in equation.result)
    return TensorType(shape, site.element(site.tensors, NUMBERS))


def _einsum(op: Concrete, *arrays: Array) -> Array:
    equation = Equation.parse(op["equation"], [x.ndim for x in arrays])
    numbers = {label: n for n, label in enumerate(dict.fromkeys("".join(equation.operands)))}
    arguments: list[object] = []
    for x, labels in zip(arrays, equation.operands, strict=True):
        arguments += [widen(x) if op.element.is_float else x, [numbers[at] for at in labels]]
    result = np.einsum(*arguments, [numbers[at] for at in equation.result])  # type: ignore[call-overload]
    return convert(result, op.element)


def _bound(e: ErrorModel) -> Array:
    """No step sums more terms than the whole does. Where it takes several, one may overflow or
    underflow before a later factor, and an infinity may meet a sum instead of its terms."""
    equation = Equation.parse(e.attributes["equation"], [x.ndim for x in e.inputs])
    extents: dict[str, int] = {}
    for labels, x in zip(equation.operands, e.inputs, strict=True):
        extents |= {at: n for at, n in zip(labels, x.shape, strict=True) if n != 1}
    length = math.prod(n for label, n in extents.items() if label not in equation.result)
    steps = (2 * len(e.inputs) - 1) * (e.summing(length) + 2)
    reach = e.reference(*(np.maximum(np.abs(x), 1) for x in e.inputs))
    if not length and not all(np.isfinite(x).all() for x in e.inputs):
        reach = np.array(np.inf)
    allowed = steps * (e.unit * e.on_magnitudes() + e.tiny * reach)
    return e.unless_overflow(allowed, np.where(np.isnan(reach), np.inf, reach))


# fmt: off
OPS = (
    Definition("graph.einsum",
               "NumPy's einsum. Operands are joined two at a time, in an order that follows from "
               "the equation, and each axis is summed as early as it can be.", ("first", "rest*"),
               _infer_einsum, _einsum, {"equation": STRING}, form="layer", promises=[IN_BLOCKS],
               bound=_bound,
               probes=[Probe(["M K", "N K", "M 2"], {"equation": "ik,jk,il->ji"}, PRODUCTS)]),
)
# fmt: on
