"""A product with a small result has few tiles to share among threads, but its depth has blocks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensmith.analysis.kernel import Kernel
from tensmith.analysis.scheduled import is_scheduled, is_tuned
from tensmith.options import Options
from tensmith.passes.discardable import SPLIT, scheduled_nodes
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith.targets.dot_instructions import BF16_DOTS
from tensmith.targets.matrix_instructions import BY_NAME
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Module, Op, Value, fresh_name
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ops.flow import run_time_names
from tensmith_dialect.ops.kernel import overwritten
from tensmith_dialect.pins import pins_in
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.signature import Signature
from tensmith_dialect.sizes import Size

from .chains import Chains, Sharing
from .versions import few_and_long, marks_for_parts, whole_unless

# A task with a shorter side spends as long on fetching its operands as on multiplying them.
_SIDE = 32
# Against so few vectors a matrix is bound by memory, and a prefetcher follows so many of its rows.
_FEW, _STREAMS = 4, 16
# The chains of a round stay in the caches until they are added.
_ROUND_BYTES = 2 << 20
# Integers come to the same sum in any order, so a task takes several blocks and stores less.
_INTEGER_BLOCKS = 4

# A GPU's block takes a few microseconds for each block of the depth, as long as a launch does. So
# there it pays to split a depth that is so many times shorter.
_SOONER = 16
# The cells for each multiprocessor, below which a product is split: those of a small tile, and for
# the long depths those of a tile that keeps it busy.
_SMALL_TILE, BUSY_TILE = 512, 2048
# For a single row, a block has enough loads in flight with so many columns. With fewer, it runs up
# to so many of their chains at once.
_ROW_COLUMNS, _ROW_CHAINS = 32, 32
_LOADS_IN_FLIGHT = 16


@define_pass("split-products")
def split_products(module: Module, options: Options, *, min_depth: int = 16384) -> Module:
    """Splits the long sum of a product with a small result among threads, block by block."""
    entry, target = module.entry, options.target
    scheduled = scheduled_nodes(entry)
    shortest = min_depth // _SOONER if target.multiprocessors else min_depth

    def split(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        kernel = Kernel.of(op)
        if kernel.family not in ("contraction", "direct") or len(kernel.written_axes()) >= MAX_RANK:
            return None
        # On tensor cores the split decides bits. So no schedule prevents it, and a product that
        # is never split where it is fused in tiles is not split alone either.
        decides_bits = (product := kernel.sums[0])["instruction"] in BY_NAME
        if product["in_tiles"] if decides_bits else is_scheduled(op, scheduled, options):
            return None
        if target.multiprocessors:
            sharing = _among_blocks(kernel, target, shortest)
        else:
            sharing = _among_threads(kernel, target, shortest)
        if sharing is None or (chains := Chains(kernel, operands, sharing)).count == 0:
            return None
        taken = (Signature.of(entry).derivations, pins_in(entry), run_time_names(entry))
        b.discardable = marks_for_parts(op)
        into = [operands[x] for x in overwritten(op.attributes).values()]
        if is_tuned(op, options):  # for the other calls
            into = [*filter(None, whole_unless(b, op, operands, sharing.suits))] or into
        return chains.split(b, fresh_name("round", *taken), into)

    return module.with_functions(rewrite(entry, split, among=partial(_is_long_product, shortest)))


def _is_long_product(min_depth: int, op: Op) -> bool:
    if op.name != "kernel.compute" or SPLIT in op.attributes:
        return False
    extents = dict(zip(op["axes"], op["extents"], strict=True))
    return any(
        x.name == "kernel.contract"
        and sizes.limit(sizes.product(map(extents.__getitem__, x["axes"]))) >= min_depth
        for x in op.regions[0].ops
    )


def _sides(kernel: Kernel) -> tuple[Size, Size]:
    """The rows and columns of each matrix in the result."""
    a, b = (kernel.axes_of(x) - {*kernel.summed} for x in kernel.sums[0].operands)
    return kernel.count(a - b), kernel.count(b - a)


def _among_blocks(kernel: Kernel, gpu: Target, min_depth: int) -> Sharing | None:
    """On tensor cores it asks only for the result's size and the depth, which fusion leaves."""
    (op,), depth = kernel.sums, kernel.count(kernel.summed)
    cells, block, element = (
        kernel.count(kernel.written_axes()),
        op["block"],
        op.result.tensor.element,
    )
    tile = sizes.minimum(sizes.maximum(depth // _SOONER, _SMALL_TILE), BUSY_TILE)
    most = gpu.multiprocessors * sizes.limit(tile)
    if few_and_long(most - 1 - cells, depth - min_depth) == 0:
        return None
    spare = gpu.multiprocessors * tile - 1 - cells
    if op["instruction"] not in BY_NAME and kernel.family == "contraction":
        # A block takes the chains of one row side by side anyway.
        alone = (gpu.multiprocessors * _ROW_COLUMNS - 1 - cells, depth - _ROW_CHAINS * block)
        rows = Ranges().simplify(sizes.minimum(*_sides(kernel)))
        spare = sizes.minimum(spare, sizes.maximum(rows - 2, sizes.minimum(*alone)))
    suits = sizes.all_hold(spare, depth - min_depth)
    if op["instruction"] in BY_NAME or element.is_integer:
        together = sizes.maximum(sizes.ceildiv(depth, 2 * gpu.multiprocessors * block), 1)
        return Sharing(suits, block, together, None, _LOADS_IN_FLIGHT)
    largest = sizes.limit(most * depth) // block * element.bytes
    room = gpu.last_level_bytes if largest > gpu.last_level_bytes else None
    return Sharing(suits, block, 1, room, _LOADS_IN_FLIGHT)


def _among_threads(kernel: Kernel, target: Target, min_depth: int) -> Sharing | None:
    (op,) = kernel.sums
    if kernel.family != "contraction" or len(kernel.summed) > 1:
        return None
    block = op["block"] if op.result.tensor.element.is_float else op["block"] * _INTEGER_BLOCKS
    if op["instruction"] is not None:
        if op["instruction"] not in BF16_DOTS or op["block"] % 2:
            return None
        block = BF16_DOTS[op["instruction"]].chain(op["block"])
    return Sharing(_suits(kernel, target, min_depth), block, 1, _ROUND_BYTES)


def _suits(kernel: Kernel, target: Target, min_depth: int) -> Size:
    """1 for the sizes at which it is to be split, and else 0."""
    (k,), operands = kernel.summed, kernel.sums[0].operands
    a, b = (kernel.axes_of(x) - {k} for x in operands)
    sides, depth = _sides(kernel), kernel.extents[k]
    batches = kernel.count({*kernel.written_axes()} - (a ^ b))
    tiles = batches * sizes.product(sizes.ceildiv(side, _SIDE) for side in sides)
    spare = target.parallel_tasks - 1 - tiles
    # A depth that grows only with the result, as attention's keys do, is short where that is small.
    longest = sizes.limit(sizes.substitute(depth, dict.fromkeys(sizes.names(tiles), 1)))
    if tiles == 0 or sizes.smallest(spare) < 0 or longest < min_depth:
        return 0
    along = [any(kernel.stride(read, k) == 1 for read in kernel.reads(x)) for x in operands]
    # Where all sizes are open, it seldom repays twice the compile time. A sum over rows does, as in
    # X^T X or a weight's gradient: those are samples, and usually many.
    if not isinstance(depth, int) and sizes.limit(spare) < 0 and any(along):
        return 0
    room = sizes.minimum(spare, depth - min_depth)
    # Blocks would cut the long runs in which a matrix streams from memory past a few vectors.
    for is_along, own, other in zip(along, sides, reversed(sides), strict=True):
        if is_along and sizes.smallest(other) <= _FEW and sizes.limit(own) > _STREAMS:
            room = sizes.minimum(room, sizes.maximum(_STREAMS - own, other - _FEW - 1))
            if sizes.smallest(own) > _STREAMS and sizes.at_most(other, _FEW):
                return 0
    return sizes.all_hold(room)
