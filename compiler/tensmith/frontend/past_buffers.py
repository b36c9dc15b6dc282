"""Puts a decoder's past keys and values into donated buffers with room to spare.

    present = concat(past, rows)   becomes   buffer = update(buffer, rows, at length)
                                             present = buffer[: length + len(rows)]

A present that is something else, as in a merged decoder's first step, is written from row 0 on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tensmith.graph.simplify.redundancy import without_dead_ops
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite_block
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Function, Op, Port, Value
from tensmith_dialect.ops.flow import IF, YIELD, run_time_names
from tensmith_dialect.ops.movement.dynamic import UPDATE, offsets_of
from tensmith_dialect.signature import PAST_CAPACITY, PAST_LENGTH
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I1, I64, TensorType
from tensmith_dialect.views import cast, with_shape

from .appends import Past, alternatives, appended_rows, is_concat_along

_CAPACITY = sizes.symbol(PAST_CAPACITY)


def with_length(type: TensorType, axis: int, length: Size) -> TensorType:
    return type.with_shape((*type.shape[:axis], length, *type.shape[axis + 1 :]))


def marker_type(*shape: Size) -> TensorType:
    """It carries sizes, and no element."""
    return TensorType((*shape, 0), I1)


def _require_room(b: Builder, length: Size) -> None:
    """These guards tell a conversation how many rows a call needs."""
    b.require(Condition(_CAPACITY, "ge", length, "the past's buffers need room for the step"))


@dataclass(frozen=True, eq=False)
class _Cache:
    name: str
    past: Past
    buffer: Value
    late: frozenset[str]  # the sizes that only the run gives

    def length_of(self, present: Value) -> Size:
        return present.tensor.shape[self.past.axis]

    def seen_as(self, b: Builder, buffer: Value, shape: Shape) -> Value:
        axis = self.past.axis
        rows = b.graph("slice", buffer, axes=[axis], starts=[0], ends=[shape[axis]])
        return with_shape(b, rows, shape)

    def makes(self, present: Value) -> bool:
        """Whether the buffer can stand for it, so that its readers need no tensor of their own."""
        is_concat = is_concat_along(present, self.past.axis) and self.past.starts(present)
        return is_concat or self.past.is_scattered_into(present)

    def holding(self, b: Builder, present: Value) -> Value:
        if sizes.names(length := self.length_of(present)) & self.late:
            _require_room(b, length)
        if self.past.is_scattered_into(present):
            return self._scattered(b, present)
        if self.past.starts(present):
            return self._written(b, appended_rows(b, present, self.past.axis), self.past.length)
        return self._written(b, b.current(present), 0)

    def _written(self, b: Builder, rows: Value, start: Size) -> Value:
        at = b.graph("size", of=start)
        return b.graph("dynamic_update", self.buffer, rows, at, axis=self.past.axis)

    def _scattered(self, b: Builder, present: Value) -> Value:
        """The index is checked against the present, which ends before the buffer does."""
        type, axis, scatter = present.tensor, self.past.axis, present.op
        assert scatter is not None
        operands, length = [*map(b.current, scatter.operands)], type.shape[axis]
        if scatter.name == UPDATE:
            at, _, _, span = next(x for x in offsets_of(scatter) if x.axis == axis)
            operands[at] = b.graph("check_index", operands[at], size=length, span=span)
        else:
            index = cast(b, operands[1], I64)
            split = [1] * sizes.evaluate(index.tensor.shape[-1], {})
            columns = [*b.create("graph.split", [index], {"axis": -1, "split": split}).results]
            columns[axis] = b.graph("check_index", columns[axis], size=length)
            operands[1] = b.graph("concat", *columns, axis=-1)
        added = with_length(type, axis, length - self.past.length)
        zeros = b.graph("broadcast", b.scalar(0, type.element), shape=added.shape)
        operands[0] = self._written(b, zeros, self.past.length)
        return b.create(scatter.name, operands, scatter.meaning).result


class _Rewriting:
    def __init__(self, function: Function, presents: Mapping[_Cache, Value]) -> None:
        self.parents, self.presents = function.parents(), presents
        # The values that become the contents of a buffer, and that buffer once it holds them.
        self.caches: dict[Value, list[_Cache]] = {}
        self.filled: dict[tuple[Value, _Cache], Value] = {}
        for cache, present in presents.items():
            self._want(present, cache)

    def _want(self, value: Value, cache: _Cache) -> None:
        self.caches.setdefault(value, []).append(cache)
        if (op := value.op) and op.name == IF:
            for region in op.regions:
                self._want(region.ops[-1].operands[op.results.index(value)], cache)

    def buffer(self, b: Builder, value: Value, cache: _Cache) -> Value:
        return self.filled.get((value, cache)) or cache.holding(b, value)

    def rule(self, b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name == "func.return":
            (first, present), *_ = self.presents.items()
            results = [b.current(x) for x in op.operands if x not in self.presents.values()]
            results += [self.buffer(b, x, cache) for cache, x in self.presents.items()]
            _require_alike(b, self.presents)
            return b.keep(op, [*results, b.graph("size", of=first.length_of(present))])
        if op.name == YIELD and self._passed(branch := self.parents[op]):
            return b.keep(op, self._yielded(b, branch, op.operands))
        if op.name == IF and self._passed(op):
            return self._branch(b, op, operands)
        for cache in self.caches.get(op.results[0], ()) if op.results else ():
            if cache.makes(op.results[0]):
                buffer = self.filled[op.result, cache] = cache.holding(b, op.result)
                return [cache.seen_as(b, buffer, op.result.tensor.shape)]
        return None

    # A branch gives buffers in place of presents, and markers for the sizes that those bound.

    def _passed(self, branch: Op) -> list[tuple[int, _Cache]]:
        return [(at, c) for at, x in enumerate(branch.results) for c in self.caches.get(x, ())]

    def _others(self, branch: Op) -> list[int]:
        return [at for at, x in enumerate(branch.results) if x not in self.caches]

    def _marked(self, branch: Op) -> list[int]:
        shapes = {branch.results[at].tensor.shape: at for at, _ in self._passed(branch)}
        return [at for shape, at in shapes.items() if sizes.names_of(shape) & {*branch["binds"]}]

    def _yielded(self, b: Builder, branch: Op, values: Sequence[Value]) -> list[Value]:
        markers = (marker_type(*values[at].tensor.shape) for at in self._marked(branch))
        return [
            *(b.current(values[at]) for at in self._others(branch)),
            *(b.graph("broadcast", b.scalar(0, I1), shape=type.shape) for type in markers),
            *(self.buffer(b, values[at], cache) for at, cache in self._passed(branch)),
        ]

    def _branch(self, b: Builder, op: Op, operands: Sequence[Value]) -> list[Value]:
        others, passed = self._others(op), self._passed(op)
        types = [op.results[at].tensor for at in others]
        types += [marker_type(*op.results[at].tensor.shape) for at in self._marked(op)]
        types += [cache.buffer.tensor for _, cache in passed]
        given = b.create(IF, operands, op.attributes, types, op.regions).results
        results = dict(zip(others, given, strict=False))
        for (at, cache), buffer in zip(passed, given[-len(passed) :], strict=True):
            self.filled[op.results[at], cache] = buffer
            results[at] = cache.seen_as(b, buffer, op.results[at].tensor.shape)
        return [results[at] for at in range(len(op.results))]


def _require_alike(b: Builder, presents: Mapping[_Cache, Value]) -> None:
    """A conversation has one length for all its buffers."""
    (first, expected), *others = ((c, c.length_of(x)) for c, x in presents.items())
    for cache, length in others:
        reason = f"'{cache.name}' and '{first.name}' have to grow alike to be kept together"
        if (condition := Condition(length, "eq", expected, reason)).decide() is False:
            raise CompileError(f"{reason}: their lengths are {length} and {expected}")
        b.require(condition)


def with_buffers(function: Function, pairs: Mapping[str, tuple[str, int]]) -> Function:
    """`pairs` has each past's present and axis. The buffers follow the other arguments and
    results, and then comes the length: a marker on the way in, and a number on the way out."""
    arguments = dict(zip(function.inputs, function.arguments, strict=True))
    given = {port.name: value for port, value in arguments.items()}
    results = {port.name: x for port, x in zip(function.outputs, function.results, strict=True)}
    b, presents, late = Builder(), dict[_Cache, Value](), frozenset(run_time_names(function))
    b.location = function.location
    for name, (present, axis) in pairs.items():
        buffer = Value(with_length(given[name].tensor, axis, _CAPACITY), given[name].name)
        presents[cache := _Cache(name, Past(given[name], axis), buffer, late)] = results[present]
        b.renamed[given[name]] = cache.seen_as(b, buffer, given[name].tensor.shape)
    lengths = (c.length_of(x) for c, present in presents.items() for x in alternatives(present))
    for length in dict.fromkeys((cache.past.length, *lengths)):
        if not sizes.names(length) & late:
            _require_room(b, length)
    body = rewrite_block(b, function.body, _Rewriting(function, presents).rule)

    outputs = [port for port in function.outputs if results[port.name] not in presents.values()]
    inputs = {port: value for port, value in arguments.items() if port.name not in pairs}
    ports = {port.name: port for port in function.inputs}
    for cache in presents:
        inputs[replace(ports[cache.name], donate=len(outputs))] = cache.buffer
        outputs.append(replace(ports[cache.name], name=pairs[cache.name][0]))
    inputs[Port(PAST_LENGTH)] = Value(marker_type(cache.past.length), PAST_LENGTH)
    inputs = dict(sorted(inputs.items(), key=lambda input: input[0].seed))
    body = Block([*inputs.values()], [*b.ops, *body.ops])
    outputs.append(Port(PAST_LENGTH))
    return without_dead_ops(replace(function, body=body, inputs=(*inputs,), outputs=(*outputs,)))
