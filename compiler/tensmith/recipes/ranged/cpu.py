"""A task owns whole runs of the result, and reads them again from its cache once it has written
them. So the product's own loops, and their registers, are as they are without the extremes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import Span
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.loop.builder import Var, lane
from tensmith.recipes.contraction.cpu.recipe import RECIPE as PRODUCT
from tensmith.recipes.contraction.cpu.recipe import ContractionSchedule, in_tiles
from tensmith.targets import Cpu
from tensmith_dialect import sizes


def _product_of(kernel: Kernel) -> Kernel:
    return replace(kernel, over={op: kernel.over[op] for op in kernel.sums[:1]})


def _write_extremes(run: int, origin: Point, rows: Span, columns: Span) -> None:
    frame, b, kernel = origin.frame, origin.frame.b, origin.frame.kernel
    lanes = b.target.vectors.lanes(kernel.root.tensor.element)
    result = frame.outputs[kernel.touched[kernel.write]]
    greater = partial(b.apply, "max")
    reduces = {write: write.operands[0].op for write in kernel.row_writes}

    def terms(start: Point, column: sizes.Size) -> list[Var]:
        point = start.at(n=start.names["$n"] + column + lane).vector(lanes)
        point.values[kernel.root] = b.load(result, point.access(kernel.write)[0], lanes)
        return [point[reduce.operands[0]] for reduce in reduces.values() if reduce]

    for row in b.range(rows.count, hint="row"):
        for number in b.range(columns.count // run, hint="run"):
            start = origin.at(m=rows.start + row, n=columns.start + number * run)
            extremes = terms(start, 0)
            for vector in b.range(run // lanes, 1, carry=extremes, hint="v"):
                extremes[:] = map(greater, extremes, terms(start, vector * lanes))
            for write, extreme in zip(reduces, extremes, strict=True):
                start.store(write, extreme.folded(greater))


def _default_schedule(kernel: Kernel, target: Cpu) -> ContractionSchedule:
    return replace(PRODUCT.default_schedule(_product_of(kernel), target), small_side=0)


def _lower(frame: Frame, schedule: ContractionSchedule) -> Grid:
    run = sizes.evaluate(frame.kernel.count(frame.kernel.summed), {})
    product = replace(frame, kernel=_product_of(frame.kernel))
    return in_tiles(product, schedule, run, partial(_write_extremes, run))


RECIPE = Recipe(_default_schedule, _lower)
