"""The arithmetic of a product with quantized weights, which every target shares.

Each run of activations becomes bytes u under one step s. A group of weights is scale * (q - zero) -
minimum, so the group adds

    (s * scale) * (sum of q * u - zero * sum of u) - minimum * (s * sum of u)

to the result, in FMAs. The sums are exact integers, which the register tile takes with whatever
instruction the target has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tensmith.kernel.routine import Tensors
from tensmith.kernel.scalar import apply
from tensmith.loop.builder import Var, lane
from tensmith.recipes.contraction.cpu.register_tile import multiply
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect import sizes
from tensmith_dialect.ops.products.quantized import LEAST_PEAK, WORD
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import F32, I32, DType, with_lanes

from .weights import Place, Weights

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


class Product:
    """The activations and the result, as matrices."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors, self.result = tensors, tensors.op.result.tensor
        *outer, self.depth = tensors.op.operands[0].tensor.shape
        self.rows, self.columns = sizes.product(outer), self.result.shape[-1]

    def _index(self, row: Size, column: Size) -> list[Size]:
        return [*sizes.delinearize(row, self.result.shape[:-1]), column]

    def read(self, row: Size, k: Size, lanes: int) -> Var:
        return self.tensors.read(0, self._index(row, k + lane), lanes).convert(F32)

    def write(self, row: Size, column: Size, sums: Var, tail: Shape = ()) -> None:
        result = apply("cast", sums, to=self.result.element)
        self.tensors.write(self._index(row, column), {0: result}, tail)


def magnitudes(x: Var) -> Var:
    """As integers, which keep their order, and of which a NaN is the greatest."""
    return x.b.apply("abs", x).bitcast(I32)


def step_of(magnitude: Var) -> tuple[Var, Var]:
    """The step of a run with this greatest magnitude, and its reciprocal."""
    b = magnitude.b
    peak = b.apply("max", magnitude, b.constant(LEAST_PEAK, F32).bitcast(I32)).bitcast(F32)
    # An infinity's code is a NaN's payload, which varies by target. A NaN step hides it.
    return peak / 127 + (peak - peak), 127 / peak


def rounded(x: Var, reciprocal: Var) -> Var:
    steps = x * reciprocal + _ROUNDER
    return steps.bitcast(I32) - steps.like(_ROUNDER).bitcast(I32)


def total_for(weights: Weights, total: Var, step: Var) -> Var:
    """From the sum of a group's activations, the part of the correction that columns share."""
    if weights.has_minimum:
        return total.convert(F32) * -step
    return -total if weights.has_zeros else total * -weights.zero


@dataclass(frozen=True)
class Activations:
    """A row's part in one group."""

    word: Callable[[Size], Var]  # four of its bytes
    step: Callable[[], Var]
    total: Callable[[], Var]


def _bytes(words: Var, element: DType) -> Var:
    return words.b.pure("bitcast", [words], with_lanes(element, WORD * words.lanes))


def extend(
    sums: list[Var],
    weights: Weights,
    columns: Sequence[Place],
    rows: Sequence[Activations],
    unrolled: int,
) -> None:
    """Adds a group to the sums, of which each row has a vector for each of the `columns`.
    So many steps of k are `unrolled`."""
    b, lanes, instruction = weights.b, sums[0].lanes, weights.instruction
    factors = [weights.factors(at) for at in columns]

    def starts(x: Activations) -> list[Var]:
        if weights.has_minimum or not (weights.zero or weights.has_zeros):
            return []
        total = x.total().widened(lanes)
        return [total if each.zero is None else total * each.zero for each in factors]

    def left(first: int, row: int, k: Size) -> Var:
        return _bytes(rows[row].word((first + k) // WORD), instruction.left)

    def right(first: int, k: Size, column: int) -> Var:
        return _bytes(weights.codes(columns[column], (first + k) // WORD), instruction.right)

    dots = [start for x in rows for start in starts(x)]
    tile = RegisterTile(len(rows), len(columns), lanes, instruction)
    span = min(instruction.span or weights.group, weights.group)
    for first in range(0, weights.group, span):
        operands, steps = (partial(left, first), partial(right, first)), min(span, unrolled) // WORD
        dots = multiply(weights.tensors.frame, tile, span, *operands, steps, starts=dots)
    for row, x in enumerate(rows):
        step = x.step()
        for at, (scale, minimum, _) in enumerate(factors, row * len(columns)):
            sums[at] = b.fma(step * scale, dots[at].convert(F32), sums[at])
            if minimum is not None:
                sums[at] = b.fma(minimum, x.total(), sums[at])
