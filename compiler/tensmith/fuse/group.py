"""A kernel while fusion grows it, and the `kernel.compute` that it becomes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import filterfalse
from typing import NamedTuple

from tensmith.analysis.affine import is_bijective, lie_apart
from tensmith.analysis.blocks import LAYOUTS, Reader
from tensmith.analysis.index_maps import CONTRACTIONS, PIECEWISE, IndexedValue
from tensmith.analysis.space import Index, Reference, Space
from tensmith.passes.discardable import COPY, MATERIALIZED, NODES, nodes_of
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense, sizes_in
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import ROUTINES
from tensmith_dialect.ops.kernel import STATISTIC
from tensmith_dialect.ops.layers.convolution import algorithm_of
from tensmith_dialect.ops.movement.views import RESHAPES, VIEWS
from tensmith_dialect.ops.products.contraction import STATISTICS
from tensmith_dialect.ops.reductions.scan import SCANNING
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I32, QUANTIZED, DType, TensorType

_UNBOUNDED = Ranges()


@lru_cache(maxsize=1024)
def _with_axis(ranges: Ranges, name: str, extent: Size, may_be_empty: bool) -> Ranges:
    """Kernels with equal axes get the same object, so an index is simplified once for all."""
    return ranges.between(name, 0, extent - 1) if may_be_empty else ranges.below(name, extent)


@lru_cache(maxsize=4096)
def _simplified(ranges: Ranges, index: Shape, where: Shape, outer: Shape) -> tuple[Shape, Shape]:
    undecided = filterfalse(ranges.nonnegative, map(ranges.simplify, where))
    return tuple(map(ranges.simplify, index)), tuple(dict.fromkeys((*outer, *undecided)))


@lru_cache(maxsize=1024)
def _pairs_off(extents: tuple[tuple[str, Size], ...], index: Shape, count: Size) -> bool:
    space = Space(tuple(Index(axis, 0, extent - 1) for axis, extent in extents))
    return is_bijective(Reference(space, index), count)


class Computed(NamedTuple):
    """`element` is computed in the kernel, from `sources`."""

    element: IndexedValue
    sources: Sequence[IndexedValue]
    reduced: tuple[str, ...] = ()  # its reduced axes, or those of a routine's operands


@dataclass(eq=False)
class Group:
    """It stores `result`: `root` goes to the index `at`."""

    result: Value
    root: IndexedValue = field(init=False)
    at: Shape = ()
    into: Value | None = None  # whose memory the result takes, with the cells that are not written
    extents: dict[str, Size] = field(default_factory=dict)
    ranges: Ranges = _UNBOUNDED
    # A routine's or an attention's other results, which are stored too.
    siblings: list[IndexedValue] = field(default_factory=list)
    steps: list[Computed] = field(default_factory=list)
    peeled: list[Op] = field(default_factory=list)  # the ops between `root` and `result`
    gathered: dict[str, IndexedValue] = field(default_factory=dict)  # the position behind each name
    positions: dict[IndexedValue, str] = field(default_factory=dict)  # and the reverse
    # Set by the first reduction or contraction: the axes that it keeps, and those it reduces.
    kept: frozenset[str] = frozenset()
    reduced: tuple[str, ...] = ()
    contraction: Op | None = None  # the outer one
    has_scan: bool = False
    has_nested: bool = False  # a reduction inside another sum, over axes of its own
    has_routine: bool = False
    inner: tuple[str, ...] = ()  # the axes of a contraction inside that one
    cycles: int = 0
    channels_last: bool = False  # whether the result is stored with its axis 1 innermost

    @property
    def is_tiled(self) -> bool:
        return self.contraction is not None and bool(self.contraction.attributes.get("in_tiles"))

    def new_axis(self, extent: Size, may_be_empty: bool = False) -> str:
        """A kernel runs only when its result has elements, but a reduced axis may be empty."""
        name = f"$i{len(self.extents)}"
        self.extents[name] = extent
        self.ranges = _with_axis(self.ranges, name, extent, may_be_empty)
        return name

    def everywhere(self, value: Value, may_be_empty: bool = False) -> IndexedValue:
        """A value's element at new axes, one for each of its own."""
        axes = ("" if n == 1 else self.new_axis(n, may_be_empty) for n in value.tensor.shape)
        return IndexedValue(value, tuple(sizes.symbol(axis) if axis else 0 for axis in axes))

    def position(self, element: IndexedValue, most: Size) -> Size:
        """A name for an index that data gives, and that lies in [0, most]."""
        element = self.simplified(element, element.where)  # as it will be asked for
        name = self.positions.setdefault(element, f"$g{len(self.gathered)}")
        if name not in self.gathered:
            self.ranges = self.ranges.between(name, 0, most)
            self.gathered[name] = element
        return sizes.symbol(name)

    def axes_in(self, index: Iterable[Size]) -> frozenset[str]:
        names = sizes.names_of(index)
        behind = (self.axes_in(self.gathered[name].index) for name in names & self.gathered.keys())
        return frozenset(names & self.extents.keys()).union(*behind)

    def is_affine(self, index: Shape) -> bool:
        return all(sizes.linear_in(at, axis) for at in index for axis in self.extents)

    def pairs_off(self, axes: frozenset[str], index: Shape, count: Size) -> bool:
        """Whether `index` is proved to visit each of `count` elements once, as `axes` run."""
        return _pairs_off(tuple(x for x in self.extents.items() if x[0] in axes), index, count)

    def simplified(self, element: IndexedValue, outer_where: Shape) -> IndexedValue:
        value, index, where = element
        return IndexedValue(value, *_simplified(self.ranges, index, where, outer_where))

    def in_order(self) -> Iterator[Computed]:
        """Depth first from the root, so that equal kernels come out equal wherever they stand."""
        waiting = {step.element: step for step in self.steps}
        stack: list[IndexedValue | Computed] = [*reversed(self.siblings), self.root]
        stack += [self.gathered[n] for n in sorted(sizes.names_of(self.at) & self.gathered.keys())]
        while stack:
            if isinstance(top := stack.pop(), Computed):
                yield top
            elif step := waiting.pop(top, None):
                stack += [step, *reversed(step.sources)]

    def spares(self, reads: Sequence[Op]) -> bool:
        """Whether there are such reads, and none is of a cell that another point writes."""
        return bool(reads) and all(
            read["at"] == self.at or lie_apart(read["at"], self.at, self.extents, read["where"])
            for read in reads
        )

    def stored_type(self, value: Value) -> TensorType:
        return value.tensor.with_shape(self.stored_at(value.tensor.shape))

    def stored_at(self, index: Shape) -> Shape:
        return (index[0], *index[2:], index[1]) if self.channels_last else index

    def build(self, outer: Builder, groups: Mapping[Value, Group]) -> dict[Value, Value]:
        """Appends the kernel, and gives the new value of each tensor that it stores."""
        body = _Body(outer.inner(), self, groups)
        for step in self.in_order():
            body.scalars[step.element] = body.compute(step)
        results = [self.result, *(sibling.value for sibling in self.siblings)]
        written = [body.scalar(element) for element in (self.root, *self.siblings)]
        for value, at in zip(written, (self.at, *(x.index for x in self.siblings)), strict=True):
            body.name_positions(at)
            body.builder.create("kernel.write", [value], {"at": self.stored_at(at)})
        inputs, into = list(body.inputs.items()), None
        if self.into is not None:
            # What reads other cells of the old value has an input of its own, and so gets a copy.
            reads = [op for op in body.builder.ops if body.inputs.get(self.into) in op.operands]
            if not (len(reads) == 1 if self.has_routine else self.spares(reads)):
                inputs.append((self.into, Value(self.into.type)))
            into = max(at for at, (value, _) in enumerate(inputs) if value is self.into)
        ops = [*self.peeled, *filter(None, (step.element.value.op for step in self.steps))]
        nodes = tuple(sorted({node for op in ops for node in nodes_of(op)}))
        discardable: dict[str, object] = {NODES: nodes, COPY: _why_copied(ops)}
        is_asked = self.result.op is not None and self.result.op.name == "graph.materialize"
        discardable[MATERIALIZED] = is_asked and not discardable[COPY]
        outer.discardable = {name: value for name, value in discardable.items() if value}
        kernel = outer.create(
            "kernel.compute",
            [outer.current(value) for value, _ in inputs],
            {"axes": tuple(self.extents), "extents": tuple(self.extents.values()), "into": into},
            [self.stored_type(result) for result in results],
            [Block([argument for _, argument in inputs], body.builder.ops)],
        )
        for old, new in zip(results, kernel.results, strict=True):
            new.name = old.name
        return dict(zip(results, kernel.results, strict=True))


def _why_copied(ops: Sequence[Op]) -> str | None:
    """The reason, if a kernel of these ops leaves its operand's bytes as they are."""
    if not all(op.name in (*RESHAPES, "graph.materialize") for op in ops):
        return None
    stated = (op[COPY] for op in ops if COPY in op.attributes)
    is_reshaped = any(op.name in RESHAPES for op in ops)
    return next(stated, f"a {'reshaped' if is_reshaped else 'materialized'} tensor is stored")


class _Body:
    def __init__(self, builder: Builder, group: Group, groups: Mapping[Value, Group]) -> None:
        self.builder, self.group, self.groups = builder, group, groups
        self.unnamed = dict(group.gathered)
        self.inputs: dict[Value, Value] = {}
        self.scalars: dict[IndexedValue, Value] = {}
        self.routine: Op | None = None

    def name_positions(self, indices: object) -> None:
        """Adds the `kernel.let` of each gathered position that is mentioned for the first time."""
        for position in sorted(sizes.names_of(sizes_in(indices))) if self.unnamed else ():
            if position in self.unnamed:
                index = self.scalar(self.unnamed.pop(position))
                self.builder.create("kernel.let", [index], {"name": position})

    def create(self, name: str, /, *operands: Value, **attributes: object) -> Value:
        self.name_positions(attributes)
        return self.builder.create(name, operands, attributes).result

    def scalar(self, element: IndexedValue) -> Value:
        if element not in self.scalars:
            type, at = element.value.type, element.index
            if (writer := self.groups.get(element.value)) and writer.channels_last:
                type, at = writer.stored_type(element.value), writer.stored_at(at)
            input = self.inputs.setdefault(element.value, Value(type))
            where = (*element.where, *self.guards(at))
            self.scalars[element] = self.create("kernel.read", input, at=at, where=where)
        return self.scalars[element]

    def guards(self, index: Shape) -> Iterator[Size]:
        """Gathered positions are checked only if there are any. One that is the same all along a
        summed axis is read outside that axis's loop, so the read has to ask whether it is empty."""
        group = self.group
        for name in sorted(sizes.names_of(index) & group.gathered.keys()):
            for axis in sorted(group.axes_in(group.gathered[name].index)):
                last = group.extents[axis] - 1
                if not group.ranges.nonnegative(last) and not self.varies(name, axis):
                    yield last

    def varies(self, position: str, axis: str) -> bool:
        pending, seen = [self.scalar(self.group.gathered[position])], set[Op]()
        while pending:
            if (op := pending.pop().op) and op not in seen:
                if axis in self.group.axes_in(sizes_in(op.meaning)):
                    return True
                seen.add(op)
                pending += op.operands
        return False

    def compute(self, step: Computed) -> Value:
        op, index, b = step.element.value.op, step.element.index, self.builder
        assert op is not None
        b.location, element = op.location, step.element.value.tensor.element
        if op.name in ROUTINES:
            result = self.whole(op, step).results[op.results.index(step.element.value)]
            return self.create("kernel.element", result, at=index)
        if op.name in ("graph.gather", "graph.dynamic_slice"):
            return self.scalar(step.sources[-1])
        operands = [self.scalar(source) for source in step.sources]
        match op.name:
            case "graph.constant":
                return b.graph("constant", value=Dense(TensorType((), element), op["value"].data))
            case "graph.size":
                return self.create("kernel.index", of=op["of"])
            case "graph.iota":
                return self.index(index[op["axis"]], element)
            case "graph.dequantize":
                return b.graph("cast", self.decode(op["format"], index[-1], operands), to=element)
            case "graph.reduce":
                over = {"kind": op["kind"], "axes": step.reduced, "block": op["block"]}
                return self.create("kernel.reduce", *operands, **over, **algorithm_of(op))
            case "graph.scan":
                how = {name: op[name] for name in SCANNING}
                return self.create("kernel.scan", *operands, axes=step.reduced, **how)
            case "graph.winograd":
                position = (self.create("kernel.index", of=at) for at in index[2:])
                over = {"axes": step.reduced, "tile": op["tile"], **op.discardable}
                return self.create("kernel.winograd", *operands, *position, **over)
            case "graph.attend" if at := op.results.index(step.element.value):
                return self.create(STATISTIC, *operands, axes=step.reduced, kind=STATISTICS[at - 1])
            case "graph.attend":
                how = {"zero_nan_rows": op["zero_nan_rows"], **op.discardable}
                return self.create("kernel.attend", *operands, axes=step.reduced, **how)
            case name if name in CONTRACTIONS:
                how = {
                    **op.discardable,
                    **algorithm_of(op),
                    "in_tiles": op.attributes.get("in_tiles"),
                }
                return self.create("kernel.contract", *operands, axes=step.reduced, **how)
            case name if name in (*VIEWS, "graph.materialize"):
                return operands[0] if operands else b.scalar(0, element)  # of an empty tensor
            case name if name in PIECEWISE:
                return self.first_existing(step, operands)
        return self.create(op.name, *operands, **op.meaning)

    def whole(self, op: Op, step: Computed) -> Op:
        """The routine, which the elements of all its results share."""
        if self.routine is None:
            axes, tables = iter(step.reduced), list[Value]()
            for source in step.sources:
                over = {"axes": tuple(next(axes) for _ in source.index)}
                scalar, type = self.scalar(source), source.value.type
                tables += self.builder.create("kernel.tabulate", [scalar], over, [type]).results
            self.routine = self.builder.create(op.name, tables, op.meaning)
        return self.routine

    def index(self, size: Size, element: DType = I32) -> Value:
        return self.builder.graph("cast", self.create("kernel.index", of=size), to=element)

    def decode(self, format: str, position: Size, read: Sequence[Value]) -> Value:
        layout, k = LAYOUTS[format], position % QUANTIZED[format].block
        byte = dict(zip(layout.offsets(k), read, strict=True))
        value: Value = layout.element(Reader(self.builder.graph, byte.__getitem__, self.index), k)
        return value

    def first_existing(self, step: Computed, pieces: Sequence[Value]) -> Value:
        chosen = None
        for source, piece in reversed(list(zip(step.sources, pieces, strict=True))):
            own = source.where[len(step.element.where) :]
            is_last_part = chosen is None and len(pieces) > 1
            if own and not is_last_part:
                otherwise = chosen or self.builder.scalar(0, piece.tensor.element)
                holds = self.create("kernel.holds", where=own)
                piece = self.builder.graph("select", holds, piece, otherwise)
            chosen = piece
        return chosen or self.builder.scalar(0, step.element.value.tensor.element)
