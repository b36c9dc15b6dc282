"""A convolution's left operand, which the register tile reads from a strip of the image.

Neighbouring windows overlap, so rows of A would hold each pixel once for every tap. Instead a task
copies the pixels under its windows once, with their padding and their prologue. In that strip

    A[m, k] = strip[where window m starts + where step k lies inside any window]

Each of the two terms comes from a table, and the first stays in a register while a tile runs.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import Span, sweep
from tensmith.kernel.point import Point
from tensmith.loop.builder import Buffer, LoopBuilder, Var, lane, run_from
from tensmith.recipes.contraction.matrices import Matrices
from tensmith.recipes.points import within
from tensmith.targets import Target
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64

from .panels import is_interleaved

# The rows of a tile fall into too few sets of the cache where pixels are a multiple of this apart.
_ALIASING_BYTES = 1024
# Rows of A are packed from runs of whole vectors from here on, and then stay in L2 a block of k at
# a time. A strip holds all the channels at once, so it has to be half as much to copy.
_MANY_CHANNELS = 32


@dataclass(frozen=True)
class _Slide:
    """Along one axis, tap t of the window at p sees the pixel stride * p + dilation * t."""

    windows: Size
    taps: int = 1
    stride: int = 1
    dilation: int = 1

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1)

    @property
    def pixels(self) -> Size:
        return self.stride * (self.windows - 1) + self.reach + 1


@dataclass(frozen=True)
class Windows:
    """A pixel's position counts through the padded images in row-major order."""

    image: Value
    kernel: Kernel  # gives `image` at `$line` and `$column`, which counts pixels and channels
    slides: Sequence[_Slide]  # one for each axis of the rows, a batch of images included
    channels: Size
    tile: RegisterTile
    target: Target

    @staticmethod
    def of(
        kernel: Kernel, matrices: Matrices, tile: RegisterTile, target: Target
    ) -> Windows | None:
        """None unless A slides over an image."""
        image, extents = matrices.a, dict(kernel.extents)
        accesses = {op: kernel.accesses[op] for op in kernel.cone(image) if op in kernel.accesses}
        slides = {axis: _Slide(extents[axis]) for axis in matrices.groups["m"]}
        counted_by, slid = {axis: axis for axis in slides}, list[str]()
        summed = list(kernel.summed)
        for tap in (axis for axis in kernel.summed if extents[axis] != 1):
            if not (found := _slide_of(kernel, image, tap, [*slides])):
                break
            axis, slide = found
            summed.remove(tap)
            # One of the two counts the pixels, and the other has to cancel.
            kept, gone, step = (
                (tap, axis, slide.stride) if slide.dilation == 1 else (axis, tap, slide.dilation)
            )
            shift = {kept: sizes.symbol(kept) - step * sizes.symbol(gone)}
            accesses = {op: access.substitute(shift, Ranges()) for op, access in accesses.items()}
            if axis in slid or any(gone in access.names for access in accesses.values()):
                return None
            slides[axis], counted_by[axis], extents[kept] = slide, kept, slide.pixels
            slid.append(axis)
        is_in_order = slid == [axis for axis in slides if axis in slid]
        if not slid or not is_in_order or kernel.count(summed) == 0:
            return None
        # A strip gives whole runs, and a single row takes those only from interleaved filters.
        run = tile.instruction.depth
        in_runs = is_interleaved(matrices.kernel, matrices.b, tile, "k", "n")
        if run > 1 and not (in_runs and kernel.count(summed) % run == 0):
            return None
        *lines, pixel = counted_by.values()
        by_pixel = replace(kernel, extents=extents, accesses=accesses).regroup(
            g=matrices.groups["g"], line=lines, column=[pixel, *summed]
        )
        return Windows(image, by_pixel, [*slides.values()], kernel.count(summed), tile, target)

    @property
    def shape(self) -> Shape:
        return tuple(slide.pixels for slide in self.slides)

    @property
    def reach(self) -> Size:
        """From a window's first position to its last."""
        return sizes.linearize([slide.reach for slide in self.slides], self.shape)

    @property
    def pitch(self) -> Size:
        size = self.tile.instruction.left.bytes
        aliases = sizes.divide(self.channels * size, _ALIASING_BYTES)[1] == 0
        return self.channels + aliases * self.target.line_bytes // size

    def position(self, row: Size) -> Size:
        """Of the first pixel in a row's window."""
        digits = sizes.delinearize(row, [slide.windows for slide in self.slides])
        corner = [slide.stride * at for slide, at in zip(self.slides, digits, strict=True)]
        return sizes.linearize(corner, self.shape)

    def most_pixels(self, rows: Size) -> Size:
        """In a strip. Each time that an axis moves on, the position skips the inner one's rest."""
        slides = self.slides
        most = self.reach + 1 + slides[-1].stride * (rows - 1)
        for at, (outer, inner) in enumerate(itertools.pairwise(slides), 1):
            moves = sizes.ceildiv(rows - 1, sizes.product(x.windows for x in slides[at:]))
            rest = outer.stride * inner.pixels - inner.stride * inner.windows
            most += moves * sizes.maximum(rest, 0) * sizes.product(self.shape[at + 1 :])
        return most

    def saves_copying(self, rows: int) -> bool:
        """Whether the strip of so many rows is usually smaller than the rows."""
        windows = sizes.limit(sizes.product(slide.windows for slide in self.slides))
        area = sizes.limit(sizes.product(self.shape))
        reach, width = sizes.limit(self.reach), sizes.limit(self.shape[-1])
        along, taps = self.slides[-1], math.prod(slide.taps for slide in self.slides)
        narrow = (reach // max(width, 1) + 1) * (along.stride * rows + along.reach)
        pixels = min(reach + rows * area // max(windows, 1), narrow)
        return pixels * (1 + (sizes.limit(self.channels) >= _MANY_CHANNELS)) <= rows * taps

    def stage(self, origin: Point, rows: Span) -> Callable[[Size, Size], Var]:
        """Copies the rows' strip, and gives A's run at any of them and any k."""
        b, first = origin.frame.b, origin.frame.b.let("first_pixel", self.position(rows.start))
        filled = (
            self._copy(origin, rows, first, self.tile.word_lanes),
            self._window_table(b, rows, first),
            self._step_table(b, self.tile.lanes),
        )
        # Nothing writes them from here on, so the builder shares their loads.
        strip, windows, steps = (replace(buffer, read_only=True) for buffer in filled)
        named = functools.cache(functools.partial(b.let, "offset"))
        run = self.tile.instruction.depth

        def element(row: Size, k: Size) -> Var:
            # The steps of an unrolled loop share an entry, if they lie in one run of memory.
            later = sizes.constant_term(k)
            later %= math.gcd(*(n for x in (k - later, self._run) for _, n in sizes.terms(x)))
            window, step = b.load(windows, row - rows.start), b.load(steps, (k - later) // run)
            return b.load(strip, run_from(named(window) + named(step) + later, run), run)

        return element

    @property
    def _run(self) -> Size:
        """So many steps of k lie one after another in the strip."""
        last = self.slides[-1]
        is_dense = last.dilation == 1 and self.pitch == self.channels
        return self.channels * (last.taps if is_dense else 1)

    def _window_table(self, b: LoopBuilder, rows: Span, first: Size) -> Buffer:
        table = b.alloc(rows.most, I64, "windows")
        for row in b.range(rows.count, hint="row"):
            b.store(table, row, b.index((self.position(rows.start + row) - first) * self.pitch))
        return table

    def _step_table(self, b: LoopBuilder, lanes: int) -> Buffer:
        taps, run = [slide.taps for slide in self.slides], self.tile.instruction.depth
        runs = self.channels // run
        table = b.alloc(math.prod(taps) * runs + lanes, I64, "steps")
        for tap in b.range(math.prod(taps), hint="tap"):
            digits = zip(self.slides, sizes.delinearize(tap, taps), strict=True)
            pixel = sizes.linearize([slide.dilation * at for slide, at in digits], self.shape)
            for vector in b.range(sizes.ceildiv(runs, lanes), hint="v"):
                at = vector * lanes + lane
                b.store(table, tap * runs + at, b.index(pixel * self.pitch + at * run, lanes=lanes))
        return table

    def _copy(self, origin: Point, rows: Span, first: Size, lanes: int) -> Buffer:
        """A vector may reach into the next pixels, which are copied after it."""
        b, channels, along = origin.frame.b, self.channels, self.slides[-1]
        origin = within(origin, self.kernel)
        width, room = along.pixels, self.most_pixels(rows.most) * self.pitch + lanes
        strip = b.alloc(room, self.tile.instruction.left, "strip")
        end = b.let("end", self.position(rows.start + rows.count - 1) + self.reach + 1)
        # Windows from one line of the result leave out the columns on either side.
        spare = along.windows - 1 - rows.start % along.windows - (rows.count - 1)
        is_narrow = b.let("is_narrow", b.holds(spare).convert(I64), 0, 1)
        left = b.let("left", is_narrow * (first % width))
        right = b.let("right", is_narrow * (-end % width))
        for line in b.range(sizes.ceildiv(end, width), first // width, hint="line"):
            start = b.let("start", sizes.maximum(first - line * width, left))
            count = b.let("count", sizes.minimum(end - line * width, width - right) - start)
            corner = (line * width + start - first) * self.pitch

            def put(_: Size, column: Size, points: Sequence[Point], corner: Size = corner) -> None:
                (point,) = points
                at = corner + column + column // channels * (self.pitch - channels)
                b.store(strip, at + lane, point[self.image].convert(strip.element), point.lanes)

            columns = Span("column", start * channels, count * channels)
            sweep(origin, self.image, Span("line", line, 1), columns, lanes, put, aligned=False)
        return strip


def _slide_of(
    kernel: Kernel, image: Value, tap: str, axes: Sequence[str]
) -> tuple[str, _Slide] | None:
    """The one of `axes` that an index adds to the tap, where the windows leave out no pixel."""
    indices = (at for read in kernel.reads(image) for at in read["at"] if tap in sizes.names(at))
    index, taps = next(indices, 0), kernel.extents[tap]
    for axis in axes:
        match sizes.linear_in(index, axis), sizes.linear_in(index, tap):
            case (int(stride), _), (int(dilation), _) if isinstance(taps, int):
                if min(stride, dilation) == 1 and stride <= taps:
                    return axis, _Slide(kernel.extents[axis], taps, stride, dilation)
    return None
