"""Reads one function's ops: resolves their operands, infers their types and checks the written."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lark import Token

from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense, Symbol
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import CompileError, counted, did_you_mean
from tensmith_dialect.ir import Block, Value
from tensmith_dialect.limits import MAX_NESTING
from tensmith_dialect.ops import definition_as_written, definition_of, flow
from tensmith_dialect.ops.shorthands import SHORTHANDS
from tensmith_dialect.site import Site
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, DType, TensorType, Type, element_in

from . import literals
from .attribute_reader import AttributeReader
from .control_flow import read_control_flow
from .index import Scope, Visit
from .mistakes import Skipped
from .salvage import salvage
from .size_syntax import is_size_name
from .syntax import Declaration, Region, Statement, Typed
from .type_syntax import OpenTensor, check_user_size


@dataclass
class BodyReader:
    """One block. `read_callee` puts the function that an op names into the builder's."""

    text: AttributeReader
    builder: Builder
    read_callee: Callable[[Token, Symbol], None]
    fresh: Iterator[str]  # names for the sizes that the text leaves unnamed
    scope: ChainMap[str, Value | None] = field(default_factory=ChainMap)  # None if its op failed
    # The values that bind a size.
    bound: dict[Value, Size] = field(default_factory=dict)
    asked: Scope = field(default_factory=dict)  # the values of a while's condition
    known: set[str] = field(default_factory=set)  # the sizes in scope
    hints: dict[str, str] = field(default_factory=dict)  # each costs a search of the whole scope

    # Names

    def argument(self, given: Declaration, of_function: bool = False) -> Value:
        """A function's argument takes a fresh name for each `?`. A region's has none."""
        assert given.name is not None
        type = self.text.type(given.type)
        if isinstance(type, OpenTensor):
            if not of_function:
                raise self.text.error(given.type, "a region's argument cannot have a '?' size")
            type = self.closed(type)
        if isinstance(type, TensorType) and of_function:
            self.known |= sizes.names_of(type.shape)
            for size in type.shape:
                self.text.at(given.type, check_user_size, size)
        value = Value(type)
        self.define(given.name, str(given.name), value)
        return value

    def closed(self, type: OpenTensor) -> TensorType:
        shape = (sizes.symbol(next(self.fresh)) if size is None else size for size in type.shape)
        return TensorType(tuple(shape), type.element)

    def unknown_in(self, types: Sequence[Type]) -> tuple[str, ...]:
        """The names that stand alone on an axis, and are not in scope."""
        shapes = (x.shape for x in types if isinstance(x, TensorType))
        names = (sizes.as_atom(size) for shape in shapes for size in shape)
        return tuple(
            dict.fromkeys(x for x in names if x and is_size_name(x) and x not in self.known)
        )

    def name_size(self, declared: Sequence[Type | OpenTensor], result: int, axis: int) -> str:
        """For a size that an op binds: the name that is written in its place, if that is new."""
        type = declared[result] if result < len(declared) else None
        written = type.shape[axis:][:1] if isinstance(type, TensorType | OpenTensor) else ()
        names = self.unknown_in([TensorType((size,), I64) for size in written if size is not None])
        return names[0] if names else next(self.fresh)

    def define(self, token: Token, name: str, value: Value) -> None:
        if name in self.scope and self.scope[name] is not None:
            raise self.text.error(token, f"{name} is defined twice")
        self.scope[name] = value
        value.name = value.name or name[1:].replace("#", "_")
        if self.text.index:
            self.text.index.values[token.start_pos or 0].append(value)

    def use(self, token: Token) -> Value:
        for name in (token, f"{token}#0", token.removesuffix("#0")):
            if value := self.scope.get(name) or self.asked.get(name):
                return value
        if self.scope.get(stem := token.partition("#")[0], self.asked.get(stem, token)) is None:
            raise Skipped
        if token.type != "VALUE":
            raise self.text.error(token, f"{token} has no type here: make it a graph.constant")
        if (name := str(token)) not in self.hints:
            self.hints[name] = did_you_mean(name, self.scope)
        raise self.text.error(token, f"{name} is not defined{self.hints[name]}")

    # Ops

    def visit(self, statement: Statement) -> None:
        if self.text.index:
            scopes = [(scope, len(scope)) for scope in (*self.scope.maps, self.asked)]
            self.text.index.visits.append(Visit(statement, scopes))

    def statement(self, statement: Statement) -> None:
        """Notes its errors, and leaves the scope fit for the next."""
        self.visit(statement)
        failures = self.text.mistakes.failures
        try:
            self.op(statement)
        except (CompileError, Skipped) as failure:
            # A region that lacks the ops that failed in it may break any rule of its op.
            follows = statement.regions and self.text.mistakes.failures > failures
            self.text.mistakes.note(
                Skipped() if follows else failure, self.text.locate(statement.name)
            )
            salvage(self, statement)

    def op(self, statement: Statement) -> None:
        self.builder.location, made = self.text.origin(statement), len(self.builder.ops)
        results = self.results(statement)
        self.known.update(*map(flow.names_bound_by, self.builder.ops[made:]))
        counts = [
            1 if count is None else self.text.at(count, literals.parse_count, count)
            for _, count in statement.targets
        ]
        if counts and sum(counts) != len(results):
            gives = f"{statement.name} gives {counted(len(results), 'result')}, not {sum(counts)}"
            raise self.text.error(statement.name, gives)
        values = iter(results)
        for (token, numbered), count in zip(statement.targets, counts, strict=True):
            for position in range(count):
                self.define(token, f"{token}#{position}" if numbered else str(token), next(values))

    def results(self, statement: Statement) -> Sequence[Value]:
        if statement.name == "tensor.cast" and len(statement.operands) == 1:
            value = self.use(statement.operands[0])  # a cast only renames sizes for MLIR
            self.check_signature(statement, [value], [value], renamed=True)
            return [value]
        definition = self.text.at(statement.name, definition_as_written, str(statement.name))
        spelled = statement.types.results if statement.types else None
        declared = [self.text.type(token) for token in spelled or ()]
        if definition.name == "graph.constant" and (splat := self.splat(statement)):
            return [splat]
        attributes = self.text.op_table(statement.table, definition)
        if shorthand := SHORTHANDS.get(statement.name):
            definition, attributes = definition_of(shorthand.op), shorthand.expand(attributes)
        for symbol in attributes.values():
            if isinstance(symbol, Symbol):
                self.read_callee(statement.name, symbol)
        if definition.name == "func.call" and "callee" in attributes:
            operands = self.call_operands(statement, attributes)
        else:
            operands = self.operands(statement, definition.literals, declared)
        if definition.regions and definition.form == "structure":
            return read_control_flow(
                self, statement, definition.name, operands, attributes, declared
            )
        regions = [self.region(region, self.inside(region)) for region in statement.regions]
        closed = [type for type in declared if not isinstance(type, OpenTensor)]
        types = closed if spelled is not None and len(closed) == len(declared) else None
        if types is None and spelled and definition.name in ("graph.iota", "graph.parameter"):
            raise self.text.error(statement.name, "a '?' does not give its result a size: name it")
        self.builder.name_size = partial(self.name_size, declared)
        op = self.builder.create(definition.name, operands, attributes, types, regions)
        if op.name == flow.BIND and not op["clamp"]:
            self.bound[operands[0]] = sizes.symbol(op["name"])
        self.check_signature(statement, operands, op.results, definition.name == "func.call")
        return op.results

    def splat(self, statement: Statement) -> Value | None:
        """A literal whose shape is symbolic: one element, broadcast."""
        match statement.table:
            case [("value", Typed(literal, Token() as spelled))] if literal.type == "DENSE":
                type = self.text.type(spelled)
                if isinstance(type, TensorType) and not type.is_static:
                    one = self.text.at(literal, literals.parse_dense, literal, type.with_shape(()))
                    scalar = self.builder.graph("constant", value=one)
                    value = self.builder.graph("broadcast", scalar, shape=type.shape)
                    self.check_signature(statement, [*map(self.use, statement.operands)], [value])
                    return value
        return None

    def operands(
        self, op: Statement, fixed: Mapping[int, DType], declared: Sequence[Type | OpenTensor]
    ) -> list[Value]:
        """A number has the type that `fixed` gives, else another operand's, else the result's."""
        tokens = op.operands
        values = {at: self.use(token) for at, token in enumerate(tokens) if token.type == "VALUE"}
        peers = [value.type for at, value in values.items() if at not in fixed]
        for at, token in enumerate(tokens):
            if at in values:
                continue
            like = fixed.get(at) or next(iter([*peers, *declared]), None)
            if like is None:
                raise self.text.error(
                    token, f"nothing gives {token} a type: add ': type' to the op"
                )
            element = like if isinstance(like, DType) else like.element
            data = self.text.at(token, literals.parse_scalar, token, element)
            literal = {"value": Dense(TensorType((), element), data)}
            if op.name.startswith("loop.") and not isinstance(like, OpenTensor):
                values[at] = self.builder.create("loop.constant", (), literal, [like]).result
            else:
                values[at] = self.builder.create("graph.constant", (), literal).result
        return [values[at] for at in range(len(tokens))]

    def call_operands(self, statement: Statement, attributes: dict[str, Any]) -> list[Value]:
        """Also sets the call's `sizes`, from the operands that its callee binds by value."""
        callee = self.builder.functions[attributes["callee"]]
        taken = dict(enumerate(element_in(argument.type) for argument in callee.arguments))
        operands = self.operands(statement, taken, ())
        ports = zip(callee.inputs, statement.operands, operands, strict=False)
        binding = [(token, value) for port, token, value in ports if port.size is not None]
        if "sizes" not in attributes:
            attributes["sizes"] = tuple(self.as_size(value) for _, value in binding)
        for (token, value), wanted in zip(binding, attributes["sizes"], strict=False):
            if (size := self.size_held_by(value)) not in (None, wanted):
                raise self.text.error(token, f"{token} is {size}, but 'sizes' says {wanted}")
        return operands

    def size_held_by(self, value: Value) -> Size | None:
        if value.op is None or value.op.name not in ("graph.constant", "graph.size"):
            return self.bound.get(value)
        if value.op.name == "graph.size":
            size: Size = value.op["of"]
            return size
        return int(value.op["value"].array()) if value.type == flow.COUNT else None

    def as_size(self, value: Value, name: str | None = None) -> Size:
        """Binds a size to the value, unless it holds one and no name is asked for."""
        if name is None and (size := self.size_held_by(value)) is not None:
            return size
        self.known.add(name := name or next(self.fresh))
        self.builder.create(flow.BIND, [value], {"name": name})
        self.bound[value] = sizes.symbol(name)
        return self.bound[value]

    # Regions

    def inside(self, region: Region) -> BodyReader:
        scope, builder = self.scope.new_child(), Builder(self.builder.functions)
        if len(scope.maps) > MAX_NESTING and region.ops:
            raise self.text.error(region.ops[0].name, f"regions nest deeper than {MAX_NESTING}")
        builder.location = self.builder.location
        return replace(
            self, builder=builder, scope=scope, bound={**self.bound}, known={*self.known}, hints={}
        )

    @staticmethod
    def region(
        region: Region, inner: BodyReader, arguments: Sequence[Value] | None = None
    ) -> Block:
        arguments = [*map(inner.argument, region.arguments)] if arguments is None else arguments
        outer, region.is_read = inner.scope.copy(), True
        failures = inner.text.mistakes.failures
        for statement in region.ops:
            inner.statement(statement)
        if region.do:
            is_sound = inner.text.mistakes.failures == failures
            if is_sound and [op.name for op in inner.builder.ops[-1:]] != [flow.CONDITION]:
                inner.text.refuse(region.do[0].name, f"{flow.CONDITION} must come before 'do'")
            # These ops see the values of the condition, and may also take their names again.
            inner.asked, inner.scope = {**inner.asked, **inner.scope.maps[0]}, outer
            for statement in region.do:
                inner.statement(statement)
        return Block(arguments, inner.builder.ops)

    # Written types

    def check_signature(
        self,
        statement: Statement,
        operands: Sequence[Value],
        results: Sequence[Value],
        renamed: bool = False,
    ) -> None:
        """With `renamed`, a function type may spell the sizes with another function's names."""
        if (signature := statement.types) is None:
            return
        if signature.operands is None:
            self.check_types(signature.results, results or operands, statement.name)
        else:
            self.check_types(signature.operands, operands, statement.name, renamed)
            self.check_types(signature.results, results, statement.name, renamed)

    def check_types(
        self, spelled: Sequence[Token], values: Sequence[Value], where: Token, renamed: bool = False
    ) -> None:
        """Holds values to the types written for them. What only a call can tell is required."""
        if len(spelled) != len(values):
            given = f"{counted(len(spelled), 'type')} given for {counted(len(values), 'value')}"
            raise self.text.error(where, given)
        for token, value in zip(spelled, values, strict=True):
            declared, actual = self.text.type(token), value.type
            if declared == actual:
                continue
            reason = f"{token} is declared, but the value is {actual}"
            if (
                not isinstance(declared, TensorType | OpenTensor)
                or not isinstance(actual, TensorType)
                or (len(declared.shape), declared.element) != (actual.rank, actual.element)
            ):
                raise self.text.error(token, reason)
            site = Site((), {})
            for wanted, size in zip(declared.shape, actual.shape, strict=True):
                if wanted is not None and (isinstance(wanted, int) or not renamed):
                    self.text.at(token, site.unify, size, wanted, reason)
            for condition in () if renamed else site.conditions:
                self.builder.require(condition)
