"""The interval of a value: a whole tensor in a graph, or a scalar in a kernel or a loop function.

Only the ops behind the value that is asked about are visited, and each of them once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tensmith.passes.discardable import is_external
from tensmith_dialect import sizes
from tensmith_dialect.ir import Block, Function, Module, Op, Value
from tensmith_dialect.ops import definition_of, flow, names_of
from tensmith_dialect.ops.kernel import WRITE, results_touched
from tensmith_dialect.ops.movement.views import VIEWS
from tensmith_dialect.ops.reductions.reduction import identity, reduced_axes
from tensmith_dialect.ops.structure import stated_condition
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, UI8, DType, element_in
from tensmith_dialect.verifier import size_names_in

from .intervals import Arithmetic, Interval
from .space import Space

# Every element of their results is an element of their first operand.
_COPIES = (
    *(name.removeprefix("graph.") for name in (*VIEWS, *names_of("gather"))),
    *("split", "materialize", "splat", "element"),
)
_OTHERS = ("concat", "pad", "reduce", "read", "compute", "call", "convert")
_MAX_TERMS = 256  # of an expression that is followed to its sizes
_LOOP_ARITHMETIC = ("add", "sub", "mul", "min", "max", "and", "select")


def _facts_of(require: Op) -> list[Size]:
    facts = stated_condition(require.attributes).slacks
    return [fact for fact in facts if not Ranges().nonnegative(fact)]


def _spaces(function: Function) -> tuple[Space, dict[Op, Space]]:
    """What holds of the sizes in any call that gets as far as running a kernel. And all that holds
    at the ops that come after a later check, or inside a loop."""
    late, spaces = flow.late_requirements(function), dict[Op, Space]()
    tensors = () if function.is_kernel else function.arguments
    shapes = (size for argument in tensors for size in argument.tensor.shape)
    early = (op for op in function.ops if op.name == "graph.require" and op not in late)
    given = Space().where(*(size for size in shapes if not Ranges().nonnegative(size)))
    given = given.where(*(fact for op in early for fact in _facts_of(op)))

    def visit(block: Block, space: Space) -> None:
        for op in block.ops:
            if space is not given:
                spaces[op] = space
            if op in late:
                space = space.where(*_facts_of(op))
            elif op.name == flow.REPEAT:
                ends = (op["steps"] - 1, flow.last_step(op["steps"]))
                visit(op.regions[0], space.where(*(x - sizes.symbol(op["index"]) for x in ends)))
            elif op.is_control_flow:
                for region in op.regions:
                    visit(region, space)

    visit(function.body, given)
    return given, spaces


def sizes_by_value(function: Function) -> dict[Value, Size]:
    """The arguments that bind a size."""
    pairs = zip(function.inputs, function.arguments, strict=True)
    return {x: sizes.symbol(port.size) for port, x in pairs if port.size is not None}


def size_held_by(value: Value, known: Mapping[Value, Size], depth: int = _MAX_TERMS) -> Size | None:
    """The size that a `tensor<i64>` is, if it is computed from sizes alone. Where its arithmetic
    would wrap, the call fails for that size."""
    if value.type != flow.COUNT or (op := value.op) is None or is_external(op) or not depth:
        return known.get(value)
    name = op.name.removeprefix("graph.")
    if name in ("size", "constant"):
        size: Size = op["of"] if name == "size" else int(op["value"].array())
        return size
    if name not in _ON_SIZES:
        return None
    operands = [size_held_by(x, known, depth // len(op.operands)) for x in op.operands]
    found = None if None in operands else _ON_SIZES[name](*operands)
    return None if isinstance(found, int) and abs(found) >= 2**63 else found


def _quotient(a: Size, b: Size) -> Size | None:
    """Rounded toward zero."""
    if not isinstance(b, int) or not b:
        return None
    if abs(b) == 1:
        return a * b
    up, down = (Ranges().simplify(sizes.maximum(x, 0)) // abs(b) for x in (a, -a))
    return up - down if b > 0 else down - up


_ON_SIZES: dict[str, Callable[..., Size | None]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "max": lambda *operands: functools.reduce(sizes.maximum, operands),
    "min": lambda *operands: functools.reduce(sizes.minimum, operands),
    "div": _quotient,
}


class Bounds:
    """In a loop function, `given` has to have the indices that are in scope."""

    def __init__(
        self, given: Space | None = None, functions: Mapping[str, Function] | None = None
    ) -> None:
        self.given, self.functions = given or Space(), functions or {}
        self.known: dict[Value, Interval] = {}
        self.arithmetic = Arithmetic(self.given.ranges)
        self.named = set[str]()
        self.extents: dict[str, Size] = {}  # of the axes, inside a kernel
        # In a function, the ops at which more holds, and the bounds in each space: `given` first.
        self._spaces: Mapping[Op, Space] = {}
        self._views: dict[Space, Bounds] = {}

    @staticmethod
    def of(module: Module) -> Bounds:
        """In the entry function, where an argument that binds a size has that value."""
        given, spaces = _spaces(module.entry)
        bounds = Bounds(given, module.functions)
        bounds._spaces, bounds._views[given] = spaces, bounds
        for argument, size in sizes_by_value(module.entry).items():
            bounds.known[argument] = Interval(size, size)
            bounds._limit(sizes.names(size))
        return bounds

    def at(self, op: Op) -> Bounds:
        """With all that holds of the sizes where `op` stands."""
        if (space := self._spaces.get(op)) is None:
            return next(iter(self._views.values()), self)
        if space not in self._views:
            view = self._views[space] = Bounds(space, self.functions)
            view.known, view._spaces, view._views = self.known, self._spaces, self._views
            view._limit(sizes.names_of(space.facts) | next(iter(self._views.values())).named)
        return self._views[space]

    def __getitem__(self, value: Value) -> Interval:
        pending = [value]
        while pending:  # a graph can be deeper than Python's stack
            last = pending.pop()
            if last in self.known:
                continue
            if missing := [x for x in _sources(last) if x not in self.known]:
                pending += [last, *missing]
            else:
                there = self.at(last.op) if last.op else self
                self.known[last] = there._of(last, [self.known[x] for x in _sources(last)])
        return self.known[value]

    def inside(self, kernel: Op) -> Bounds:
        """The bounds in a `kernel.compute`, from those of its inputs."""
        inner = Bounds(self.given)
        inner.extents = dict(zip(kernel["axes"], kernel["extents"], strict=True))
        for argument, operand in zip(kernel.regions[0].arguments, kernel.operands, strict=True):
            if operand.tensor.element.is_integer:
                inner.known[argument] = self[operand]
        return inner

    def lies_in(self, value: Value, low: Size, high: Size, *facts: Size) -> bool:
        """Whether an integer is proved to lie in [low, high] wherever no fact is negative."""
        found, ranges = self[value], self.given.ranges.assuming(*facts)
        return ranges.nonnegative(found.low - low) and ranges.nonnegative(high - found.high)

    def _of(self, value: Value, operands: Sequence[Interval]) -> Interval:
        op, element = value.op, element_in(value.type)
        if element.block > 1:
            return Interval.everything(UI8)
        if op is None or is_external(op) or element.kind == "complex":
            return Interval.everything(element)
        self._limit(size_names_in(op))
        name, m = op.name.partition(".")[2], self.arithmetic
        zero = Interval(0.0, 0.0) if element.is_float else Interval(0, 0)
        match name:
            case "constant":
                return Interval.of(op["value"].elements, element)
            case "iota":
                return m.cast(Interval(0, value.tensor.shape[op["axis"]] - 1), I64, element)
            case "size" | "index":
                return m.cast(self._over_axes(op["of"], op.name), I64, element)
            case "check_index":  # a bad index becomes 0, and fails the call
                return Interval(0, m.greatest(op["size"] - op["span"], 0))
            case "reduce":
                return self._of_reduction(op, operands[0], element)
            case "compute" if op["into"] is not None:
                return Interval.everything(element)
            case "sort" | "top_k" | "sort_runs" if value is op.results[1]:
                return Interval(0, op.operands[0].tensor.shape[op["axis"]] - 1)
            case "merge_runs" if value is op.results[1]:
                return self[op.operands[1]]
            case "compute":
                touched, inner = results_touched(op.regions[0], len(op.results)), self.inside(op)
                own = [x for x, at in touched.items() if op.results[at] is value]
                is_written = own[0].name == WRITE
                return inner[own[0].operands[0]] if is_written else Interval.everything(element)
            case "call" if op["callee"] in self.functions and not op.operands:
                callee = self.functions[op["callee"]]
                return Bounds()[callee.results[op.results.index(value)]]
            case _ if not operands or name in ("call", "bitcast", "dequantize"):
                return Interval.everything(element)
            case "cast" | "convert":
                return m.cast(operands[0], element_in(op.operands[0].type), element)
            case "pad" if op["mode"] == "constant":
                return m.join(operands[0], operands[1] if operands[1:] else zero)
            case "read" if op["where"]:
                return m.join(operands[0], zero)
            case _ if name in (*_COPIES, "concat", "pad", "read"):
                return m.join(*operands)
            case "mod" if op["fmod"]:
                name = "rem"
        found = m.apply(name, operands, element)
        if element.is_float and name == "mul" and op.operands[0] is op.operands[1]:
            return replace(found, low=max(found.low, 0.0))
        if element.is_float and name == "sub" and _is_peak_of(*op.operands):
            return replace(found, high=min(found.high, 0.0))
        return found

    def _limit(self, names: frozenset[str]) -> None:
        """A size is passed as an i64, which is what keeps N - 1 - i from wrapping."""
        for name in sorted(names - self.named):
            self.named.add(name)
            if not name.startswith("$"):
                fact = I64.limits[1] - sizes.symbol(name)
                self.arithmetic.ranges = self.arithmetic.ranges.assuming(fact)

    def _over_axes(self, size: Size, op: str) -> Interval:
        """A kernel's bounds hold at all of its points, so they cannot mention its axes."""
        low = high = size
        for axis in sorted(n for n in sizes.names(size) if n[0] == "$" and op == "kernel.index"):
            match sizes.linear_in(size, axis):
                case (int(slope), _) if axis in self.extents:
                    ends = (0, self.extents[axis] - 1)[:: 1 if slope > 0 else -1]
                    low = sizes.substitute(low, {axis: ends[0]})
                    high = sizes.substitute(high, {axis: ends[1]})
                case _:
                    return Interval.everything(I64)
        return Interval(low, high)

    def _of_reduction(self, op: Op, x: Interval, element: DType) -> Interval:
        length: Size = 0
        if op.name == "graph.reduce":
            shape = op.operands[0].tensor.shape
            length = sizes.product(shape[axis] for axis in reduced_axes(op.attributes, len(shape)))
        if op["kind"] in ("argmax", "argmin"):
            return Interval(0, length - 1)
        if op["kind"] not in ("max", "min", "fmax"):
            return Interval.everything(element)
        if op["kind"] != "fmax" and self.arithmetic.at_most(1, length):
            return x
        start = identity(op["kind"], element)
        return self.arithmetic.join(x, Interval(start, start))


def _sources(value: Value) -> Sequence[Value]:
    """The values from whose bounds its own follow."""
    if (op := value.op) is None:
        return ()
    dialect, _, name = op.name.partition(".")
    if name in _COPIES:
        return op.operands[:1]
    if name == "compute":
        return [operand for operand in op.operands if operand.tensor.element.is_integer]
    follows = name in _LOOP_ARITHMETIC if dialect == "loop" else definition_of(op.name).pointwise
    return op.operands if (follows and name != "compare") or name in _OTHERS else ()


def _is_peak_of(x: Value, peak: Value) -> bool:
    """The one relation that intervals miss: in a kernel, no element is above its row's maximum."""
    op = peak.op
    is_maximum = op is not None and op.name == "kernel.reduce" and "max" in op["kind"]
    return is_maximum and op is not None and op.operands[0] is x
