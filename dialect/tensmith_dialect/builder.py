"""Builds checked ops, and rebuilds functions op by op."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

from .attributes import Dense
from .conditions import Condition
from .errors import CompileError, Location, counted
from .inferences import Inference, Inferences, inference_key
from .ir import Attributes, Block, Function, Module, Op, Value, fresh_name
from .ops import definition_of
from .ops.flow import REPEAT, YIELD, sizes_taken, yield_conditions
from .site import Site
from .sizes import Size, symbol
from .types import DType, TensorType, Type

_T = TypeVar("_T")
_LISTS = list, tuple, Sequence  # asking the last takes ten times as long
_type_of = attrgetter("type")
_TAKING_BLOCKS = ("graph.dequantize", "loop.launch")
_CALLS = ("func.call", "loop.launch")


def _refuse_blocks(types: Sequence[Type]) -> None:
    for type in types:
        if isinstance(type, TensorType) and type.element.block > 1:
            raise CompileError(f"only graph.dequantize reads a {type}")


def infer(name: str, site: Site, location: Location | None = None) -> list[Type]:
    """Checks one use of an op, normalizes `site.attributes`, and gives the result types."""
    try:
        definition = definition_of(name)
    except CompileError as error:
        raise CompileError(error.message, location) from None
    try:
        definition.check_operands(len(site.types))
        if len(site.regions) != definition.regions:
            raise CompileError(f"it needs {counted(definition.regions, 'region')}")
        site.attributes = definition.normalize(site.attributes)
        if name.startswith(("graph.", "loop.")) and definition.name not in _TAKING_BLOCKS:
            _refuse_blocks(site.types)
        inferred = definition.infer(site)
        types = list(inferred) if isinstance(inferred, (list, tuple)) else [inferred]
        for type in types:
            if isinstance(type, TensorType):
                type.check_limits()
        if site.attributes.get("binds"):
            tensors = [type for type in types if isinstance(type, TensorType)]
            sizes_taken(site["binds"], tensors, [type.shape for type in tensors])
    except CompileError as error:
        raise error.__class__(f"{definition.name}: {error.message}", location) from None
    return types  # type: ignore[return-value]


def site_of(op: Op, functions: Mapping[str, Function] | None = None) -> Site:
    types, declared = [v.type for v in op.operands], [v.type for v in op.results]
    return Site(types, op.attributes, declared, op.regions, functions or {})


def is_inferred(op: Op) -> bool:
    """Whether its shape rule has accepted it. That of a call also reads the callee, which a pass
    may have replaced."""
    return op.conditions is not None and op.name not in _CALLS


def conditions_of(
    op: Op, functions: Mapping[str, Function], parent: Op | None = None
) -> Sequence[Condition]:
    """What `op` needs of the sizes, beyond what is provable. A yield asks its region's op."""
    if op.name == YIELD and parent is not None:
        return yield_conditions(parent, op)
    if is_inferred(op):
        return op.conditions or ()
    site = site_of(op, functions)
    infer(op.name, site, op.location)
    return site.conditions


class Builder:
    """Appends ops to a list. They take `location` and `discardable` from the op being replaced."""

    def __init__(self, functions: Mapping[str, Function] | None = None) -> None:
        self.functions = {} if functions is None else functions
        self.ops: list[Op] = []
        self.location: Location | None = None
        self._discardable: Attributes | Op = {}
        # During a rewrite: what stands for each old value, and for each region of control flow.
        self.renamed: dict[Value, Value] = {}
        self.regions: dict[Block, Block] = {}
        self.name_size: Callable[[int, int], str] | None = None  # as in a Site
        self.taken_sizes = set[str]()
        self._shared: dict[Hashable, Any] = {}
        self._inferences: Inferences = {}

    def inner(self) -> Builder:
        """A new builder for a kernel's region. What one of the two infers, the other knows too."""
        inner = Builder()
        inner._inferences = self._inferences
        return inner

    @property
    def discardable(self) -> Attributes:
        """Most rules build nothing, so those of the op being replaced are gathered only here."""
        if isinstance(self._discardable, Op):
            self._discardable = self._discardable.discardable
        return self._discardable

    @discardable.setter
    def discardable(self, attributes: Attributes) -> None:
        self._discardable = attributes

    notes = discardable  # its name in the first release

    def current(self, value: Value) -> Value:
        return self.renamed.get(value, value)

    def regions_of(self, regions: Sequence[Block]) -> tuple[Block, ...]:
        return tuple(self.regions.get(region, region) for region in regions)

    def shared(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What `make` built for this key, if that is still in scope, or else builds here."""
        if key not in self._shared:
            self._shared[key] = make()
        found: _T = self._shared[key]
        return found

    @contextmanager
    def nested(self) -> Iterator[list[Op]]:
        """Meanwhile it builds the ops of a region."""
        outer, known, self.ops = self.ops, len(self._shared), []
        try:
            yield self.ops
        finally:
            self.ops = outer
            while len(self._shared) > known:
                self._shared.popitem()

    def create(
        self,
        name: str,
        operands: Sequence[Value] = (),
        attributes: Attributes | None = None,
        types: Sequence[Type] | None = None,
        regions: Sequence[Block] = (),
    ) -> Op:
        regions = regions and self.regions_of(regions)
        given = {**self.discardable, **(attributes or {})}
        found = self._inference(name, [*map(_type_of, operands)], given, types, regions)
        normal = found.attributes_for(given)
        op = Op(found.name, operands, normal, found.types, regions, self.location)
        op.conditions = found.conditions
        self.ops.append(op)
        return op

    def _inference(
        self,
        name: str,
        operands: Sequence[Type],
        given: Attributes,
        declared: Sequence[Type] | None,
        regions: Sequence[Block],
    ) -> Inference:
        key = None
        if not (regions or self.name_size or name in _CALLS):  # then the rule reads nothing else
            key = inference_key(name, operands, given, declared)
            try:
                if found := self._inferences.get(key):
                    return found
            except TypeError:  # a type cannot be hashed, and the rule says what is wrong with it
                key = None
        site = Site(operands, given, declared, regions, self.functions, name_size=self.name_size)
        types = infer(name, site, self.location)
        found = Inference(definition_of(name).name, site.attributes, types, tuple(site.conditions))
        if key:
            self._inferences[key] = found
        return found

    def graph(self, name: str, /, *operands: Value | float, **attributes: Any) -> Value:
        """The result of `graph.<name>`. A number takes the element type of the last value."""
        declared = [attributes.pop("type")] if "type" in attributes else None
        values = [operand for operand in operands if isinstance(operand, Value)]
        if operands and not values:
            raise CompileError(f"graph.{name}: nothing gives its numbers a type", self.location)
        fixed = definition_of(f"graph.{name}").literals
        typed = [
            x
            if isinstance(x, Value)
            else self.scalar(x, fixed.get(at) or values[-1].tensor.element)
            for at, x in enumerate(operands)
        ]
        return self.create(f"graph.{name}", typed, attributes, declared).result

    def scalar(self, number: float, element: DType) -> Value:
        return self.graph("constant", value=Dense.scalar(number, element))

    def fresh_size(self, stem: str) -> Size:
        """A name to bind, which is not among the `taken_sizes`."""
        self.taken_sizes.add(name := fresh_name(stem, self.taken_sizes))
        return symbol(name)

    def repeat(
        self, steps: Size, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        """A loop. `step` takes the step's number and the carried tensors, and gives the next."""
        index, carried = self.fresh_size("step"), [Value(value.type) for value in initial]
        with self.nested() as ops:
            self.ops.append(Op(YIELD, step(self.graph("size", of=index), *carried), {}, ()))
        stated = {"index": str(index), "steps": steps}
        return self.create(REPEAT, initial, stated, regions=[Block(carried, ops)]).results

    def require(self, condition: Condition) -> None:
        if condition.decide() is not True:
            self.create("graph.require", (), vars(condition))

    def keep(
        self, op: Op, operands: Sequence[Value], /, fresh: bool = False, **changes: Any
    ) -> Sequence[Value]:
        """`op` again, on operands of the same types. Unless `fresh`, an unchanged op is shared."""
        regions = op.regions and self.regions_of(op.regions)
        if fresh or changes or tuple(operands) != op.operands or regions != op.regions:
            op = op.on(operands)
            if changes:
                op.attributes = {**op.attributes, **changes}
                op.conditions = op.size_names = None
            if regions != op.regions:
                op.regions, op.conditions = regions, None
        self.ops.append(op)
        return op.results


Rule: TypeAlias = Callable[[Builder, Op, Sequence[Value]], Value | Sequence[Value] | None]


def rewrite(
    function: Function,
    rule: Rule,
    functions: Mapping[str, Function] | None = None,
    *,
    among: Callable[[Op], object] | None = None,
) -> Function:
    """Offers each op, with its rewritten operands, to `rule`: it gives new results, or None.

    With `among`, only those ops. If there are none, the function is not even walked.
    """
    offered = None if among is None else set(filter(among, function.ops))
    if offered is not None and not offered:
        return function
    return function.with_body(rewrite_block(Builder(functions), function.body, rule, offered))


def rewrite_block(
    builder: Builder, block: Block, rule: Rule, offered: Container[Op] | None = None
) -> Block:
    """A control-flow op comes after its regions, and the builder gives it the new ones."""
    renamed = builder.renamed
    current, is_untouched = renamed.get, renamed.keys().isdisjoint
    with builder.nested() as ops:
        for op in block.ops:
            if op.regions and op.is_control_flow:
                builder.regions |= {x: rewrite_block(builder, x, rule, offered) for x in op.regions}
            is_same, results = is_untouched(op.operands), None
            if offered is None or op in offered:
                builder.location, builder._discardable, made = op.location, op, len(ops)
                results = rule(builder, op, operands := [*map(current, op.operands, op.operands)])
            elif not is_same or op.regions:
                operands = [*map(current, op.operands, op.operands)]
            if results is None:
                if is_same and not op.regions:
                    ops.append(op)
                elif (results := builder.keep(op, operands)) is not op.results:
                    renamed.update(zip(op.results, results, strict=True))
            elif results is not op.results:
                results, new_ops = _as_results(op, results), set(ops[made:])
                for old, new in zip(op.results, results, strict=True):
                    renamed[old] = new
                    if new.name is None and new.op in new_ops:
                        new.name = old.name
    return block if ops == list(block.ops) else Block(block.arguments, ops)


def _as_results(op: Op, given: Value | Sequence[Value]) -> Sequence[Value]:
    results = [given] if isinstance(given, Value) else given
    if not isinstance(results, _LISTS) or [*map(type, results)] != [Value] * len(op.results):
        wanted = counted(len(op.results), "value")
        raise CompileError(f"a rule for {op.name} must give {wanted} or None", op.location)
    return results


def rewrite_graphs(module: Module, rule: Rule) -> Module:
    """The module after applying `rule` to each op, in every function that is not a kernel."""
    graphs = (function for function in module.functions.values() if not function.is_kernel)
    return module.with_functions(*(rewrite(graph, rule, module.functions) for graph in graphs))
