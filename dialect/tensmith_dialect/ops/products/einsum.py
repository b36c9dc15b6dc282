"""Sums of products in Einstein's notation."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import STRING
from tensmith_dialect.backward import THROUGH_PARTS
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.numerics import PRODUCTS, ErrorModel, Probe
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.site import Site
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import NUMBERS, Array, TensorType
from tensmith_dialect.views import OpBuilder, moved, reshaped, resized, with_shape

from .contraction import IN_BLOCKS

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# For the axes of an ellipsis, from its last one.
_HIDDEN = "".join(chr(ord("0") + axis) for axis in range(MAX_RANK))


@dataclass(frozen=True)
class Equation:
    """One label for each axis. An ellipsis is spelled out in labels that are no letters."""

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
        hidden = sum(label in _HIDDEN for label in uses)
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
    return before + _HIDDEN[:hidden][::-1] + after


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
                name = "..." if label in _HIDDEN else label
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
    if e.multiplied:  # each product rounds both its operands, and may flush them and its terms
        unit, tiny, _ = e.multiplied
        allowed = allowed + (len(e.inputs) - 1) * (
            2.1 * unit * e.on_magnitudes() + 4 * tiny * reach
        )
    return e.unless_overflow(allowed, np.where(np.isnan(reach), np.inf, reach))


class _Term(NamedTuple):
    value: Value
    labels: str

    def shape(self, labels: str) -> list[Size]:
        """1 along a label that it lacks."""
        own = dict(zip(self.labels, self.value.tensor.shape, strict=True))
        return [own.get(label, 1) for label in labels]

    def grouped(self, b: OpBuilder, groups: Sequence[str]) -> Value:
        """With one axis for each group of labels."""
        order = [self.labels.index(label) for label in _among("".join(groups), self.labels)]
        x = self.value if order == sorted(order) else b.graph("transpose", self.value, perm=order)
        return with_shape(b, x, [sizes.product(self.shape(group)) for group in groups])

    def summed_to(self, b: OpBuilder, wanted: Collection[str]) -> _Term:
        axes = [at for at, label in enumerate(self.labels) if label not in wanted]
        if not axes:
            return self
        total = b.graph("reduce", self.value, kind="sum", axes=axes, keepdims=False)
        return _Term(total, _among(self.labels, wanted))


def _among(labels: str, others: Collection[str]) -> str:
    return "".join(label for label in labels if label in others)


def _decompose(b: OpBuilder, op: Op, *operands: Value) -> Value:
    """The order of the products follows from the labels, so that no size changes a row's bits."""
    equation = Equation.parse(op["equation"], [x.tensor.rank for x in operands])
    extents, terms = label_extents(Site([x.type for x in operands], op.attributes), equation), []
    for x, labels in zip(operands, equation.operands, strict=True):
        term = _diagonal(b, _Term(x, labels))
        spread = {x for x in term.labels if term.shape(x) == [1] != [extents[x]]}
        kept = _among(term.labels, set(term.labels) - spread)
        terms.append(_Term(with_shape(b, term.value, term.shape(kept)), kept))

    def wanted(*used_up: int) -> set[str]:
        others = (term.labels for at, term in enumerate(terms) if at not in used_up)
        return set(equation.result).union(*others)

    def rank_after(pair: tuple[int, int]) -> tuple[bool, int]:
        left, right = (set(terms[at].labels) for at in pair)
        return left.isdisjoint(right), len((left | right) & wanted(*pair))

    terms = [term.summed_to(b, wanted(at)) for at, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=rank_after)
        kept = equation.result + "".join(sorted(wanted(first, second) - set(equation.result)))
        terms[first] = _product(b, terms[first], terms.pop(second), kept)
    return terms[0].grouped(b, equation.result)


def _diagonal(b: OpBuilder, term: _Term) -> _Term:
    """In rows of n + 1, the diagonal of an n x n matrix is the first column."""
    x, labels = term.value, term.labels
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        first, last = labels.index(twice), labels.rindex(twice)
        n, x = x.tensor.shape[first], moved(b, x, last, first + 1)
        x = resized(b, reshaped(b, x, first, first + 2, n * n), first, n * (n + 1))
        x = resized(b, reshaped(b, x, first, first + 1, n, n + 1), first + 1, 1)
        x, labels = reshaped(b, x, first, first + 2, n), labels[:last] + labels[last + 1 :]
    return _Term(x, labels)


def _product(b: OpBuilder, left: _Term, right: _Term, kept: str) -> _Term:
    """Summed over the labels that are not `kept`, whose order is the preferred one."""
    shared = set(left.labels) & set(right.labels)
    batch, summed = _among(kept, shared), _among(left.labels, shared - set(kept))
    rows, columns = (_among(kept, set(x.labels) - shared) for x in (left, right))
    if rows and (not columns or kept.index(rows[-1]) > kept.index(columns[-1])):
        left, right, rows, columns = right, left, columns, rows
    # A vector times a matrix that is contiguous along the sum is a dot product for each column.
    if not summed or (not rows and (not columns or right.labels[-1] in summed)):
        labels = _among(kept, batch + rows + columns) + summed
        factors = (x.grouped(b, labels) for x in (left, right))
        return _Term(b.graph("mul", *factors), labels).summed_to(b, kept)
    stack = [*batch] if len(batch) <= MAX_RANK - 2 else [batch]
    x, y = left.grouped(b, [*stack, rows, summed]), right.grouped(b, [*stack, summed, columns])
    shape = left.shape(batch + rows) + right.shape(columns)
    return _Term(with_shape(b, b.graph("matmul", x, y), shape), batch + rows + columns)


# fmt: off
OPS = (
    Definition("graph.einsum",
               "NumPy's einsum. Operands are joined two at a time, in an order that follows from "
               "the equation, and each axis is summed as early as it can be.", ("first", "rest*"),
               _infer_einsum, _einsum, {"equation": STRING}, form="layer", promises=[IN_BLOCKS],
               bound=_bound,
               probes=[Probe(["M K", "N K", "M 2"], {"equation": "ik,jk,il->ji"}, PRODUCTS)],
               decompose=_decompose, derivative=THROUGH_PARTS),
)
# fmt: on
