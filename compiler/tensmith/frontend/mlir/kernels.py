"""Builds a `kernel.compute`, in which the importers run on scalars as they do on tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tensmith.frontend.contents import DataDependent
from tensmith.frontend.source import Undecided, Unsupported
from tensmith.graph.simplify.fold import literal_of
from tensmith_dialect import sizes
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.kernels.normal_form import belongs_in_kernel
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.kernel import WRITE
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import TensorType

from .broadcasts import Broadcasting
from .nodes import Ssa
from .translate import Translator


class _Scalars(Broadcasting):
    """A kernel has no guards, so it knows no more than its literals."""

    def size(self, size: Size) -> Value:
        return super().size(size) if isinstance(size, int) else self.graph("size", of=size)

    def obstacle(self, value: Value) -> Undecided | DataDependent | None:
        return None if value in self.known else DataDependent("each point has its own")


def _needed(ops: Sequence[Op]) -> list[Op]:
    kept, used = [], set[Value]()
    for op in reversed(ops):
        if op.regions or not op.results or not used.isdisjoint(op.results):
            kept.append(op)
            used |= op.reads
    return kept[::-1]


class Kernel(Translator):
    """A scalar from outside is read where it is used. A tensor is only there to be indexed."""

    def __init__(self, outer: Translator) -> None:
        if isinstance(outer, Kernel):
            raise Unsupported("it cannot stand in a region of scalars")
        super().__init__(_Scalars(outer.g.facts), outer.context)
        self.g.taken_sizes, self.g.location = outer.g.taken_sizes, outer.g.location
        self.outer, self.extents = outer, dict[str, Size]()
        self.inputs: dict[Value, Value] = {}
        self.point: Sequence[Size] = ()  # the indices of a linalg op's loops
        self._checks: list[tuple[Value, str]] = []
        self._outermost, self._numbers = self.g.ops, itertools.count()

    def __getitem__(self, ssa: Ssa) -> Any:
        if ssa in self.values:
            return self.values[ssa]
        x = self.outer[ssa]
        return x if x.tensor.rank else self.read(x, ())

    def _name(self, stem: str) -> str:
        return f"${stem}{next(self._numbers)}"

    def axes(self, shape: Sequence[Size]) -> Shape:
        """New axes with these extents."""
        new = {self._name("i"): extent for extent in shape}
        self.extents |= new
        return tuple(map(sizes.symbol, new))

    def index(self, of: Size) -> Value:
        if isinstance(of, int):
            return self.g.size(of)
        return self.g.create("kernel.index", (), {"of": of}).result

    def let(self, index: Value, size: Size) -> Size:
        """An index from data, clamped to an axis."""
        g, name = self.g, self._name("at")
        g.create("kernel.let", [g.max(g.min(index, g.size(size - 1)), 0)], {"name": name})
        return sizes.symbol(name)

    def read(self, x: Value, at: Sequence[Size], where: Sequence[Size] = ()) -> Value:
        if not (core := self.outer.g.core(x)).tensor.rank:
            if literal := literal_of(core):
                return self.g.literal(literal.array())
            if core.op and core.op.name == "graph.size":
                return self.g.size(core.op["of"])
        shape = core.tensor.shape
        at = [0 if n == 1 else i for n, i in zip(shape, at[len(at) - len(shape) :], strict=True)]
        argument = self.inputs.setdefault(core, Value(core.type))
        return self.g.create("kernel.read", [argument], {"at": at, "where": where}).result

    def element(self, x: Value, at: Sequence[Value]) -> Value:
        shape = x.tensor.shape
        places = [self.let(*pair) for pair in zip(at, shape, strict=True)]
        where = [size - 1 for size in shape if not isinstance(size, int) or not size]
        return self.read(x, places, where) if shape else x

    def check(self, flag: Value, reason: str) -> None:
        if self.g.ops is not self._outermost:
            raise Unsupported("it cannot stand in a loop or a branch of scalars")
        self._checks.append((flag, reason))

    def folded(
        self, extents: Sequence[Size], start: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        """Loops in row-major order. `step` takes their indices and the carried scalars."""
        if not extents:
            return step((), *start)
        g, name, carried = self.g, self._name("k"), [Value(x.type) for x in start]
        with g.nested() as ops:
            ends = self.folded(
                extents[1:], carried, lambda at, *rest: step((sizes.symbol(name), *at), *rest)
            )
            g.create(flow.YIELD, ends)
        stated = {"index": name, "steps": extents[0]}
        return g.create(flow.REPEAT, start, stated, regions=[Block(carried, ops)]).results

    def written(self, values: Sequence[Value], places: Sequence[Sequence[Size]]) -> list[Value]:
        """Ends the kernel, with each value as a result over the axes at its place."""
        types, count = [], len(values)
        # A kernel cannot fail, so what it asserts is a result too.
        values = [*values, *(flag for flag, _ in self._checks)]
        places = [*places, *[[*map(sizes.symbol, self.extents)]] * len(self._checks)]
        for x, at in zip(values, places, strict=True):
            self.g.create(WRITE, [x], {"at": at})
            shape = tuple(self.extents.get(str(axis), 1) for axis in at)
            types.append(TensorType(shape, x.tensor.element))
        results = self._ended(types)
        for flags, (_, reason) in zip(results[count:], self._checks, strict=True):
            axes = range(flags.tensor.rank)
            self.outer.check(self.outer.g.reduced(flags, "min", [*axes]), reason)
        return results[:count]

    def stored(self, tensors: Sequence[Value]) -> list[Value]:
        """Ends a kernel whose stores have changed these tensors."""
        return self._ended([x.tensor for x in tensors], tensors)

    def _ended(self, types: Sequence[TensorType], into: Sequence[Value] = ()) -> list[Value]:
        arguments = [*(Value(x.type) for x in into), *self.inputs.values()]
        body = Block(arguments, _needed(self._outermost))
        if not all(map(belongs_in_kernel, body.walk())):
            raise Unsupported("its region has to compute on scalars")
        attributes = {"axes": [*self.extents], "extents": [*self.extents.values()]}
        attributes |= {"into": [*range(len(into))]} if into else {}
        op = self.outer.g.create("kernel.compute", [*into, *self.inputs], attributes, types, [body])
        return [*op.results]
