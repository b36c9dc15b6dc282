"""One thread for each element of a quantized product. No rewrite makes these ops for a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensmith.kernel.gpu.threads import BlockSchedule
from tensmith.kernel.gpu.vector_access import unpacked
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.ops.products.nbits import GROUPS
from tensmith_dialect.ops.products.quantized import PANEL
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I8

from .integer_dots import Activations, Product, extend, magnitudes, rounded, step_of, total_for
from .weights import Place, Weights, as_words, weights_of

_LANES = GROUPS[0]


def _across(vectors: Sequence[Var], join: str) -> Var:
    joined = functools.partial(vectors[0].b.apply, join)
    return functools.reduce(joined, vectors).folded(joined)


def _quantized(product: Product, weights: Weights, row: Size, k: Size) -> list[Activations]:
    """The groups of the run that starts at k."""
    run = [product.read(row, k + at, _LANES) for at in range(0, weights.run, _LANES)]
    step, reciprocal = step_of(_across([*map(magnitudes, run)], "max"))

    def group(floats: Sequence[Var]) -> Activations:
        codes = [rounded(x, reciprocal) for x in floats]
        words = [word for x in codes for word in unpacked(as_words(x.convert(I8)))]
        total = total_for(weights, _across(codes, "add"), step)
        return Activations(lambda at: words[sizes.evaluate(at, {})], lambda: step, lambda: total)

    each = weights.group // _LANES
    return [group(run[at : at + each]) for at in range(0, len(run), each)]


def _lower(frame: Frame, schedule: BlockSchedule) -> Grid:
    b, product, weights = frame.b, Product(Tensors(frame)), weights_of(Tensors(frame), biased=False)
    counts = {"row": product.rows, "part": sizes.ceildiv(product.columns, schedule.threads)}
    (row, part), (thread,) = b.split(TASK, **counts), b.split(THREAD, item=schedule.threads)
    column = part * schedule.threads + thread
    for _ in b.when(product.columns - 1 - column):
        sums = [b.constant(0, F32)]
        for block in b.range(product.depth // weights.block, carry=sums, hint="block"):
            for run in b.range(weights.block // weights.run, carry=sums, hint="run"):
                k = run * weights.run
                for at, x in enumerate(
                    _quantized(product, weights, row, block * weights.block + k)
                ):
                    place = Place(column // PANEL, column % PANEL, 1, block, k + at * weights.group)
                    extend(sums, weights, [place], [x], weights.group)
        product.write(row, column, sums[0])
    return Grid(sizes.product(counts.values()), schedule.threads)


RECIPE = Recipe(lambda kernel, target: BlockSchedule(), _lower)
