"""The plan that a kernel makes for a Fourier transform whose length is known only at the call.

A team, which is a core's lanes or a GPU block's threads, keeps one row as a matrix in memory of its
own. It transforms the columns, multiplies by twiddles, transposes, and transforms the columns
again. So every loop runs along the matrix's rows, whatever the factors are. A length with a prime
factor above 7 takes Bluestein's method, which runs the same code twice.

A short row would leave those loops too little to do, so a core takes a *bundle* of such rows: each
element of the matrix is then a run of numbers, one from each row. The arithmetic is the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensmith.loop.builder import Buffer, LoopBuilder, Var, lane
from tensmith.loop.complex import Complex
from tensmith.loop.transpose import transpose
from tensmith.recipes.fft.butterflies import dft
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I32, I64, DType

from .roots import as_power, root

_PRIMES = (2, 3, 5, 7)
_RADICES = (8, 4, *_PRIMES)
# A twiddle is the product of one for a run of this many columns and one for a place in the run. No
# team has more lanes.
RUN = 16
# From so many points on, a row's own matrix has a run along each side, and fills the vectors.
_UNBUNDLED = RUN * RUN
# In a bundle's two matrices of complex f64. They fill L1, unless one vector of rows takes more.
_POINT_BYTES = 32


def _matrix_size(n: Size) -> Size:
    """A convolution has L <= 8 n / 3 points. The sides differ by at most a factor of 7, so they add
    up to less than 3.1 sqrt(L), and padding both adds less than L / 8 + 6000. That also holds a
    bundle, of at most RUN * _UNBUNDLED points."""
    return RUN * (3 * n // RUN + 376)


def _tables_size(n: Size) -> Size:
    """For a matrix of h rows: h roots, and h * (RUN + width / RUN) twiddles."""
    return RUN * (3 * n // (8 * RUN) + 600)


def _chirp_size(n: Size) -> Size:
    """A vector may start at any element."""
    return sizes.round_up(n, RUN) + RUN


def memory_size(n: Size) -> Size:
    """The floats that a team needs: two matrices, the filter, two sets of tables and the chirp."""
    return 2 * (3 * _matrix_size(n) + 2 * _tables_size(n) + _chirp_size(n))


@dataclass(frozen=True)
class Team:
    """Its memory has a vector of real parts, then their imaginary ones, and so on."""

    b: LoopBuilder
    memory: Buffer
    start: Size
    lanes: int = 1
    threads: int = 1
    thread: Size = 0

    @property
    def lane(self) -> Size:
        return lane if self.lanes > 1 else 0

    def each(self, height: Size, width: Size) -> Iterator[tuple[Size, Size]]:
        """Shares out (row, first column) for the vectors of a rectangle, and waits for them all."""
        b = self.b
        if self.threads == 1:
            for row in b.range(height, hint="row"):
                for vector in b.range(sizes.ceildiv(width, self.lanes), hint="vector"):
                    yield row, vector * self.lanes
            return
        for turn in b.range(sizes.ceildiv(height * width, self.threads), hint="turn"):
            item = turn * self.threads + self.thread
            for _ in b.when(height * width - 1 - item):
                row = b.let("row", item // width)
                yield row, b.let("column", b.index(item - row * width))
        b.effect("barrier", [])

    def place(self, at: Size, plane: Size = 0) -> Size:
        return self.start + 2 * at + plane * self.lanes

    def load(self, at: Size) -> Complex:
        """The vector that starts at a multiple of `lanes`."""
        places = (self.place(at, plane) + self.lane for plane in (0, 1))
        return Complex(*(self.b.load(self.memory, place, self.lanes) for place in places))

    def store(self, at: Size, z: Complex) -> None:
        for plane, x in enumerate((z.real, z.imag)):
            self.b.store(self.memory, self.place(at, plane) + self.lane, x, self.lanes)

    def number(self, table: Size, at: Size) -> Complex:
        """One number of a table that starts at a multiple of `lanes`."""
        places = (self.place(table + at, plane) - at % self.lanes for plane in (0, 1))
        return Complex(*(self.b.load(self.memory, place) for place in places))

    def padded(self, count: Size) -> Size:
        return self.lanes * self.b.let("vectors", sizes.ceildiv(count, self.lanes), 1)

    def transpose(self, source: Lines, target: Lines) -> None:
        """The source's last line stands in for the target's padding."""
        b, lanes = self.b, self.lanes
        for tile, k in self.each(sizes.ceildiv(source.width, lanes), target.pitch):
            rows = [b.let("row", sizes.minimum(k + n, source.count - 1)) for n in range(lanes)]
            for plane in b.range(2, hint="plane"):
                places = (self.place(source.at(row, tile * lanes), plane) for row in rows)
                square = [b.load(self.memory, place + self.lane, lanes) for place in places]
                for n, x in enumerate(transpose(square)):
                    place = self.place(target.at(tile * lanes + n, k), plane)
                    b.store(self.memory, place + self.lane, x)


@dataclass(frozen=True)
class Lines:
    """A rectangle in a team's memory."""

    start: Size
    count: Size
    width: Size
    pitch: Size

    def at(self, line: Size, column: Size) -> Size:
        return self.start + line * self.pitch + column


@dataclass(frozen=True)
class _Matrix:
    """Element j lies in row j floordiv width."""

    height: Size
    width: Size
    pitch: Size
    roots: Size  # where each of its tables starts

    @property
    def places(self) -> Size:
        """For each row, the twiddles of the places in a run."""
        return self.roots + sizes.round_up(self.height, RUN)

    def runs(self, run: Size) -> Size:
        """A run's twiddle in each row."""
        return self.places + RUN * self.height + run * sizes.round_up(self.height, RUN)


def _sides(n: Var) -> tuple[Var, Var, Var]:
    """What is left of n without its small primes, and those shared evenly between two sides."""
    b, state = n.b, [n, n.like(1), n.like(1)]
    for again in b.repeat(state):
        (rest, height, width), factor = state, n.like(1)
        for prime in _PRIMES:
            factor = b.select(b.apply("rem", rest, prime).eq(0), prime, factor)
        grown = b.apply("min", height, width) * factor
        state[:] = [rest / factor, grown, b.apply("max", height, width)]
        again(factor > 1)
    return state[0], state[1], state[2]


def _convolution_length(n: Var) -> Var:
    """The least 4, 5 or 6 times a power of two that holds 2 n - 1 points."""
    b, state = n.b, [n.like(1)]
    for again in b.repeat(state):
        state[0] *= 2
        again(8 * state[0] < 2 * n - 1)
    length = 8 * state[0]
    for times in (6, 5):
        length = b.select(times * state[0] >= 2 * n - 1, times * state[0], length)
    return length


class Plan:
    """For a team with so many `rows` to transform."""

    def __init__(self, team: Team, n: Size, part: DType, rows: Size) -> None:
        b, lanes = team.b, team.lanes
        self.team, self.b, self.n, self.part = team, b, n, part
        self.size = _matrix_size(n)  # the two matrices start at 0 and here
        self.filter, self.tables = 2 * self.size, 3 * self.size
        self.convolves = _sides(b.index(n))[0] > 1
        length = b.select(self.convolves, _convolution_length(b.index(n)), b.index(n))
        _, self.height, self.width = _sides(length)
        self.length = b.let("length", length, 1)
        self.bundles: Size = 0  # 1 if it does
        self.bundle: Size = 1  # the rows in one
        if lanes > 1:
            is_short = b.holds(_UNBUNDLED - 1 - self.length, 2 * rows - lanes)
            self.bundles = b.let("bundles", is_short.convert(I64), 0, 1)
            points = min(b.target.l1_bytes // _POINT_BYTES, RUN * _UNBUNDLED)
            fitting = sizes.maximum(points // (lanes * team.padded(self.length)), 1)
            vectors = sizes.minimum(fitting, sizes.ceildiv(rows, lanes))
            self.bundle = self.either(lanes * vectors, 1)

    def either(self, bundled: Size, alone: Size) -> Size:
        if self.bundles == 0:
            return alone
        b, is_bundle = self.b, self.b.holds(self.bundles - 1)
        return b.let("either", b.select(is_bundle, b.index(bundled), b.index(alone)))

    def matrix(self, turns: Size) -> _Matrix:
        """The shape after this many transpositions."""
        b, is_turned = self.b, self.b.holds(turns % 2 - 1)
        height = b.let("height", b.select(is_turned, self.width, self.height), 1)
        width = b.let("width", b.select(is_turned, self.height, self.width), 1)
        pitch = self.team.padded(self.either(width * self.bundle, width))
        roots = b.let("roots", self.tables + turns % 2 * _tables_size(self.n))
        return _Matrix(height, width, pitch, roots)

    def lines(self, start: Size, matrix: _Matrix, rows: Size) -> Lines:
        """How rows are read and written: as one row's matrix, or as a line each."""
        width = self.either(self.length, matrix.width)
        return Lines(start, self.either(rows, matrix.height), width, self.team.padded(width))

    def when(self, condition: Var, carry: list[Var] | None = None) -> Iterator[None]:
        return (None for is_taken in self.b.branch(condition, carry) if is_taken)

    def fill_tables(self) -> None:
        """Only a convolution turns its matrix back, and needs twiddles for both shapes."""
        b, team, n, length = self.b, self.team, self.n, self.b.index(self.length)

        def index(size: Size) -> Var:
            return as_power(b.index(size, I32, team.lanes))

        for turns in b.range(2, hint="turns"):
            m = self.matrix(turns)
            for _, k in team.each(1, m.height):
                team.store(m.roots + k, root(index(k + team.lane), b.index(m.height), self.part))
            for _ in self.when(self.convolves | b.holds(-turns)):
                for k, place in team.each(m.height, sizes.minimum(RUN, m.width)):
                    power = index(k) * index(place + team.lane)
                    team.store(m.places + k * RUN + place, root(power, length, self.part))
                for run, k in team.each(sizes.ceildiv(m.width, RUN), m.height):
                    power = index(k + team.lane) * index(run * RUN)
                    team.store(m.runs(run) + k, root(power, length, self.part))
        for _ in self.when(self.convolves):
            for _, first in team.each(1, n):
                j, twice = b.index(first + team.lane, I64, team.lanes), b.index(2 * n)
                z = root(as_power(b.apply("rem", j * j, twice)), twice, self.part)
                for plane, x in enumerate((z.real, z.imag)):
                    b.store(team.memory, self._chirp(plane) + first + team.lane, x)

    def _chirp(self, plane: int) -> Size:
        return self.team.place(self.tables + 2 * _tables_size(self.n)) + plane * _chirp_size(self.n)

    def _chirp_at(self, j: Size, tail: Shape = ()) -> Complex:
        team, places = self.team, (self._chirp(plane) + j for plane in (0, 1))
        return Complex(*(self.b.load(team.memory, place, team.lanes, tail) for place in places))

    def chirped(self, z: Complex, j: Size, conjugated: bool = False) -> Complex:
        """What enters or leaves a convolution, if there is one."""
        parts = [z.real, z.imag]
        for _ in self.when(self.convolves, parts):
            product = (z.conjugate() if conjugated else z) * self._chirp_at(j)
            parts[:] = product.real, product.imag
        return Complex(*parts)

    def tap(self, j: Size) -> Complex:
        """The conjugate chirp around 0, over the convolution's length."""
        distance = sizes.minimum(j, self.length - j)
        z = self._chirp_at(distance, (distance, self.n - 1 - distance))
        return z.conjugate().scaled(1 / self.b.index(self.length).convert(self.part))

    def transform(self, turns: Size, source: Size) -> Size:
        """It gives where the result starts, which is turned once more."""
        b, state = self.b, [self.b.index(source)]
        for phase in b.range(2, carry=state, hint="phase"):
            matrix = self.matrix(turns + phase)
            stages = [state[0], b.index(1), b.index(matrix.height)]
            for _ in b.as_long_as(lambda source, done, left: left > 1, stages):
                source, done = b.let("source", stages[0]), b.let("done", stages[1], 1)
                stages[1:] = self.stage(matrix, source, done, stages[2])
                stages[0] = b.index(self.size - source)
            state[0], source = stages[0], b.let("source", stages[0])
            for _ in b.when(-phase, carry=state):
                self.turn(matrix, source)
                state[0] = b.index(self.size - source)
        return b.let("result", state[0])

    def stage(self, matrix: _Matrix, source: Size, done: Size, left: Var) -> list[Var]:
        """One of Stockham's stages down the columns. It gives the next `done` and `left`, whose
        product is the height."""
        b, team, chosen, state = self.b, self.team, left.like(1), [self.b.index(done), left]
        for radix in reversed(_RADICES):
            chosen = b.select(b.apply("rem", left, radix).eq(0), radix, chosen)
        for radix in _RADICES:
            for _ in self.when(chosen.eq(radix), state):
                state[:] = b.index(done * radix), left / radix
                rest = b.let("rest", state[1], 1)
                span = team.lanes * b.let("span", b.index(rest * matrix.pitch // team.lanes), 1)
                for is_first in b.branch(b.holds(1 - done)):  # which has no twiddles
                    for k, at in team.each(1 if is_first else done, span):
                        xs = [team.load(source + (k * radix + p) * span + at) for p in range(radix)]
                        for p in () if is_first else range(1, radix):
                            xs[p] *= team.number(matrix.roots, p * k * rest)
                        for q, y in enumerate(dft(xs, inverse=False)):
                            team.store(self.size - source + (k + done * q) * span + at, y)
        return state

    def turn(self, matrix: _Matrix, source: Size) -> None:
        """Twiddles and transposes into the other matrix."""
        for is_bundle in self.b.branch(self.b.holds(self.bundles - 1)):
            (self._turn_bundle if is_bundle else self._turn_row)(matrix, source, self.size - source)

    def _turn_row(self, matrix: _Matrix, source: Size, target: Size) -> None:
        team, height, width = self.team, matrix.height, matrix.width
        lines = Lines(source, height, width, matrix.pitch)
        for k, column in team.each(height, width):
            place = team.load(matrix.places + k * RUN + column % RUN)
            run = team.number(matrix.runs(column // RUN), k)
            team.store(lines.at(k, column), team.load(lines.at(k, column)) * place * run)
        team.transpose(lines, Lines(target, width, height, team.padded(height)))

    def _turn_bundle(self, matrix: _Matrix, source: Size, target: Size) -> None:
        b, team, height, width = self.b, self.team, matrix.height, matrix.width
        for k in b.range(height, hint="k"):
            for c in b.range(width, hint="c"):
                place = team.number(matrix.places + k * RUN, c % RUN)
                run = team.number(matrix.runs(c // RUN), k)
                for _, at in team.each(1, self.bundle):
                    z = team.load(source + (k * width + c) * self.bundle + at)
                    team.store(target + (c * height + k) * self.bundle + at, z * place * run)
