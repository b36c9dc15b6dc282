"""Makes one kernel with several results out of two that run over the same space.

One of them, the host, keeps its axes. Those of the guest become indices over the host's, so that
both touch a shared tensor at the same cell. What the second kernel read of the first one's results
is then a scalar that is at hand, and what both compute is computed once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.kernel import Kernel
from tensmith.passes.discardable import NODES, nodes_of
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.attributes import identity, map_sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.kernel import overwritten
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.support.lazy import cached_property

# A reduction shares only its rows among threads. As long a map would have shared its elements.
_LONG_ROW = 65536
# A shorter row fills no vector of the widest target, where a flat map would have filled them all.
_SHORT_ROW = 16

# For each axis of the guest, an index over the host's axes.
_Axes = Mapping[str, Size]


@dataclass(frozen=True, eq=False)
class Sibling:
    """A kernel on the values of a function, which stands for these `results` of its ops."""

    op: Op
    results: Sequence[Value]

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel.of(self.op)

    @cached_property
    def cycles(self) -> int:
        return sum(op_cycles(op) for op in self.kernel.ops if definition_of(op.name).pointwise)

    @cached_property
    def tensors(self) -> dict[Op, Value]:
        """The tensor of each read and each write."""
        given = dict(zip(self.kernel.inputs, self.op.operands, strict=True))
        reads = {op: given[op.operands[0]] for op in self.kernel.ops if op.name == "kernel.read"}
        return reads | dict(zip(self.kernel.writes, self.results, strict=True))

    @cached_property
    def nodes(self) -> frozenset[int]:
        return frozenset(nodes_of(self.op))

    @property
    def overwrites(self) -> dict[Value, Value]:
        """The results that lie in an operand's memory, and that operand."""
        pairs = overwritten(self.op.attributes).items()
        return {self.results[result]: self.op.operands[at] for result, at in pairs}


@dataclass(frozen=True)
class Merge:
    """`first` runs before `second` today, and either of them is the host."""

    first: Sibling
    second: Sibling
    host: Sibling
    axes: _Axes

    @property
    def guest(self) -> Sibling:
        return self.second if self.host is self.first else self.first

    def moved(self, sibling: Sibling, size: Size) -> Size:
        if sibling is self.host:
            return size
        return self.host.kernel.ranges.simplify(sizes.substitute(size, self.axes))

    def cell(self, sibling: Sibling, access: Op) -> Shape:
        return tuple(self.moved(sibling, at) for at in access["at"])

    @cached_property
    def spanned(self) -> frozenset[str]:
        """The host's axes that the guest runs along."""
        return sizes.names_of(self.axes.values()).intersection(self.host.kernel.extents)

    def is_aligned(self) -> bool:
        """Whether the guest runs once for each of the host's points or rows, both reduce the same
        axes, and the second needs of the first one's results only what is written at its point."""
        host, guest = self.host.kernel, self.guest.kernel
        if self.axes.keys() != guest.extents.keys():
            return False
        if guest.sums and [*map(self.axes.get, guest.summed)] != [*map(sizes.symbol, host.summed)]:
            return False
        written = {self.first.tensors[op]: op for op in self.first.kernel.writes}
        return (
            self.spanned in (set(host.extents), set(host.extents).difference(host.summed))
            and host.count(self.spanned) == guest.count(guest.extents)
            and all(
                not read["where"]
                and sizes.names_of(read["at"]).isdisjoint(self.second.kernel.positions)
                and self.cell(self.second, read) == self.cell(self.first, written[x])
                for read, x in self.second.tensors.items()
                if x in written
            )
        )

    def shares(self, origin: Callable[[Value], Hashable]) -> bool:
        """Whether along each of the guest's axes, both touch neighbouring cells of one tensor, or
        of tensors with one `origin`."""
        host, guest = self.host, self.guest
        shared = [
            guest.kernel.depends[own]
            for own, x in guest.tensors.items()
            for op, y in host.tensors.items()
            if origin(x) == origin(y) and x.tensor.shape == y.tensor.shape
            if all(
                isinstance(gap, int) for gap in map(operator.sub, self.cell(guest, own), op["at"])
            )
        ]
        return bool(shared) and set[str]().union(*shared) == guest.kernel.extents.keys()

    def suits_the_guest(self, target: Target) -> bool:
        """A map has to keep its contiguous vectors and its threads under the host's recipe."""
        host, guest = self.host.kernel, self.guest.kernel
        if guest.sums or (host.sums and self.spanned.isdisjoint(host.summed)):
            return True
        last = guest.written_axes()[-1:]
        if not host.sums:
            own = sizes.names_of(self.axes[axis] for axis in last)
            return own.issuperset(host.written_axes()[-1:])
        rows, length = map(sizes.limit, (host.count(host.row_axes()), host.count(host.summed)))
        if length < _SHORT_ROW and rows * length >= _LONG_ROW and _is_flat(guest):
            return False
        return (rows >= target.parallel_tasks or length < _LONG_ROW) and all(
            not access.where and all(guest.stride(op, axis) in (0, 1) for axis in last)
            for op, access in guest.accesses.items()
            if op in self.guest.tensors
        )

    def build(self, builder: Builder, is_needed: Callable[[Value], bool]) -> Sibling:
        """It stores those results of either kernel that something else needs. `builder` is empty,
        and takes the ops of its region."""
        body = _Body(builder)
        for sibling in self.first, self.second:
            body.add(sibling, self)
        results = [x for x in body.written if is_needed(x)]
        for x in results:
            scalar, at = body.written[x]
            body.builder.create("kernel.write", [scalar], {"at": at})
        overwrites, into = self.first.overwrites | self.second.overwrites, list[int]()
        for old in map(overwrites.get, results):
            into.append(-1 if old is None else body.position(old))
        outer, host = Builder(), self.host.op
        outer.location = host.location
        attributes = {"axes": host["axes"], "extents": host["extents"]}
        attributes["into"] = None if max(into) < 0 else into if into[1:] else into[0]
        attributes[NODES] = sorted(self.first.nodes | self.second.nodes)
        region = Block([*body.inputs.values()], body.builder.ops)
        types = [x.type for x in results]
        return Sibling(
            outer.create(host.name, [*body.inputs], attributes, types, [region]), results
        )


def merges(first: Sibling, second: Sibling) -> Iterator[Merge]:
    """The ways to line two kernels up: by the tensors that both touch, or axis by axis."""
    for host, guest in (first, second), (second, first):
        own, theirs = guest.kernel.extents, host.kernel.extents
        ways = [_axes_by_tensors(host, guest, first.results)]
        if [*own.values()] == [*theirs.values()]:
            ways.append(dict(zip(own, map(sizes.symbol, theirs), strict=True)))
        yield from filter(Merge.is_aligned, (Merge(first, second, host, way) for way in ways))


def _is_flat(kernel: Kernel) -> bool:
    """Whether it reads only scalars and the offset that it writes, so its axes collapse to one."""
    written = kernel.accesses[kernel.writes[0]].offset
    return all(x.offset == written or isinstance(x.offset, int) for x in kernel.accesses.values())


def _axes_by_tensors(host: Sibling, guest: Sibling, passed: Sequence[Value]) -> _Axes:
    """Where the guest runs along a whole axis of a tensor, it takes the host's index there. The
    tensors that are `passed` from one to the other decide first."""
    pairs = ((x, a, b) for a, x in guest.tensors.items() for b, y in host.tensors.items() if x is y)
    axes: dict[str, Size] = {}
    for x, own, theirs in sorted(pairs, key=lambda pair: pair[0] not in passed):
        if theirs.attributes.get("where") or sizes.names_of(theirs["at"]) & host.kernel.positions:
            continue
        for at, index, size in zip(own["at"], theirs["at"], x.tensor.shape, strict=True):
            if (axis := sizes.as_atom(at)) and guest.kernel.extents.get(axis) == size:
                axes.setdefault(axis, index)
    return axes


class SharedBody:
    """The region of a kernel that is made of several, in which equal scalars are one."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.inputs: dict[Value, Value] = {}
        self.positions: dict[Value, str] = {}

    def name(self, index: Value) -> str:
        if index not in self.positions:
            self.positions[index] = f"$g{len(self.positions)}"
            self.builder.create("kernel.let", [index], {"name": self.positions[index]})
        return self.positions[index]

    def scalar(self, op: Op, operands: Sequence[Value], attributes: dict[str, object]) -> Value:
        b, types = self.builder, [op.result.type]
        key = op.name, *operands, identity(attributes), *types
        return b.shared(key, lambda: b.create(op.name, operands, attributes, types).result)


class _Body(SharedBody):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.written: dict[Value, tuple[Value, Shape]] = {}

    def position(self, tensor: Value) -> int:
        self.inputs.setdefault(tensor, Value(tensor.type))
        return [*self.inputs].index(tensor)

    def add(self, sibling: Sibling, merge: Merge) -> None:
        b, scalars, names = self.builder, dict[Value, Value](), dict[str, Size]()

        def moved(size: Size) -> Size:
            return sizes.substitute(merge.moved(sibling, size), names)

        for op in sibling.kernel.ops:
            b.location, tensor = op.location, sibling.tensors.get(op)
            if op.name == "kernel.read" and tensor in self.written:
                scalars[op.result] = self.written[tensor][0]
                continue
            if op.name == "kernel.read" and tensor is not None:
                scalars[op.operands[0]] = self.inputs.setdefault(tensor, Value(tensor.type))
            operands = [scalars[x] for x in op.operands]
            attributes = map_sizes(op.meaning, moved)
            if op.name == "kernel.write" and tensor is not None:
                self.written[tensor] = operands[0], attributes["at"]
            elif op.name == "kernel.let":
                names[op["name"]] = sizes.symbol(self.name(operands[0]))
            else:
                if op.name == "kernel.reduce":
                    attributes["axes"] = merge.host.kernel.summed
                scalars[op.result] = self.scalar(op, operands, attributes)
