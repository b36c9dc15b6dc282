"""The passes of a kernel's reductions over a few rows, with vectors along each."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import or_

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.kernel import Kernel, Values
from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span, vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.fixed_order import Reduction, write_totals
from tensmith.kernel.keys import Keys
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var, lane
from tensmith.recipes.points import AtPoint, prefetch, with_invariants, within
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.reductions.reduction import identity
from tensmith_dialect.sizes import Shape, Size

# A gather is as fast as a vector for each run that is shorter than this.
_LEAST_RUN = 8


def worth_keeping(kernel: Kernel, op: Op, known: Collection[Value]) -> list[Value]:
    """What this reduction's pass computes at some cost, and a later pass needs again."""
    cone = [
        x for x in kernel.cone(op.operands[0], known) if x.results and "$k" in kernel.depends[x]
    ]
    later = [
        x.operands[0] for x in (*kernel.sums[kernel.sums.index(op) + 1 :], *kernel.full_writes)
    ]
    here = {*known, *(x.result for x in cone)}
    used = {v for value in later for x in kernel.cone(value, here) for v in x.operands}
    return [
        x.result
        for x in cone
        if (x.result in used or x.result in later)
        and any(op_cycles(y) > 1 and y in cone for y in kernel.cone(x.result, known))
    ]


def run_length(kernel: Kernel, ops: Sequence[Op]) -> Size | None:
    """The length of a row's runs in memory, if a vector could not just step through them."""
    period = kernel.period(ops, "$k")
    if period is None or period % LANES == 0 or sizes.at_most(period, _LEAST_RUN - 1):
        return None
    return period


def extremes_of_result(kernel: Kernel) -> list[Op]:
    """The least and greatest of what it writes in whole vectors, or of its bits. The order of their
    terms changes no bit, so they are found as the rows are written, and take no pass."""
    if kernel.extents["$k"] % LANES != 0 or not kernel.writes_summed_axes:
        return []
    needed = kernel.used_by((*kernel.written, *(op.operands[0] for op in kernel.sums)))
    casts = (op for op in kernel.ops if op.name == "graph.bitcast")
    written = {*kernel.written, *(op.result for op in casts if op.operands[0] in kernel.written)}
    return [
        op
        for op in kernel.sums * (run_length(kernel, kernel.ops) is None)
        if op["kind"] in ("min", "max") and op.operands[0] in written
        if op.result not in needed
    ]


def _sought(kernel: Kernel, op: Op) -> Value | None:
    """For a reduction that seeks a position, as argmax does: the condition, which is mostly false,
    without which an element is the identity."""
    select = op.operands[0].op
    if select is None or select.name != "graph.select":
        return None
    condition, position, other = select.operands
    is_nothing = (
        other.op is not None
        and other.op.name == "graph.constant"
        and other.op["value"].elements[0] == identity(op["kind"], other.tensor.element)
    )
    is_position = any(x.name == "kernel.index" for x in kernel.cone(position))
    return condition if is_nothing and is_position and op["kind"] in ("min", "max") else None


def _any(mask: Var, lanes: int) -> Var:
    """The registers are joined first, or LLVM would pack them into one."""
    return mask.b.any(mask.folded(or_, lanes))


def _joined(parts: Sequence[Var]) -> Var:
    """A power of two of vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return low.b.shuffle(low, high, range(2 * low.lanes))


@dataclass(frozen=True)
class RowPasses(AtPoint):
    """`kept` has a line for each row, with what an earlier pass left for the later ones. What does
    not fill 32 lanes goes `lanes` at a time."""

    rows: Span
    kept: dict[Value, Matrix]
    lanes: int
    totals: dict[Value, Matrix] = field(default_factory=dict)  # each row's in its own column

    @property
    def length(self) -> Size:
        return self.kernel.extents["$k"]

    def each(self, origin: Point | None = None) -> Iterator[tuple[Size, Point]]:
        """A loop over the rows, with their reductions so far."""
        for r in self.b.range(self.rows.count, hint="row"):
            row = (origin or self.origin).at(**{self.rows.axis: self.rows.start + r})
            row.values.update({value: line.load(0, r) for value, line in self.totals.items()})
            yield r, row

    def with_kept(self, point: Point, r: Size, k: Size, value: Values) -> Point:
        """A vector of a row gets what earlier passes kept towards `value`."""
        needed = self.kernel.used_by(value, self.kept)
        for kept, lines in self.kept.items():
            if kept in needed:
                point.values[kept] = lines.load(r, k, point.lanes)
        return point

    def at(
        self, row: Point, r: Size, k: Size, value: Values, lanes: int, tail: Shape = ()
    ) -> Point:
        return self.with_kept(row.at(k=k + lane).vector(lanes, tail), r, k, value)

    def runs(self, start: Size, stop: Size, period: Size) -> Iterator[_Run]:
        """A loop over the runs in a part of the rows. Those of neighbouring rows often lie next to
        each other, so the loop over the rows belongs inside."""
        b, origin = self.b, within(self.origin, self.kernel.in_runs("$k", period, "$run"))
        for _ in b.when(stop - start - 1):
            for run in b.range(sizes.ceildiv(stop, period), start // period, hint="run"):
                first = b.let("first", sizes.maximum(start - run * period, 0))
                count = b.let("steps", sizes.minimum(stop - run * period, period) - first, 1)
                yield _Run(self, origin.at(run=run), run * period, first, count)

    def reduce(self, op: Op) -> None:
        b, element, block = self.b, op.result.tensor.element, op["block"]
        width = sizes.round_up(self.length, LANES) + LANES
        keep = {
            value: Matrix.allocate(b, self.rows.most, width, value.tensor.element, "kept")
            for value in worth_keeping(self.kernel, op, self.kept)
        }
        reduction, keys = Reduction.of(b, op, self.length), Keys.of(b, op)
        blocks = reduction.blocks
        totals = Matrix.allocate(b, sizes.maximum(blocks, 1), self.rows.most, element, "totals")
        for number in b.range(blocks, hint="block"):
            count = block_of(b, "count", self.length, block, number, LANES)
            inner = replace(reduction, element=keys.element)
            for r, lanes in _Block(self, op, inner, keys, keep, number * block, count).chains():
                totals.store(number, r, keys.decode(inner.across_lanes(lanes)))
        for _ in b.when(sizes.maximum(blocks - 2, -blocks)):
            for r in b.range(self.rows.count, hint="row"):
                totals.store(0, r, reduction.of_blocks(partial(totals.load, column=r)))
        self.totals[op.result] = totals
        self.kept.update(keep)

    def fetch_ahead(self, r: Size, k: Size) -> None:
        """While the core computes, memory brings this row's result and the next tile's row."""
        kernel, axis = self.kernel, self.rows.axis
        plain = {"$r", "$k"} | sizes.names_of(kernel.extents.values())
        # Two rows of f32 and their results have to stay in the cache until they are used.
        longest = self.b.target.private_cache_bytes // 16
        is_short = sizes.minimum(sizes.maximum(longest - self.length, 0), 1)
        for op, access in kernel.accesses.items() if is_short != 0 else ():
            if "$r" in access.names and access.names <= plain:
                row = self.rows.start + r + (0 if op in kernel.writes else self.rows.most)
                prefetch(self.origin.at(**{axis: row}, k=k * is_short), [op], "k", LANES)

    def write(self, extremes: Sequence[Op] = ()) -> None:
        b, kernel, root, lanes = self.b, self.kernel, self.kernel.written, self.lanes
        ops = [*kernel.cone(root, self.kept), *kernel.full_writes]
        for _, row in self.each() if kernel.row_writes and not extremes else ():
            write_totals(row)
        if not kernel.writes_summed_axes:
            for _, row in self.each():
                row.at(k=0).write()
        elif (period := run_length(kernel, ops)) is not None:
            for run in self.runs(0, self.length, period):
                for r, row in self.each(run.origin):
                    with_invariants(row, root)
                    for at, tail in vectors(b, run.count, lanes):
                        run.at(row, r, at, root, lanes, tail).write()
        else:
            for r, row in self.each():
                self._write_row(with_invariants(row, root), r, extremes)

    def _write_row(self, row: Point, r: Size, extremes: Sequence[Op]) -> None:
        b, root, lanes, full = self.b, self.kernel.written, self.lanes, self.length // LANES
        keys = [Keys.of(b, op) for op in extremes]
        joins = [Reduction(b, op["kind"], x.element) for op, x in zip(extremes, keys, strict=True)]
        found = [reduction.identity(LANES) for reduction in joins]
        for vector in b.range(full, carry=found, hint="v"):
            (point := self.at(row, r, vector * LANES, root, LANES)).write()
            for at, op in enumerate(extremes):
                found[at] = joins[at].join(found[at], keys[at].encode(point[op.operands[0]]))
        for vector in b.range(self.length // lanes, full * LANES // lanes, hint="v"):
            self.at(row, r, vector * lanes, root, lanes).write()
        for _ in b.when(self.length % lanes - 1):
            self._write_end(row, r)
        for at, op in enumerate(extremes):
            row.values[op.result] = keys[at].decode(joins[at].across_lanes(found[at]))
        if extremes:
            write_totals(row)

    def _write_end(self, row: Point, r: Size) -> None:
        """A masked store can take as long as a dozen others. So the last vector ends with the row,
        and writes some elements again."""
        b, lanes, root = self.b, self.lanes, self.kernel.written
        k = sizes.maximum(self.length - lanes, 0)
        point = self.at(row, r, k, root, lanes, (self.length - 1 - lane,))
        point.values.update({value: point[value] for value in root})  # before the branch
        for is_whole in b.branch(b.holds(self.length - lanes)):
            replace(point, tail=() if is_whole else point.tail, names=dict(point.names)).write()


@dataclass(frozen=True)
class _Run:
    """`count` elements from `first` on, in the run that begins so far along the rows."""

    passes: RowPasses
    origin: Point
    begins: Size
    first: Size
    count: Size

    def k(self, at: Size) -> Size:
        return self.begins + self.first + at

    def at(self, row: Point, r: Size, at: Size, value: Values, lanes: int, tail: Shape) -> Point:
        """A vector of a row. Memory brings the same one of the next run meanwhile."""
        ops = self.passes.kernel.cone(value, self.passes.kept)
        prefetch(row.at(run=row.names["$run"] + 1, k=self.first + at), ops, "k", lanes)
        point = row.at(k=self.first + at + lane).vector(lanes, tail)
        return self.passes.with_kept(point, r, self.k(at), value)


@dataclass(frozen=True)
class _Block:
    """One block of one reduction, in each of the rows."""

    passes: RowPasses
    op: Op
    reduction: Reduction
    keys: Keys
    keep: Mapping[Value, Matrix]
    start: Size
    count: Size

    def chains(self) -> Iterator[tuple[Size, Var]]:
        """A loop over the rows, with the 32 chains of each."""
        ops = self.passes.kernel.cone(self.op.operands[0], self.passes.kept)
        period = run_length(self.passes.kernel, ops)
        return self._straight(ops) if period is None else self._in_runs(period)

    def _term(self, point: Point, r: Size, k: Size) -> Var:
        x = point[self.op.operands[0]]
        for value, lines in self.keep.items():
            lines.store(r, k, point[value], point.lanes)
        return self.keys.encode(x)

    def _versions(self, row: Point, ops: Sequence[Op], carry: list[Var]) -> Iterator[Point]:
        """Branches for the rows that lie inside their guards from end to end, and for the others.
        Where one long row was cut into many, only the last has any padding."""
        b, kernel = self.passes.b, self.passes.kernel
        guards = [
            guard
            for guard in kernel.conditions(ops)
            if {"$r", "$k"} <= sizes.names(guard) and sizes.linear_in(guard, "$k")
        ]
        ends = [row.at(k=k).names for k in (self.start, self.start + self.count - 1)]
        inside = b.holds(*(sizes.substitute(guard, end) for guard in guards for end in ends))
        for is_inside in b.branch(inside, carry):
            yield within(row, kernel.assuming(guards) if is_inside else kernel)

    def _straight(self, ops: Sequence[Op]) -> Iterator[tuple[Size, Var]]:
        passes, reduction, (operand,) = self.passes, self.reduction, self.op.operands
        b, kernel, lanes = passes.b, passes.kernel, passes.lanes
        # A row's last pass before its write has the least to do with memory.
        riding = extremes_of_result(kernel)
        fetches = self.op is [op for op in kernel.sums if op not in riding][-1] and (
            kernel.writes_summed_axes
            or len(kernel.sums) > 1
            or any(op_cycles(x) > 1 and "$k" in kernel.depends[x] for x in ops)
        )
        sought = None if self.keep else _sought(kernel, self.op)
        full, rest = self.count // LANES, self.count % LANES
        steps = sizes.ceildiv(rest, lanes)

        def of_whole_vectors(row: Point, r: Size) -> Var:
            total = [reduction.identity(LANES)]
            for version in self._versions(with_invariants(row, operand), ops, total):
                for vector in b.range(full, carry=total, hint="v"):
                    point = passes.at(version, r, k := self.start + vector * LANES, operand, LANES)
                    if fetches:
                        passes.fetch_ahead(r, k)
                    matters = _any(point[sought], lanes) if sought else b.holds()
                    for _ in filter(None, b.branch(matters, total)):
                        total[0] = reduction.join(total[0], self._term(point, r, k))
            return total[0]

        def of_rest(row: Point, r: Size, step: Size) -> Var:
            k, tail = self.start + full * LANES + step * lanes, rest - 1 - step * lanes - lane
            x = self._term(passes.at(row, r, k, operand, lanes, (tail,)), r, k)
            return b.select(b.holds(tail, lanes=lanes), x.widened(lanes), reduction.identity(1))

        if isinstance(steps, int):
            for r, row in passes.each():
                total = of_whole_vectors(row, r)
                parts = [of_rest(row, r, step) for step in range(steps)]
                parts += [reduction.identity(lanes)] * (LANES // lanes - steps)
                yield r, reduction.join(total, _joined(parts)) if steps else total
            return
        # Only the vectors that the rest reaches are computed, each with one mask for all the rows.
        chains = Matrix.allocate(b, passes.rows.most, LANES, reduction.element, "chains")
        for r, row in passes.each():
            chains.store(r, 0, of_whole_vectors(row, r))
        for step in b.range(steps, hint="v"):
            for r, row in passes.each():
                before = chains.load(r, step * lanes, lanes)
                chains.store(r, step * lanes, reduction.join(before, of_rest(row, r, step)))
        for r in b.range(passes.rows.count, hint="row"):
            yield r, chains.load(r, 0, LANES)

    def _in_runs(self, period: Size) -> Iterator[tuple[Size, Var]]:
        """A run may start at any lane, so the chains are rotated to meet it: they are stored twice
        over, and loaded from an offset."""
        passes, reduction, (operand,) = self.passes, self.reduction, self.op.operands
        b = passes.b
        chains = Matrix.allocate(b, passes.rows.most, 2 * LANES, reduction.element, "chains")

        def store(r: Size, total: Var) -> None:
            chains.store(r, 0, total)
            chains.store(r, LANES, total)

        for r in b.range(passes.rows.count, hint="row"):
            store(r, reduction.identity(LANES))
        for run in passes.runs(self.start, self.start + self.count, period):
            turn = (run.k(0) - sizes.maximum(run.begins - period, self.start)) % LANES
            full = b.let("full", (run.count - 1) // LANES)
            tail = run.count - 1 - full * LANES - lane
            for r, row in passes.each(run.origin):
                total = [chains.load(r, turn, LANES)]
                for at in (vector * LANES for vector in b.range(full, carry=total, hint="v")):
                    x = self._term(run.at(row, r, at, operand, LANES, ()), r, run.k(at))
                    total[0] = reduction.join(total[0], x)
                point = run.at(row, r, full * LANES, operand, LANES, (tail,))
                x = self._term(point, r, run.k(full * LANES)).widened(LANES)
                x = b.select(b.holds(tail, lanes=LANES), x, reduction.identity(1))
                store(r, reduction.join(total[0], x))
        last = sizes.maximum((self.start + self.count - 1) // period * period, self.start)
        for r in b.range(passes.rows.count, hint="row"):
            yield r, chains.load(r, (self.start - last) % LANES, LANES)
