"""Kernels with a scan. A team takes a row, or a piece of one, a chunk at a time.

Its clusters scan the chunk's tiles side by side, and only the tiles' last elements form a chain.
Where neighbouring rows are contiguous instead, a block fetches a few of them together, unless they
are short or so many that each thread can take a row of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.threads import (
    across_cluster,
    barrier,
    exchange,
    gpu_of,
    grid_for,
    in_lock_step,
    own_item,
    shared_out,
)
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.loop.builder import Var
from tensmith.recipes.general.versions import either
from tensmith.recipes.reduction.gpu.teams import (
    RowSchedule,
    Team,
    check_teams,
    chunk_for,
    row_schedule,
)
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Shape, Size

from .order import DISTANCES, Scan, pieces_of

# A thread that scans by itself has one load in flight, so it takes more of them to fill a device.
_THREADS_FOR_ROWS = 4


def _pieces(kernel: Kernel) -> tuple[Size, Size]:
    return pieces_of(kernel.regroup(r=kernel.row_axes(), k=kernel.summed))


def _chunk(kernel: Kernel, target: Gpu) -> int:
    """The tiles' ends take less than a byte for each element."""
    return chunk_for(target, kernel.sums[0].result.tensor.element.bytes + 1)


def _default_schedule(kernel: Kernel, target: Gpu) -> RowSchedule:
    (pieces, longest), kept = _pieces(kernel), kernel.sums[0].result.tensor.element.bytes
    return row_schedule(kernel, target, _chunk(kernel, target), kept, longest, pieces)


def _check(kernel: Kernel, target: Gpu, schedule: RowSchedule) -> None:
    check_teams(schedule, target, _chunk(kernel, target), _pieces(kernel)[1])


def _lower(frame: Frame, schedule: RowSchedule) -> Grid:
    frame = frame.regroup(r=frame.kernel.row_axes(), k=frame.kernel.summed)
    b, rows, (pieces, longest) = frame.b, frame.kernel.extents["$r"], pieces_of(frame.kernel)

    def scan_of(job: Size) -> Scan:
        piece, r = sizes.delinearize(job, [pieces, rows])
        return Scan.of(frame.at(r=b.let("row", r, 0, rows - 1)), b.let("at", piece, 0, pieces - 1))

    def apart() -> Grid:
        for job in own_item(b, rows * pieces, schedule.threads):
            _serially(scan_of(job))
        return grid_for(rows * pieces, schedule.threads)

    def side_by_side() -> Grid:
        side = schedule.threads // LANES
        counts = {"piece": pieces, "group": sizes.ceildiv(rows, side)}
        piece, group = b.split(TASK, **counts)
        element = frame.kernel.sums[0].result.tensor.element
        team, movers = Team.side_by_side(b, side, chunk, element, group * side, rows)
        scan = Scan.of(frame.at(r=team.row), piece)
        _in_tiles(scan, team, replace(scan, origin=frame.at(r=movers.row)), movers)
        return Grid(sizes.product(counts.values()), schedule.threads)

    chunk, in_pairs = _chunk(frame.kernel, gpu_of(b)), frame.kernel.sums[0]["block"] == 1
    if schedule.across_rows:
        few = _THREADS_FOR_ROWS * gpu_of(b).filling_threads - rows * pieces
        return apart() if in_pairs else either(b, [few, longest - 2 * LANES], side_by_side, apart)
    team, grid = Team.of(b, schedule, chunk, rows * pieces, longest)
    if in_pairs:
        _in_pairs(scan_of(team.row), team)
    else:
        _in_tiles(scan := scan_of(team.row), team, scan, team)
    return grid


def _serially(scan: Scan) -> None:
    """The whole piece in one thread, with a tile kept in memory."""
    b, reduction, (operand,) = scan.b, scan.reduction, scan.op.operands
    nothing, join = reduction.identity(1), reduction.join
    # Element k lies in slot k + 1. Slot 0 has what an exclusive scan gives for the first element.
    tile = b.alloc(LANES + 1, reduction.element, "tile")

    def scan_tile(filled: Size) -> None:
        for d in DISTANCES:
            for run in b.range(sizes.ceildiv(filled - d, 2 * d), hint="run"):
                middle = 2 * d * run + d
                lower = b.load(tile, middle)
                for k in b.range(sizes.minimum(d, filled - middle), hint="k"):
                    b.store(tile, middle + k + 1, join(lower, b.load(tile, middle + k + 1)))

    def scan_block(start: Size, count: Size, blocks: Var) -> Var:
        tiles, total = [nothing], [nothing]
        for first, filled in scan.tiles(count, tiles):
            for k in b.range(filled, hint="k"):
                b.store(tile, k + 1, scan.at(start + first + k)[operand])
            scan_tile(filled)
            for k in b.range(filled, hint="k"):
                inside = b.load(tile, k if scan.op["exclusive"] else k + 1)
                scan.write(scan.at(start + first + k), blocks, tiles[0], inside)
            tiles[0] = join(tiles[0], b.load(tile, filled))
        for _ in b.when(reduction.length - start - reduction.block - 1, carry=total):
            whole = replace(reduction, length=reduction.block)
            total[0] = whole.serially(lambda k: scan.at(start + k)[operand])
        return total[0]

    b.store(tile, 0, nothing)
    scan.over_blocks(scan_block)


def _in_tiles(scan: Scan, team: Team, moved: Scan, movers: Team) -> None:
    """A thread scans one row with its `team`, and reads and writes one with the `movers`."""
    b, reduction, lanes = scan.b, scan.reduction, team.lanes
    nothing, join = reduction.identity(1), reduction.join
    chunk = team.allocate(reduction.element, "chunk")
    # The last element of each tile, and then the chain of those before it.
    ends = b.alloc(team.tiles, reduction.element, "ends", "shared")

    def own_tiles(count: Size) -> Iterator[tuple[Size, Shape]]:
        """This cluster's, each with the condition that it exists. Where the whole block takes
        part in an exchange, all the clusters take equally many steps."""
        clusters, cluster = team.size // LANES, (team.member - team.in_cluster) // LANES
        tiles = sizes.ceildiv(count, LANES)
        if in_lock_step(b.target) > 1:
            yield from ((tile, ()) for tile in shared_out(b, tiles, cluster, clusters))
            return
        for step in b.range(sizes.ceildiv(tiles, clusters), hint="step"):
            yield (tile := step * clusters + cluster), (tiles - 1 - tile,)

    def scan_tile(tile: Size, exists: Shape, count: Size) -> None:
        """Each round doubles the run that `whole` covers, and so the scan's last element."""
        k, x = tile * LANES + team.in_cluster, [nothing]
        for _ in b.when(count - 1 - k, carry=x):
            x[0] = b.load(chunk, team.slot(k))
        inside, whole = nothing if scan.op["exclusive"] else x[0], x[0]
        for d in DISTANCES:
            other = exchange(whole, d)
            inside = b.select((b.index(team.in_cluster) & d).ne(0), join(other, inside), inside)
            whole = join(whole, other)
        b.store(chunk, team.slot(k), inside, where=exists)
        b.store(ends, team.first_tile + tile, whole, where=(-team.in_cluster, *exists))

    def scan_chunk(start: Size, count: Size, blocks: Var, tiles: Var, total: Var) -> list[Var]:
        def term(k: Size, tail: Shape) -> Var:
            return moved.at(start + k).vector(lanes, tail)[scan.op.operands[0]]

        movers.fill(chunk, count, term, together=2 if lanes > 1 else 1 if movers is team else 4)
        barrier(b)
        if not b.ranges.nonnegative(reduction.block - reduction.length):  # a later block needs it
            total = team.chain(reduction, total, count, lambda k: b.load(chunk, team.slot(k)))
            barrier(b)
        for tile, exists in own_tiles(count):
            scan_tile(tile, exists, count)
        barrier(b)
        chain = [tiles]
        for _ in b.when(-team.member, carry=chain):
            for tile in b.range(sizes.ceildiv(count, LANES), carry=chain, hint="tile"):
                last = b.load(ends, team.first_tile + tile)
                b.store(ends, team.first_tile + tile, chain[0])
                chain[0] = join(chain[0], last)
            if movers is not team:
                b.store(ends, team.first_tile + team.chunk // LANES, blocks)
        barrier(b)
        if movers is not team:
            blocks = b.load(ends, movers.first_tile + team.chunk // LANES)
        for _ in b.when(movers.exists):
            for k, tail in movers.vectors(count):
                before = b.load(ends, movers.first_tile + k // LANES, lanes)
                point = moved.at(start + k).vector(lanes, tail)
                moved.write(point, blocks, before, b.load(chunk, movers.slot(k), lanes))
        barrier(b)
        return [chain[0], total]

    def scan_block(start: Size, count: Size, blocks: Var) -> Var:
        carry = [nothing, nothing]
        for first, filled in team.chunks(count, carry):
            carry[:] = scan_chunk(start + first, filled, blocks, *carry)
        return across_cluster(reduction, carry[1], team.in_cluster)

    scan.over_blocks(scan_block)


def _in_pairs(scan: Scan, team: Team) -> None:
    """Blocks of one element, as the totals of a long scan's blocks are."""
    b, reduction, (operand,) = scan.b, replace(scan.reduction, block=team.chunk), scan.op.operands
    nothing, chunk = reduction.identity(1), team.allocate(reduction.element, "chunk")

    def scan_chunk(start: Size, count: Size, after_earlier: Callable[[Var], Var]) -> Var:
        for k in team.elements(count):
            b.store(chunk, team.slot(k), reduction.join(nothing, scan.at(start + k)[operand]))
        barrier(b)
        prefix = team.pair_off(reduction, chunk, count)
        for _ in b.when(team.exists):
            for k in team.elements(count):
                point = scan.at(start + k)
                inside = nothing if scan.op["exclusive"] else point[operand]
                scan.write(point, after_earlier(prefix(k)), nothing, inside)
        total = prefix(count)
        barrier(b)
        return total

    reduction.with_prefixes(scan_chunk)


RECIPE = Recipe(_default_schedule, _lower, _check)
