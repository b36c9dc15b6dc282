"""Writes loop IR from ordinary Python, so that a recipe reads like its algorithm.

    total = [b.constant(0, F32, lanes=8)]
    for k in b.range(depth, carry=total):
        total[0] = b.fma(b.load(x, k), b.load(y, 8 * k + lane, lanes=8), total[0])

The body of a `for` runs once, at compile time. `carry` is a list that the body updates in place.
An op without effects is placed outside every loop that it does not depend on, and made only once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense, sizes_in
from tensmith_dialect.errors import Location
from tensmith_dialect.ir import Block, Function, Op, Port, Value
from tensmith_dialect.ops import loop
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import (
    I1,
    I64,
    Array,
    BufferType,
    DType,
    Type,
    element_in,
    lanes_in,
    size_names,
    with_lanes,
)

lane = sizes.symbol(loop.LANE)
Operand: TypeAlias = "Var | float"
# From this many lanes on, a few loads and shuffles beat a gather of elements that lie so close.
_LEAST_SHUFFLED, _LONGEST_STEP = 8, 8


def is_shuffled(step: Size | None, lanes: int) -> bool:
    """Whether a vector of elements so far apart is picked from whole ones, with two from each."""
    is_close = isinstance(step, int) and 2 <= step <= min(lanes // 2, _LONGEST_STEP)
    return is_close and lanes >= _LEAST_SHUFFLED


def run_from(first: Size, lanes: int) -> Size:
    return first + lane if lanes > 1 else first


def _spread(where: Shape, step: int, position: Size) -> Shape:
    """Conditions on a lane, as ones on the position step * lane, which admit those in between."""
    spread = []
    for condition in where:
        match sizes.linear_in(condition, loop.LANE):
            case (int(slope), rest) if slope:
                condition = step * (rest // abs(slope)) + (position if slope > 0 else -position)
        spread.append(condition)
    return tuple(spread)


def _binary(name: str, swapped: bool = False) -> Callable[[Var, Operand], Var]:
    if swapped:
        return lambda self, other: self.b.apply(name, other, self)
    return lambda self, other: self.b.apply(name, self, other)


def _comparison(kind: str) -> Callable[[Var, Operand], Var]:
    return lambda self, other: self.b.compare(kind, self, other)


class Var:
    """A scalar or a vector. Beside a vector, a scalar or a Python number goes into every lane.

    `depth` is that of the innermost region whose values it depends on.
    """

    __slots__ = ("b", "depth", "element", "lanes", "value")

    def __init__(self, b: LoopBuilder, value: Value, depth: int) -> None:
        self.b, self.value, self.depth = b, value, depth
        self.element, self.lanes = element_in(value.type), lanes_in(value.type)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    eq, ne = _comparison("eq"), _comparison("ne")

    def __neg__(self) -> Var:
        return self.b.apply("neg", self) if self.element.is_float else 0 - self

    def __invert__(self) -> Var:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a Var has no value at compile time: use select or branch")

    def like(self, number: float) -> Var:
        return self.b.constant(number, self.element, self.lanes)

    def convert(self, element: DType) -> Var:
        """A count becomes a float here. LLVM 22 would fold 0 / 0 only after it has made an x86 max
        of the select that reads it, and that max then loses the NaN."""
        op = self.value.op
        if op and op.name == "loop.constant" and self.element is I64 and element.is_float:
            count = int(op["value"].elements[0])
            if abs(count) < 2**element.fraction_bits:  # it is exact
                return self.b.constant(float(count), element, self.lanes)
        return self._as("convert", element)

    def bitcast(self, element: DType) -> Var:
        """Each lane's bits as an element of the same width."""
        return self._as("bitcast", element)

    def _as(self, how: str, element: DType) -> Var:
        same = element is self.element
        return self if same else self.b.pure(how, [self], with_lanes(element, self.lanes))

    def reversed(self) -> Var:
        return self.b.shuffle(self, self, range(self.lanes)[::-1])

    def folded(self, join: Callable[[Var, Var], Var], lanes: int = 1) -> Var:
        """Joins its lower half with its upper one, until so many lanes are left."""
        x = self
        while (half := x.lanes // 2) >= lanes:
            x = join(*(self.b.shuffle(x, x, range(at, at + half)) for at in (0, half)))
        return x

    def widened(self, lanes: int) -> Var:
        if self.lanes == lanes:
            return self
        type, op = with_lanes(self.element, lanes), self.value.op
        if op is not None and op.name == "loop.constant":
            return self.b.pure("constant", [], type, value=op["value"])
        return self.b.pure("splat", [self], type)


def packed(scalars: Sequence[Var]) -> Var:
    """A vector of these, of which there are a power of two."""
    b, count = scalars[0].b, len(scalars)
    if all(x is scalars[0] for x in scalars):
        return scalars[0].widened(count)
    if count == 2:
        return b.shuffle(scalars[0].widened(2), scalars[1].widened(2), (0, 2))
    return b.shuffle(packed(scalars[: count // 2]), packed(scalars[count // 2 :]), range(count))


@dataclass(frozen=True, eq=False)
class Buffer:
    value: Value
    # Nothing writes it while the kernel runs, so a load can move and be shared like arithmetic.
    read_only: bool = False
    shift: Size = 0  # added to each load's and store's offset, in a copy of a part of a tensor
    depth = 0  # as a Var's

    @property
    def element(self) -> DType:
        return element_in(self.value.type)


@dataclass
class _Scope:
    ranges: Ranges
    # Ops move no further out than this scope: a branch keeps the work that it guards.
    floor: int = 0
    ops: list[Op] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)  # what is no longer `known` when it ends


def wrapped(number: int, element: DType) -> int:
    low, high = element.limits
    return (number - low) % (high - low + 1) + low


@lru_cache(maxsize=4096)
def _literal(number: float, spelling: str, element: DType) -> Dense:
    """`spelling` tells -0.0 from 0.0 in the cache."""
    return Dense.scalar(number if element.is_float else wrapped(int(number), element), element)


class LoopBuilder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.location: Location | None = None  # of the ops that it makes
        self.known: dict[Hashable, Any] = {}  # what has been made, and is still in scope
        self.products: dict[str, None] = {}  # see `multiplies_in`
        self._scopes = [_Scope(Ranges())]
        self.ops = self._scopes[0].ops  # of the function's own block
        self._arguments: list[Value] = []
        self._depths: dict[str, int] = {}  # where each index name is bound
        self._varying = {loop.LANE}  # the names that differ between lanes
        self._numbers = itertools.count()
        self._constants: dict[tuple[str, DType, int], Var] = {}  # a literal is slow to hash
        self._lane_ranges: dict[tuple[Ranges, int], Ranges] = {}

    # The function

    def argument(self, type: BufferType, name: str, read_only: bool = False) -> Buffer:
        self._arguments.append(Value(type, name))
        return Buffer(self._arguments[-1], read_only)

    def multiplies_in(self, way: Literal["matrix unit", "register tile", "scalar"]) -> None:
        """Notes for the plan how the code that follows sums a product."""
        self.products[way] = None

    def finish(self, name: str, tasks: Size, **attributes: Size) -> Function:
        """The kernel. `attributes` are its other `loop.` attributes, such as a GPU's `threads`."""
        body = Block(self._arguments, [*self.ops, Op("func.return", (), {}, ())])
        stated = {"loop.tasks": tasks} | {f"loop.{key}": size for key, size in attributes.items()}
        ops = list(body.walk())
        values = [value for op in ops for value in op.attributes.values()]
        made = {
            result.type for op in ops for result in op.results if type(result.type) is BufferType
        }
        buffers = (*made, *(argument.type for argument in self._arguments))
        used = sizes.names_of(sizes_in((*stated.values(), *values))).union(
            *map(size_names, buffers)
        )
        passed = sorted(used - self._depths.keys() - {loop.LANE, loop.TASK, loop.THREAD})
        ports = tuple(Port(argument.name or "") for argument in self._arguments)
        self.forget()
        return Function(name, body, ports, (), {**stated, "loop.sizes": tuple(passed)})

    def forget(self) -> None:
        """Its values point back at it, so until then only the cycle collector could free it."""
        self.known.clear()
        self._constants.clear()

    # Placing ops

    def here(self, value: Value) -> Var:
        """What depends on this value stays in the current region."""
        return Var(self, value, len(self._scopes) - 1)

    def add(self, op: Op, depth: int = -1) -> Sequence[Value]:
        """An op with regions is added once they are complete, so what is hoisted precedes it."""
        self._scopes[depth].ops.append(op)
        return op.results

    def effect(
        self, name: str, operands: Sequence[Var | Buffer], /, *types: Type, **attributes: Any
    ) -> list[Var]:
        op = Op(f"loop.{name}", [x.value for x in operands], attributes, types, (), self.location)
        return [*map(self.here, self.add(op))]

    def remember(self, key: Hashable, x: Var) -> Var:
        self.known[key] = x
        self._scopes[max(x.depth, self._scopes[-1].floor)].keys.append(key)
        return x

    def _depth_of(self, indices: Iterable[Size]) -> int:
        return max((self._depths.get(name, 0) for name in sizes.names_of(indices)), default=0)

    def pure(
        self,
        name: str,
        operands: Sequence[Var | Buffer],
        type: Type,
        depth: int = 0,
        **attributes: Any,
    ) -> Var:
        values = []
        for operand in operands:  # most of a compilation's ops come here, so it is spelled out
            values.append(operand.value)
            if operand.depth > depth:
                depth = operand.depth
        key = (name, type, *values, *attributes.values())
        found: Var | None = self.known.get(key)
        if found is not None:
            return found
        op = Op(f"loop.{name}", values, attributes, [type], (), self.location)
        if name in ("constant", "lanes"):  # these are no work for a branch to guard
            self.known[key] = constant = Var(self, self.add(op, 0)[0], 0)
            return constant
        scope = self._scopes[max(depth, self._scopes[-1].floor)]
        scope.ops.append(op)
        scope.keys.append(key)
        self.known[key] = made = Var(self, op.results[0], depth)
        return made

    # Arithmetic

    def constant(self, number: float | Dense, element: DType, lanes: int = 1) -> Var:
        if isinstance(number, Dense):
            return self.pure("constant", [], with_lanes(element, lanes), value=number)
        if (key := (repr(number), element, lanes)) not in self._constants:
            literal, type = _literal(number, key[0], element), with_lanes(element, lanes)
            self._constants[key] = self.pure("constant", [], type, value=literal)
        return self._constants[key]

    def _aligned(self, operands: Sequence[Operand], lanes: int = 1) -> list[Var]:
        given, total = [], 0
        for operand in operands:
            if isinstance(operand, Var):
                given.append(operand)
                total += operand.lanes
                if operand.lanes > lanes:
                    lanes = operand.lanes
        if total == lanes * len(operands):
            return given
        return [
            x.widened(lanes) if isinstance(x, Var) else self.constant(x, given[0].element, lanes)
            for x in operands
        ]

    def apply(self, name: str, *operands: Operand) -> Var:
        """`loop.<name>`, for the ops whose result has their operands' type."""
        aligned = self._aligned(operands)
        return self.pure(name, aligned, aligned[0].value.type)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Var:
        x, y, z = self._aligned((a, b, c))
        return self.pure("fma", (x, y, z), x.value.type) if x.element.is_float else x * y + z

    def compare(self, kind: str, a: Operand, b: Operand) -> Var:
        aligned = self._aligned((a, b))
        if aligned[0].element.kind == "unsigned" and b == 0 and kind in ("lt", "ge"):
            return self.constant(kind == "ge", I1, aligned[0].lanes)
        return self.pure("compare", aligned, with_lanes(I1, aligned[0].lanes), kind=kind)

    def select(self, condition: Var, a: Operand, b: Operand) -> Var:
        x, y = self._aligned((a, b), condition.lanes)
        return self.pure("select", [condition.widened(x.lanes), x, y], x.value.type)

    def any(self, mask: Var) -> Var:
        return mask if mask.lanes == 1 else self.pure("any", [mask], I1)

    def shuffle(self, a: Var, b: Var, lanes: Iterable[int]) -> Var:
        picked = tuple(lanes)
        return self.pure("shuffle", [a, b], with_lanes(a.element, len(picked)), lanes=picked)

    # Indices

    @property
    def ranges(self) -> Ranges:
        return self._scopes[-1].ranges

    def _ranges_with(self, lanes: int) -> Ranges:
        key = (self.ranges, lanes)
        if key not in self._lane_ranges:
            self._lane_ranges[key] = self.ranges.between(loop.LANE, 0, lanes - 1)
        return self._lane_ranges[key]

    def _settle(self, at: Size, where: Shape, lanes: int) -> tuple[Size, Shape]:
        """An access without the arithmetic and the conditions that the ranges decide."""
        ranges = self._ranges_with(lanes)
        if not where:
            return ranges.simplify(at), ()
        conditions = dict.fromkeys(map(ranges.simplify, where))
        return ranges.simplify(at), tuple(c for c in conditions if not ranges.nonnegative(c))

    def varies(self, *indices: Size) -> bool:
        return not self._varying.isdisjoint(sizes.names_of(indices))

    def index(self, size: Size, element: DType = I64, lanes: int = 1) -> Var:
        size = self._ranges_with(lanes).simplify(size)
        if isinstance(size, int):
            return self.constant(size, element)
        type = with_lanes(element, lanes if self.varies(size) else 1)
        return self.pure("index", [], type, self._depth_of([size]), of=size)

    def holds(self, *where: Size, lanes: int = 1) -> Var:
        _, where = self._settle(0, where, lanes)
        if not where:
            return self.constant(1, I1)
        type = with_lanes(I1, lanes if self.varies(*where) else 1)
        return self.pure("holds", [], type, self._depth_of(where), where=where)

    def _new_name(self, hint: str, depth: int) -> str:
        name = f"${hint}" if f"${hint}" not in self._depths else f"${hint}{next(self._numbers)}"
        self._depths[name] = depth
        return name

    def let(
        self, hint: str, value: Var | Size, low: Size | None = 0, high: Size | None = None
    ) -> Size:
        """A name for an index, of which later proofs know only that it lies in [low, high]."""
        if not isinstance(value, Var):
            value = self.ranges.simplify(value)
            if not any(isinstance(atom, sizes.Call) for atom in sizes.atoms(value)):
                return value
            value = self.index(value)
        depth = max(value.depth, self._scopes[-1].floor)
        name = self._new_name(hint, depth)
        self.add(Op("loop.let", [value.value], {"name": name}, ()), depth)
        if value.lanes > 1:
            self._varying.add(name)
        self._scopes[-1].ranges = self.ranges.between(name, low, high)
        return sizes.symbol(name)

    def digits(self, number: Size, counts: Sequence[Size], hint: str = "digit") -> Shape:
        """A number below the counts' product, as digits of which the last moves fastest."""
        pairs = zip(sizes.delinearize(number, counts), counts, strict=True)
        return tuple(self.let(hint, digit, 0, count - 1) for digit, count in pairs)

    def task_count(self, count: Size) -> Size:
        """One that depends on the threads gets a name: proofs about it are slow, and fail."""
        if loop.WORKERS not in sizes.names(count):
            return count
        if count not in self.known:
            self.known[count] = self.let("tasks", self.pure("index", [], I64, of=count), 1)
            self._scopes[-1].keys.append(count)
        name: Size = self.known[count]
        return name

    def split(self, name: str, **counts: Size) -> list[Size]:
        """`$task` or `$thread` as digits with these counts, the last of which moves fastest."""
        counts = {hint: self.task_count(count) for hint, count in counts.items()}
        self._scopes[-1].ranges = self.ranges.below(name, sizes.product(counts.values()))
        digits = sizes.delinearize(sizes.symbol(name), list(counts.values()))
        return [
            self.let(hint, digit, 0, count - 1)
            for (hint, count), digit in zip(counts.items(), digits, strict=True)
        ]

    # Memory

    def alloc(self, count: Size, element: DType, name: str, space: str = "private") -> Buffer:
        (buffer,) = self.add(Op("loop.alloc", (), {}, [BufferType(count, element, space)]), 0)
        buffer.name = name
        return Buffer(buffer)

    def table(self, array: Array) -> Buffer:
        if (literal := Dense.of(array)) not in self.known:
            type = BufferType(array.size, literal.type.element, "table")
            (self.known[literal],) = self.add(Op("loop.table", (), {"value": literal}, [type]), 0)
        return Buffer(self.known[literal], read_only=True)

    def load(
        self, buffer: Buffer, at: Size, lanes: int = 1, where: Shape = (), tail: Shape = ()
    ) -> Var:
        """A vector if the access varies by lane, else a scalar. `tail` masks only a vector."""
        depth = self._depth_of((at := at + buffer.shift, *where))
        at, where = self._settle(at, where, lanes)
        if not self.varies(at, *where):
            lanes = 1
        elif tail:
            where, depth = where + self._settle(0, tail, lanes)[1], max(depth, self._depth_of(tail))
        type = with_lanes(buffer.element, lanes)
        if not buffer.read_only:
            return self.effect("load", [buffer], type, at=at, where=where)[0]
        step, first = sizes.linear_in(at, loop.LANE) or (0, at)
        lines = [sizes.linear_in(condition, loop.LANE) for condition in where]
        is_even = all(x and isinstance(x[0], int) and not self.varies(x[1]) for x in lines)
        if is_shuffled(step, lanes) and is_even and not self.varies(first):
            step = sizes.evaluate(step, {})
            # The last vector overlaps another, so that no element beyond the last one is read.
            whole = {}
            for start in (*range(0, (step - 1) * lanes, lanes), (step - 1) * (lanes - 1)):
                place = {"at": first + start + lane, "where": _spread(where, step, start + lane)}
                whole[start] = self.pure("load", [buffer], type, depth, **place)
            return self._every(step, whole)
        places = self._repeated_places(at, lanes) if not self.varies(*where) else None
        if places:
            scalar = with_lanes(buffer.element, 1)
            return packed(
                [self.pure("load", [buffer], scalar, depth, at=x, where=where) for x in places]
            )
        return self.pure("load", [buffer], type, depth, at=at, where=where)

    def _every(self, step: int, vectors: dict[int, Var]) -> Var:
        """Elements `step` apart, picked from vectors that start at 0 and the other offsets."""
        (_, picked), *later = vectors.items()
        lanes = picked.lanes
        held: Sequence[int] = [step * n % lanes for n in range(lanes)]
        for start, x in later:
            places = (step * n - start for n in range(lanes))
            taken = (lanes + at if 0 <= at < lanes else held[n] for n, at in enumerate(places))
            picked, held = self.shuffle(picked, x, taken), range(lanes)
        return picked

    def _repeated_places(self, at: Size, lanes: int) -> list[Size] | None:
        """Each lane's offset, if lanes share them, as a group's filters do a channel. Broadcasts
        of so few elements beat a gather."""
        if lanes < _LEAST_SHUFFLED or lanes.bit_count() > 1 or sizes.linear_in(at, loop.LANE):
            return None
        places = [sizes.substitute(at, {loop.LANE: n}) for n in range(lanes)]
        return places if 2 * len(set(places)) <= lanes and not self.varies(*places) else None

    def store(
        self, buffer: Buffer, at: Size, value: Var, lanes: int = 1, where: Shape = ()
    ) -> None:
        value = value.widened(max(lanes, value.lanes))
        at, where = self._settle(at + buffer.shift, where, value.lanes)
        self.effect("store", [buffer, value], at=at, where=where)

    def prefetch(self, buffer: Buffer, at: Size, level: int = 1, write: bool = False) -> None:
        self.effect("prefetch", [buffer], at=self.ranges.simplify(at), level=level, write=write)

    # Control

    def _open(self, ranges: Ranges, is_branch: bool) -> None:
        self._scopes.append(
            _Scope(ranges, len(self._scopes) if is_branch else self._scopes[-1].floor)
        )

    def _close(self, arguments: Sequence[Value], yielded: Sequence[Var]) -> Block:
        self.effect("yield", yielded)
        scope = self._scopes.pop()
        for key in scope.keys:
            self.known.pop(key, None)
        return Block(arguments, scope.ops)

    def body(self, arguments: Sequence[Value], build: Callable[[], Sequence[Var]]) -> Block:
        """The region of a loop. `build` adds its ops, and gives what they yield."""
        self._open(self.ranges, is_branch=False)
        return self._close(arguments, build())

    def _loop(
        self, name: str, ranges: Ranges, carry: list[Var], **attributes: Any
    ) -> Iterator[None]:
        initial, types = [x.value for x in carry], [x.value.type for x in carry]
        arguments = [*map(Value, types)]
        self._open(ranges, is_branch=False)
        carry[:] = map(self.here, arguments)
        yield
        op = Op(name, initial, attributes, types, [self._close(arguments, carry)])
        carry[:] = map(self.here, self.add(op))

    def range(
        self, stop: Size, start: Size = 0, *, carry: list[Var] | None = None, hint: str = "i"
    ) -> Iterator[Size]:
        """A loop over [start, stop). A single step leaves no loop, and none leaves nothing."""
        start, stop = self.ranges.simplify(start), self.ranges.simplify(stop)
        if isinstance(steps := stop - start, int) and steps <= 1:
            yield from [start] * steps
            return
        name = self._new_name(hint, len(self._scopes))
        ranges = self.ranges.between(name, start, stop - 1)
        for _ in self._loop(
            "loop.for", ranges, carry or [], index=name, start=start, stop=stop, step=1
        ):
            yield sizes.symbol(name)

    def repeat(self, carry: list[Var]) -> Iterator[Callable[[Var], None]]:
        """A loop that runs at least once. Its body ends by calling what is yielded with a scalar
        condition, which says whether to run again."""
        for _ in self._loop("loop.repeat", self.ranges, carry):
            yield lambda again: carry.insert(0, again)

    def as_long_as(self, holds: Callable[..., Var], carry: list[Var]) -> Iterator[None]:
        """A loop that asks a scalar condition of the carried values before each step."""
        for enters in self.branch(holds(*carry), carry):
            for again in self.repeat(carry) if enters else ():
                yield
                again(holds(*carry))

    def branch(self, condition: Var, carry: list[Var] | None = None) -> Iterator[bool]:
        """Yields True for the code to run if a scalar condition holds, then False for the other."""
        carry, source = [] if carry is None else carry, condition.value.op
        if source is not None and source.name == "loop.constant":
            yield any(source["value"].data)
            return
        before, regions, location = list(carry), [], self.location
        for taken in (True, False):
            self._open(self.ranges, is_branch=True)
            carry[:] = before
            yield taken
            regions.append(self._close((), carry))
        op = Op("loop.if", [condition.value], {}, [x.value.type for x in carry], regions, location)
        carry[:] = map(self.here, self.add(op))

    def when(self, *where: Size, carry: list[Var] | None = None) -> Iterator[None]:
        """Yields once, for code to run if no size in `where` is negative."""
        if not any(self.ranges.nonnegative(-1 - self.ranges.simplify(size)) for size in where):
            yield from (None for taken in self.branch(self.holds(*where), carry) if taken)
