"""One thread for each element of a quantized product. No rewrite makes this op for a GPU."""

from __future__ import annotations

from tensmith.kernel.gpu.threads import BlockSchedule
from tensmith.kernel.gpu.vector_access import unpacked
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.kernel.routine import Tensors
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.ops.products.quantized import RUN, WORD
from tensmith_dialect.types import F32

from .integer_dots import Activations, Product, in_panel


def _lower(frame: Frame, schedule: BlockSchedule) -> Grid:
    b, product = frame.b, Product(Tensors(frame), biased=False)
    width = product.tensors.op["columns"]
    counts = {"row": product.rows, "part": sizes.ceildiv(width, schedule.threads)}
    (row, part), (thread,) = b.split(TASK, **counts), b.split(THREAD, item=schedule.threads)
    column, runs = part * schedule.threads + thread, product.block // RUN
    for _ in b.when(width - 1 - column):
        sums = [b.constant(0, F32)]
        for block in b.range(product.depth // product.block, carry=sums, hint="block"):
            for run in b.range(runs, carry=sums, hint="run"):
                words, step, totals = product.quantize(row, block * runs + run)
                for k, total in zip(range(0, RUN, product.group), totals, strict=True):
                    x = Activations(unpacked(words)[k // WORD :], step, total)
                    product.extend(sums, [in_panel(column)], block, run * RUN + k, [x])
        product.tensors.write(product.index(row, column), {0: sums[0]})
    return Grid(sizes.product(counts.values()), schedule.threads)


RECIPE = Recipe(lambda kernel, target: BlockSchedule(), _lower)
