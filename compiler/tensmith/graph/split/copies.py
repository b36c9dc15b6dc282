"""Copies a kernel's ops into one with other axes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensmith.analysis.kernel import Kernel
from tensmith_dialect import sizes
from tensmith_dialect.attributes import substitute_in
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Op, Value, fresh_name
from tensmith_dialect.ops.kernel import WRITE
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import TensorType


def copy_at(
    b: Builder, op: Op, values: dict[Value, Value], axes: Mapping[str, Size], /, **changes: Any
) -> None:
    """With these indices in place of its `axes`. `values` has the copies so far."""
    b.location, types = op.location, [x.type for x in op.results]
    operands, attributes = [values[x] for x in op.operands], substitute_in({**op.attributes}, axes)
    results = b.create(op.name, operands, attributes | changes, types).results
    values.update(zip(op.results, results, strict=True))


def is_dataflow(kernel: Kernel) -> bool:
    """Whether its ops can be copied, and its sums' terms run past their end without any effect."""
    if kernel.has_control_flow or kernel.has_stores or kernel.routine:
        return False
    checks = {op for op in kernel.ops if op.name == "graph.check_index"}
    terms = tuple(x for op in kernel.sums for x in op.operands)
    return not checks or checks <= {*kernel.cone(kernel.written)} - {*kernel.cone(terms)}


def new_axis(kernel: Kernel, stem: str) -> str:
    return fresh_name(stem, {*kernel.extents, *kernel.positions})


def symbols(axes: Iterable[str]) -> Shape:
    return tuple(map(sizes.symbol, axes))


class Excerpt:
    """A new kernel, which takes the ops that it needs from an old one.

    `at` has the indices for some of the old axes. Where a size in `inside` is negative those are
    past the end, and what is read along them is 0. An old value is not computed if it is `known`,
    or `stored` in a tensor at an index.
    """

    def __init__(
        self,
        kernel: Kernel,
        operands: Sequence[Value],
        at: Mapping[str, Size] = {},
        inside: Shape = (),
    ) -> None:
        self.kernel, self.at, self.inside = kernel, at, inside
        self.b, self.known = Builder(), dict[Value, Value]()
        self.stored: dict[Value, tuple[Value, Shape]] = {}
        self._given = dict(zip(kernel.inputs, operands, strict=True))
        self._arguments: dict[Value, Value] = {}
        self._copied = set[Op]()
        self._writes: list[tuple[Value, Shape, TensorType]] = []

    def __getitem__(self, value: Value) -> Value:
        assert value.op is not None
        self._copy_all([value.op])
        return self.known[value]

    def _copy_all(self, roots: Iterable[Op]) -> None:
        needed, missing = set(roots), []
        for op in reversed(self.kernel.ops):
            if op not in needed or op in self._copied or any(x in self.known for x in op.results):
                continue
            if op.results and op.result in self.stored:
                self.known[op.result] = self.read(*self.stored[op.result])
            else:
                missing.append(op)
                needed.update(self.kernel.needs[op])
        for op in reversed(missing):
            self._copy(op)

    def _copy(self, op: Op) -> None:
        changes = {}
        if op.name == "kernel.read":
            self.known[op.operands[0]] = self._argument(self._given[op.operands[0]])
            if self.inside and not self.kernel.depends[op].isdisjoint(self.at):
                changes["where"] = (*substitute_in(op["where"], self.at), *self.inside)
        copy_at(self.b, op, self.known, self.at, **changes)
        self._copied.add(op)

    def like(self, op: Op, operands: Sequence[Value], /, **changes: Any) -> Value:
        """An old op on new operands."""
        self.b.location = op.location
        return self.b.create(op.name, operands, {**op.attributes, **changes}).result

    def padded(self, value: Value, fill: float) -> Value:
        """An old value, and `fill` past the end."""
        x = self[value]
        return self.b.graph("select", self.holds(*self.inside), x, fill) if self.inside else x

    def holds(self, *where: Size) -> Value:
        return self.b.create("kernel.holds", (), {"where": where}).result

    def _argument(self, tensor: Value) -> Value:
        return self._arguments.setdefault(tensor, Value(tensor.type))

    def read(self, tensor: Value, at: Shape, where: Shape = ()) -> Value:
        place = {"at": at, "where": where}
        return self.b.create("kernel.read", [self._argument(tensor)], place).result

    def store(self, value: Value, extents: Mapping[str, Size]) -> None:
        """A further result, with a new value at each point of these axes."""
        type = value.tensor.with_shape(tuple(extents.values()))
        self._writes.append((value, symbols(extents), type))

    def write(self, write: Op) -> None:
        """A further result, which is one of the old kernel's."""
        self._copy_all(self.kernel.needs[write])
        result = self.kernel.op.results[self.kernel.touched[write]]
        self._writes.append((self.known[write.operands[0]], write["at"], result.tensor))

    def build(
        self,
        b: Builder,
        extents: Mapping[str, Size],
        into: Sequence[Value | None] = (),
        **attributes: Any,
    ) -> Sequence[Value]:
        """It also has the axes of the old sums that it has taken whole. `into` has for each of the
        first results the tensor that it overwrites, if any."""
        for value, at, _ in self._writes:
            self.b.create(WRITE, [value], {"at": at})
        whole = (axis for op in self._copied for axis in self.kernel.over.get(op, ()))
        extents = {**extents, **{x: self.kernel.extents[x] for x in sorted({*whole} - {*extents})}}
        if any(into):
            for tensor in filter(None, into):
                self._argument(tensor)
            places = tuple([*self._arguments].index(x) if x else -1 for x in into)
            attributes["into"] = places if len(places) > 1 else places[0]
        attributes |= {"axes": tuple(extents), "extents": tuple(extents.values())}
        body, types = Block([*self._arguments.values()], self.b.ops), [x for *_, x in self._writes]
        return b.create("kernel.compute", [*self._arguments], attributes, types, [body]).results
