"""Runs a kernel's rows through a `Plan`, for a Fourier transform of a symbolic length."""

from __future__ import annotations

from collections.abc import Iterator

from tensmith.kernel.routine import Tensors
from tensmith.loop.complex import Complex, ComplexVar
from tensmith.recipes.fft.stockham import Rows
from tensmith_dialect import sizes
from tensmith_dialect.ops.routines.fourier_factors import is_inverse, length_of, scale_power
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import F64, I64

from .plan import Lines, Plan, Team


class PlannedRows:
    """The kernel's rows, as forward transforms of complex numbers. An inverse is one of those
    between two conjugations."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors, self.rows = tensors, Rows(tensors.frame.kernel)
        self.length, self.count = length_of(tensors.op), sizes.product(self.rows.shape)
        self.part = tensors.op.result.tensor.element.part

    def _index(self, row: Size, at: Size) -> Shape:
        return self.rows.index(sizes.delinearize(row, self.rows.shape), at)

    def _read(self, row: Size, j: Size, lanes: int, tail: Shape) -> Complex:
        op, b, n = self.tensors.op, self.tensors.frame.b, self.length
        if op.name != "graph.irfft":
            z = Complex.of(self.tensors.read(0, self._index(row, j), lanes, tail))
            return z.conjugate() if is_inverse(op.name, op.attributes) else z
        z = Complex.of(self.tensors.read(0, self._index(row, sizes.minimum(j, n - j)), lanes, tail))
        below = b.select(b.holds(j - 1, n - 1 - 2 * j, lanes=lanes), -z.imag, 0)
        return Complex(z.real, b.select(b.holds(2 * j - n - 1, lanes=lanes), z.imag, below))

    def _write(self, row: Size, j: Size, z: Complex, tail: Shape) -> None:
        op, b = self.tensors.op, self.tensors.frame.b
        if power := scale_power(op.name, op.attributes):
            n = b.index(self.length).convert(F64)
            z = z.scaled((1 / (n if power == 1 else b.apply("sqrt", n))).convert(self.part))
        z = z.conjugate() if is_inverse(op.name, op.attributes) else z
        value = z.real if op.name == "graph.irfft" else ComplexVar(z)
        self.tensors.write(self._index(row, j), {0: value}, tail)

    def _vectors(self, plan: Plan, lines: Lines) -> Iterator[tuple[Size, Size, Size]]:
        """(place in memory, row of the bundle, first element) for each vector of the lines."""
        step = plan.either(0, lines.width)
        for line, column in plan.team.each(lines.count, lines.width):
            yield lines.at(line, column), line * plan.bundles, line * step + column

    def _tails(self, team: Team, j: Size, count: Size) -> Iterator[Shape | None]:
        """Branches for a vector from `j` on: all of it lies below `count`, or some, or None.

        It may run past its line. That reads padding, and writes what the next line writes again.
        """
        b = team.b
        for is_whole in b.branch(b.holds(count - j - team.lanes)):
            if is_whole or team.lanes == 1:
                yield () if is_whole else None
                continue
            for is_partial in b.branch(b.holds(count - j - 1)):
                yield (count - 1 - j - team.lane,) if is_partial else None

    def _fill(self, plan: Plan, first: Size, lines: Lines) -> None:
        team, b = plan.team, plan.b
        zero = Complex.of(b.constant(0, self.part, team.lanes))
        for at, row, start in self._vectors(plan, lines):
            for tail in self._tails(team, start, self.length):
                z, j = zero, start + team.lane
                if tail is not None:
                    z = self._read(first + row, j, team.lanes, tail)
                    z = plan.chirped(z, j)
                    z = z.where(b.holds(*tail, lanes=team.lanes), zero) if tail else z
                team.store(at, z)

    def _empty(self, plan: Plan, first: Size, lines: Lines) -> None:
        team, wanted = plan.team, self.tensors.op.result.tensor.shape[self.tensors.op["axis"]]
        for at, row, start in self._vectors(plan, lines):
            for tail in self._tails(team, start, wanted):
                if tail is not None:
                    z = plan.chirped(team.load(at), start + team.lane, conjugated=True)
                    self._write(first + row, start + team.lane, z, tail)

    def transform(self, team: Team, number: Size, teams: Size) -> None:
        """A team's share of the rows. Each row or bundle is one job, or two if it convolves. Job -1
        then makes the filter's spectrum."""
        b = team.b
        start = b.let("first", self.count * number // teams)
        count = b.let("count", self.count * (number + 1) // teams - start, 1)
        plan = Plan(team, self.length, self.part, count)
        plan.fill_tables()
        more, bundle = b.let("more", plan.convolves.convert(I64), 0, 1), plan.bundle
        for job in b.range(sizes.ceildiv(count, bundle) * (1 + more), -more, hint="job"):
            counted = b.index(sizes.maximum(job, 0))
            step = b.let("step", counted & b.index(more), 0, 1)
            done = b.let("done", (counted >> b.index(more)) * b.index(bundle), 0, count - 1)
            rows = b.let("rows", sizes.minimum(bundle, count - done), 1)
            for _ in b.when(-step):
                lines = plan.lines(0, plan.matrix(0), rows)
                for is_filter in b.branch(b.holds(-1 - job)):
                    if is_filter:
                        for at, _, j in self._vectors(plan, lines):
                            team.store(at, plan.tap(j + team.lane))
                    else:
                        self._fill(plan, start + done, lines)
                for _ in b.when(plan.bundles - 1):
                    team.transpose(lines, Lines(plan.size, plan.length, rows, bundle))
            result = plan.transform(step, plan.bundles * (1 - step) * plan.size)
            turned = plan.matrix(step + 1)
            for _ in b.when(more - 1 - step):
                for _, at in team.each(1, turned.height * turned.pitch):
                    z = team.load(result + at)
                    for is_filter in b.branch(b.holds(-1 - job)):
                        if is_filter:
                            team.store(plan.filter + at, z)
                        else:
                            team.store(at, (z * team.load(plan.filter + at)).conjugate())
            for _ in b.when(step - more):
                lines = plan.lines(plan.either(plan.size - result, result), turned, rows)
                for _ in b.when(plan.bundles - 1):
                    team.transpose(Lines(result, plan.length, rows, bundle), lines)
                self._empty(plan, start + done, lines)
