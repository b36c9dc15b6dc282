"""The arithmetic of `graph.quantized_matmul`, which every target shares.

Each 32 activations become bytes u under one step s. A group of weights is scale * (q - zero) -
minimum, so the group adds

    (s * scale) * (sum of q * u - zero * sum of u) - minimum * (s * sum of u)

to the result, in FMAs. The sums are exact integers, in whatever way a target gets them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.analysis.blocks import LAYOUTS, Reader
from tensmith.kernel.fixed_order import HALVES
from tensmith.kernel.routine import Tensors
from tensmith.kernel.scalar import apply
from tensmith.loop.builder import Var, lane, run_from
from tensmith_dialect import sizes
from tensmith_dialect.ops.products.quantized import CODES, LEAST_PEAK, PANEL, RUN, WORD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I8, I32, QUANTIZED, with_lanes

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Activations:
    """A row's part in one group."""

    words: Sequence[Var]  # four of its bytes in each
    step: Var
    total: Var  # of its bytes, times -zero; or where there is a minimum, as a float times -step


class Product:
    """If it is `biased`, a signed code is read as an unsigned one, 128 greater."""

    def __init__(self, tensors: Tensors, biased: bool) -> None:
        self.tensors, self.b, self.biased = tensors, tensors.frame.b, biased
        format, shape = tensors.op["format"], tensors.op.operands[0].tensor.shape
        self.layout, self.codes = LAYOUTS[format], CODES[format]
        self.block, self.group = QUANTIZED[format].block, min(self.layout.group, RUN)
        self.zero = 128 * biased if self.layout.zero is None else self.layout.zero
        self.rows, self.depth = sizes.product(shape[:-1]), shape[-1]

    def index(self, row: Size, column: Size) -> list[Size]:
        return [*sizes.delinearize(row, self.tensors.op.result.tensor.shape[:-1]), column]

    def quantize(self, row: Size, run: Size) -> tuple[Var, Var, list[Var]]:
        """A run's words, its step, and each of its groups' `Activations.total`."""
        b, x = self.b, self.tensors.read(0, self.index(row, run * RUN + lane), RUN)
        # As integers, magnitudes keep their order, and a NaN is the greatest.
        peak = _across(b.apply("abs", x).bitcast(I32), "max")
        peak = b.apply("max", peak, b.constant(LEAST_PEAK, F32).bitcast(I32)).bitcast(F32)
        rounded = x * (127 / peak) + _ROUNDER
        codes = rounded.bitcast(I32) - rounded.like(_ROUNDER).bitcast(I32)
        # An infinity's code is a NaN's payload, which varies by target. A NaN step hides it.
        step = peak / 127 + (peak - peak)
        starts = range(0, RUN, self.group)
        sums = [
            _across(b.shuffle(codes, codes, range(at, at + self.group)), "add") for at in starts
        ]
        if self.layout.has_minimum:
            totals = [total.convert(F32) * -step for total in sums]
        else:
            totals = [total * -self.zero for total in sums]
        return _as_words(codes.convert(I8)), step, totals

    def extend(
        self,
        sums: list[Var],
        columns: Sequence[tuple[Size, Size]],
        block: Size,
        k: Size,
        rows: Sequence[Activations],
    ) -> None:
        """Adds the group at element `k` of a block. Each row has a vector of sums for each
        (panel, first column in it)."""
        b, lanes, has_minimum = self.b, sums[0].lanes, self.layout.has_minimum
        starts = (b.constant(0, I32) if has_minimum or not self.zero else x.total for x in rows)
        dots = [start.widened(lanes) for start in starts for _ in columns]
        kind = "small" if self.layout.zero is not None else "unsigned" if self.biased else "signed"
        for word in range(self.group // WORD):
            codes = [self._codes(*column, block, k + word * WORD, lanes) for column in columns]
            for at, total in enumerate(dots):
                row, column = divmod(at, len(columns))
                operands = [codes[column], rows[row].words[word].widened(lanes), total]
                dots[at] = b.pure("dot", operands, total.value.type, a=kind)
        scales = [self.layout.scales(self._reader(*column, block, lanes), k) for column in columns]
        for at, total in enumerate(dots):
            x, (scale, *minimum) = rows[at // len(columns)], scales[at % len(columns)]
            sums[at] = b.fma(x.step * scale, total.convert(F32), sums[at])
            sums[at] = b.fma(minimum[0], x.total, sums[at]) if minimum else sums[at]

    def _reader(self, panel: Size, column: Size, block: Size, lanes: int) -> Reader:
        first, own = 0 if self.codes.start else self.codes.stop, run_from(column, lanes)
        return Reader(
            apply,
            lambda offset: self.tensors.read(2, [panel, block, offset - first, own], lanes),
            lambda size: self.b.index(size, I32),
        )

    def _codes(self, panel: Size, column: Size, block: Size, k: Size, lanes: int) -> Var:
        def word(offset: Size) -> Var:
            number = (offset - self.codes.start) // WORD
            index = [panel, block, number, column + lane // WORD, lane % WORD]
            return _as_words(self.tensors.read(1, index, WORD * lanes))

        if self.layout.zero is None:
            codes = word(self.layout.fields(k)[0].offset)
            return codes ^ 128 * _EACH_BYTE if self.biased else codes
        reader = self._reader(panel, column, block, lanes)
        unsigned: Var = self.layout.code(reader, k, word, _EACH_BYTE)
        return unsigned


def in_panel(column: Size) -> tuple[Size, Size]:
    return column // PANEL, column % PANEL


def _as_words(data: Var) -> Var:
    return data.b.pure("bitcast", [data], with_lanes(I32, data.lanes // WORD))


def _across(x: Var, join: str) -> Var:
    for half in (half for half in HALVES if half < x.lanes):
        x = x.b.apply(join, *(x.b.shuffle(x, x, range(at, at + half)) for at in (0, half)))
    return x
