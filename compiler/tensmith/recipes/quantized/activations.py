"""A CPU task's rows of activations, quantized into scratch.

A run's peak and a group's sum are reductions across lanes. They are taken for a vector's worth of
runs at once, in one tree of shuffles, and so are the divisions.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span
from tensmith.loop.builder import Var, lane
from tensmith_dialect import sizes
from tensmith_dialect.ops.products.quantized import RUN, WORD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I8, I32

from .integer_dots import Activations, Product, magnitudes, rounded, step_of, total_for
from .weights import Weights, as_words


class QuantizedRows:
    def __init__(self, product: Product, weights: Weights, rows: Span, lanes: int) -> None:
        self.product, self.weights, self.lanes, self.b = product, weights, lanes, weights.b
        b, depth, total = self.b, product.depth, F32 if weights.has_minimum else I32
        self.runs, self.groups = depth // weights.run, depth // weights.group
        self.width = min(weights.run, RUN)  # of the vectors that a run is read in
        room = sizes.round_up(self.groups, lanes)
        self.words = Matrix.allocate(b, rows.most, depth // WORD, I32, "words")
        self.steps = Matrix.allocate(b, rows.most, room, F32, "steps")
        self.totals = Matrix.allocate(b, rows.most, room, total, "totals")
        # For one row: its floats, its runs' reciprocals, and a vector for each reduction to come.
        self.floats, self.reciprocals = (
            b.alloc(depth, F32, "row"),
            b.alloc(room, F32, "reciprocals"),
        )
        self.partial = b.alloc(room * lanes, I32, "partial")
        for at in b.range(room, self.runs, hint="spare"):
            b.store(self.partial, at * lanes + lane, b.constant(0, I32, lanes))
        for row in b.range(rows.count, hint="row"):
            self._find_steps(row, rows.start + row)
            self._round(row)

    def at(self, row: Size, k: Size) -> Activations:
        return Activations(
            lambda word: self.words.load(row, k // WORD + word),
            lambda: self.steps.load(row, k // self.weights.run),
            lambda: self.totals.load(row, k // self.weights.group),
        )

    def _find_steps(self, row: Size, source: Size) -> None:
        b, width, length = self.b, self.width, self.weights.run
        for run in b.range(self.runs, hint="run"):
            peak = [b.constant(0, I32, width)]
            for part in b.range(length // width, carry=peak, hint="part"):
                x = self.product.read(source, k := run * length + part * width, width)
                b.store(self.floats, k + lane, x)
                peak[0] = (
                    b.apply("max", peak[0], magnitudes(x)) if length > width else magnitudes(x)
                )
            self._set_aside(run, "max", peak, range(0, width, self.lanes))
        for first, peaks in self._reduced(self.runs, "max"):
            steps, reciprocals = step_of(peaks)
            self.steps.store(row, first, steps)
            b.store(self.reciprocals, first + lane, reciprocals)

    def _round(self, row: Size) -> None:
        b, weights, width, lanes = self.b, self.weights, self.width, self.lanes
        has_totals = weights.zero or weights.has_zeros or weights.has_minimum
        for run in b.range(self.runs, hint="run"):
            reciprocal, parts = b.load(self.reciprocals, run), []
            for k in (run * weights.run + at for at in range(0, weights.run, width)):
                parts.append(rounded(b.load(self.floats, k + lane, width), reciprocal))
                self.words.store(row, k // WORD, as_words(parts[-1].convert(I8)))
            groups, span = weights.run // weights.group, min(weights.group, width)
            for at in range(groups if has_totals else 0):
                own = range(at * span, (at + 1) * span, lanes)
                self._set_aside(run * groups + at, "add", parts, own)
        for first, totals in self._reduced(self.groups, "add") if has_totals else ():
            steps = self.steps.load(row, first, lanes) if weights.has_minimum else totals
            self.totals.store(row, first, total_for(weights, totals, steps))

    def _set_aside(self, number: Size, join: str, vectors: Sequence[Var], starts: range) -> None:
        b, lanes = self.b, self.lanes
        parts = (b.shuffle(x, x, range(at, at + lanes)) for x in vectors for at in starts)
        joined = functools.reduce(functools.partial(b.apply, join), parts)
        b.store(self.partial, number * lanes + lane, joined)

    def _reduced(self, count: Size, join: str) -> Iterator[tuple[Size, Var]]:
        """A loop over what was set aside: (a number, the results from there on)."""
        b, lanes = self.b, self.lanes
        for batch in b.range(sizes.ceildiv(count, lanes), hint="batch"):
            starts = ((batch * lanes + at) * lanes for at in range(lanes))
            level = [b.load(self.partial, start + lane, lanes) for start in starts]
            while len(level) > 1:
                level = [
                    b.apply(join, *(b.shuffle(x, y, range(at, 2 * lanes, 2)) for at in (0, 1)))
                    for x, y in zip(level[::2], level[1::2], strict=True)
                ]
            yield batch * lanes, level[0]
