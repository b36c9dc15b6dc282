"""`graph.einsum` as views, sums and matrix products.

The order of the products follows from the labels alone, so that no size changes a row's bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, site_of
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ops.products.einsum import Equation, label_extents
from tensmith_dialect.sizes import Size
from tensmith_dialect.views import moved, reshaped, resized, with_shape


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: str

    def shape(self, labels: str) -> list[Size]:
        """1 along a label that it lacks."""
        own = dict(zip(self.labels, self.value.tensor.shape, strict=True))
        return [own.get(label, 1) for label in labels]

    def grouped(self, b: Builder, groups: Sequence[str]) -> Value:
        """With one axis for each group of labels."""
        order = [self.labels.index(label) for label in _among("".join(groups), self.labels)]
        x = self.value if order == sorted(order) else b.graph("transpose", self.value, perm=order)
        return with_shape(b, x, [sizes.product(self.shape(group)) for group in groups])

    def summed_to(self, b: Builder, wanted: Collection[str]) -> _Term:
        axes = [at for at, label in enumerate(self.labels) if label not in wanted]
        if not axes:
            return self
        total = b.graph("reduce", self.value, kind="sum", axes=axes, keepdims=False)
        return _Term(total, _among(self.labels, wanted))


def _among(labels: str, others: Collection[str]) -> str:
    return "".join(label for label in labels if label in others)


def einsum(b: Builder, op: Op, operands: Sequence[Value]) -> Value:
    equation = Equation.parse(op["equation"], [x.tensor.rank for x in operands])
    extents, terms = label_extents(site_of(op), equation), []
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


def _diagonal(b: Builder, term: _Term) -> _Term:
    """In rows of n + 1, the diagonal of an n x n matrix is the first column."""
    x, labels = term.value, term.labels
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        first, last = labels.index(twice), labels.rindex(twice)
        n, x = x.tensor.shape[first], moved(b, x, last, first + 1)
        x = resized(b, reshaped(b, x, first, first + 2, n * n), first, n * (n + 1))
        x = resized(b, reshaped(b, x, first, first + 1, n, n + 1), first + 1, 1)
        x, labels = reshaped(b, x, first, first + 2, n), labels[:last] + labels[last + 1 :]
    return _Term(x, labels)


def _product(b: Builder, left: _Term, right: _Term, kept: str) -> _Term:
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
