"""The structure that all three dialects share: values, ops, blocks, functions and modules.

IR is never changed once it is built. A pass builds new functions, and may share the ops that it
leaves alone with its input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

from .errors import CompileError, Location, did_you_mean
from .types import Array, TensorType, Type

if TYPE_CHECKING:
    from .conditions import Condition

Attributes: TypeAlias = Mapping[str, Any]
_PASSING = ("plan.nodes", "plan.channels_last", "plan.recomputed")
_regions_of, _type_of = attrgetter("regions"), attrgetter("type")


class Value:
    """An SSA value: a result of `op`, or a block argument. `name` is a hint for the printer."""

    __slots__ = ("name", "op", "type")

    def __init__(self, type: Type, name: str | None = None, op: Op | None = None) -> None:
        self.type = type
        self.name = name
        self.op = op

    def __repr__(self) -> str:
        return f"%{self.name or '?'}: {self.type}"

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType), self
        return self.type


class Op:
    """Attributes with a dot in their name are discardable: they change no result.

    An op never changes, so it remembers two answers: the `conditions` that its shape rule gave,
    once that has accepted it, and the `size_names` in its attributes and result types.
    """

    __slots__ = (
        "attributes",
        "conditions",
        "location",
        "name",
        "operands",
        "regions",
        "results",
        "size_names",
    )

    def __init__(
        self,
        name: str,
        operands: Iterable[Value],
        attributes: Attributes,
        types: Iterable[Type],
        regions: Iterable[Block] = (),
        location: Location | None = None,
    ) -> None:
        self.name = name
        self.operands = tuple(operands)
        self.attributes = attributes
        self.results = tuple([Value(type, None, self) for type in types]) if types else ()
        self.regions = tuple(regions)
        self.location = location
        self.conditions: Sequence[Condition] | None = None
        self.size_names: frozenset[str] | None = None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """An older version's pickle lacks the attributes that were declared since."""
        from .ops import definition_of

        for slot, value in state[1].items():
            setattr(self, slot, value)
        declared = definition_of(self.name).attributes
        self.attributes = {**{name: x.default for name, x in declared.items()}, **self.attributes}

    def on(self, operands: Iterable[Value]) -> Op:
        """A copy with other operands. Passes make many, so it shares all that it can."""
        op = Op(self.name, operands, self.attributes, (), self.regions, self.location)
        op.results = tuple([Value(result.type, result.name, op) for result in self.results])
        op.size_names = self.size_names
        if [*map(_type_of, op.operands)] == [*map(_type_of, self.operands)]:
            op.conditions = self.conditions
        return op

    def __repr__(self) -> str:
        return f"<{self.name} at {self.location}>"

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def is_control_flow(self) -> bool:
        """Whether its regions hold ops on whole tensors, which may read the values around it."""
        return bool(self.regions) and self.name.startswith("graph.")

    @property
    def reads(self) -> set[Value]:
        """Its operands, and the values from outside that its regions use."""
        found = set(self.operands)
        for region in self.regions if self.is_control_flow else ():
            inside = {*region.arguments, *(x for op in region.ops for x in op.results)}
            found.update(*(op.reads - inside for op in region.ops))
        return found

    @property
    def discardable(self) -> dict[str, Any]:
        """Those of its discardable attributes that pass on to the ops that replace it."""
        found = {}
        for name in _PASSING:  # every pass asks this of every op, and a comprehension is slower
            if name in self.attributes:
                found[name] = self.attributes[name]
        return found

    notes = discardable  # its name in the first release

    @property
    def meaning(self) -> dict[str, Any]:
        """Its attributes without the discardable ones."""
        return {name: value for name, value in self.attributes.items() if "." not in name}


@dataclass(frozen=True, eq=False)
class Block:
    """The one block of a region."""

    arguments: Sequence[Value]
    ops: Sequence[Op]

    def walk(self) -> Iterator[Op]:
        """Every op, each before the ops in its regions."""
        pending = [iter(self.ops)]  # nested generators would hand each op up through every level
        while pending:
            for op in pending[-1]:
                yield op
                if op.regions:
                    pending += [iter(region.ops) for region in reversed(op.regions)]
                    break
            else:
                pending.pop()

    def tensor_ops(self) -> list[Op]:
        """As `walk`, but only into control flow, and not into a kernel's scalar region."""
        found = list(self.ops)
        if not any(map(_regions_of, found)):
            return found
        for at in reversed(
            [at for at, op in enumerate(found) if op.regions and op.is_control_flow]
        ):
            found[at + 1 : at + 1] = [
                op for region in found[at].regions for op in region.tensor_ops()
            ]
        return found


@dataclass(frozen=True)
class Port:
    """What the outside knows an argument or result by. `size` is the size that its value binds,
    and `donate` the result that takes an argument's memory. A call may leave out the `seed`.
    With an `encoding`, the outside sees its bytes as that type of ml_dtypes."""

    name: str
    size: str | None = None
    donate: int | None = None
    seed: bool = False
    encoding: str | None = None


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    body: Block
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    attributes: Attributes = field(default_factory=dict)
    location: Location | None = None

    @property
    def arguments(self) -> Sequence[Value]:
        return self.body.arguments

    @property
    def results(self) -> Sequence[Value]:
        return self.body.ops[-1].operands

    @property
    def ops(self) -> list[Op]:
        """Its ops, each followed by those that it runs as control flow."""
        return self.body.tensor_ops()

    def use_counts(self) -> Counter[Value]:
        """How many ops use each value, at any depth."""
        return Counter(chain.from_iterable([set(op.operands) for op in self.ops]))

    def parents(self) -> dict[Op | Value, Op]:
        """For each op and argument of a control-flow region, the op that has that region."""
        regions = (
            (op, region)
            for op in self.ops
            if op.regions and op.is_control_flow
            for region in op.regions
        )
        parents: dict[Op | Value, Op] = {}
        for op, region in regions:
            parents |= dict.fromkeys(region.arguments, op) | dict.fromkeys(region.ops, op)
        return parents

    @property
    def is_kernel(self) -> bool:
        """Whether this is loop IR that a `loop.launch` starts."""
        return "loop.tasks" in self.attributes

    def with_body(self, body: Block) -> Function:
        return self if body is self.body else replace(self, body=body)

    def with_ops(self, ops: Sequence[Op]) -> Function:
        return self.with_body(Block(self.arguments, ops))


def default_outputs(count: int) -> tuple[Port, ...]:
    return tuple(Port(f"output{position}") for position in range(count))


@dataclass(frozen=True, eq=False)
class Module:
    """Functions by name. `str(module)` is text that parses back to the same module."""

    functions: Mapping[str, Function]
    attributes: Attributes = field(default_factory=dict)
    # The values that it brings for its parameters. Its text leaves them out.
    weights: Mapping[str, Array] | None = field(default=None, repr=False)
    # A front end's source, and the functions that were imported from it.
    _origin: tuple[Any, Mapping[str, Function]] | None = field(default=None, repr=False)

    @staticmethod
    def of(*functions: Function) -> Module:
        return Module({function.name: function for function in functions})

    def __str__(self) -> str:
        from .text.printer import print_module

        return print_module(self)

    @property
    def entry(self) -> Function:
        """The function that a program runs: the chosen one, `@main`, or the only one."""
        name = self.attributes.get("tensmith.entry", "main")
        if name in self.functions:
            return self.functions[name]
        if "tensmith.entry" in self.attributes:
            raise CompileError(f"there is no function @{name}{did_you_mean(name, self.functions)}")
        if len(self.functions) == 1:
            return next(iter(self.functions.values()))
        known = ", ".join(f"@{name}" for name in self.functions) or "none"
        raise CompileError(f"there is no @main: name the entry function (found: {known})")

    def with_entry(self, name: str) -> Module:
        kept = {key: value for key, value in self.attributes.items() if key != "tensmith.entry"}
        chosen = name != "main" or name not in self.functions
        return replace(self, attributes={**kept, "tensmith.entry": name} if chosen else kept)

    def with_functions(self, *functions: Function) -> Module:
        """This module with functions replaced or added. The entry stays what it was."""
        merged = replace(self, functions={**self.functions, **{f.name: f for f in functions}})
        grew = len(self.functions) == 1 < len(merged.functions)
        return merged.with_entry(self.entry.name) if grew else merged


def fresh_name(stem: str, *taken: Iterable[str]) -> str:
    """`stem`, numbered if it has to be to differ from every taken name."""
    name, number = stem, 0
    while any(name in names for names in taken):
        number += 1
        name = f"{stem}_{number}"
    return name
