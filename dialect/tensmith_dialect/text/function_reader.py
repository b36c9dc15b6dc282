"""Reads one function: its arguments, its ops and its return."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, INTEGER, STRING
from tensmith_dialect.errors import counted
from tensmith_dialect.ir import Block, Function, Op, Port, Value
from tensmith_dialect.ops.loop import KERNEL_ATTRIBUTES

from .attribute_reader import AttributeReader
from .body_reader import BodyReader
from .mistakes import Skipped
from .salvage import declared
from .size_syntax import is_size_name
from .syntax import Declaration, FunctionHeader, Statement
from .type_syntax import OpenTensor

_RESULT_ATTRIBUTES = {
    "graph.name": STRING.means("Callers know the argument or result by this name."),
    "graph.encoding": STRING.means("Callers see its bytes as this type of ml_dtypes."),
}
ARGUMENT_ATTRIBUTES = _RESULT_ATTRIBUTES | {
    "graph.size": STRING.means("The value is the size of this name."),
    "graph.donate": INTEGER.means("The result of this number takes the argument's memory."),
    "graph.seed": BOOL.means("A call that leaves the argument out gets a new seed."),
}


def read_function(name: str, header: FunctionHeader, body: BodyReader) -> Function | None:
    """If its body has errors it is only fit to check calls against. None if not even that."""
    text = body.text
    before, attributes = text.mistakes.failures, {}
    with text.going_on(header.name):
        attributes = text.known_table(header.table, KERNEL_ATTRIBUTES, "a function")
    arguments = [declared(body, given, of_function=True) for given in header.body.arguments]
    inputs, outputs = _ports(text, header.body.arguments), _ports(text, header.outputs or [])
    for port, argument in zip(inputs, arguments, strict=True):
        if port.size is not None and argument is not None:
            body.bound[argument] = sizes.symbol(port.size)
    body.known |= sizes.names_of(body.bound.values())
    has_signature = text.mistakes.failures == before
    results = _read_ops(name, header, body)
    if not has_signature or results is None:
        return None
    ops = body.builder.ops
    if text.mistakes.failures > before:
        ops = [Op("func.return", results, {}, ())]
    block, at = Block([*filter(None, arguments)], ops), text.locate(header.name)
    return Function(name, block, inputs, outputs, attributes, at)


def _ports(text: AttributeReader, declarations: Sequence[Declaration]) -> tuple[Port, ...]:
    ports = [Port(x.name[1:] if x.name else f"output{at}") for at, x in enumerate(declarations)]
    for at, given in enumerate(declarations):
        with text.going_on(given.type):
            ports[at] = _port(text, given, ports[at].name)
    return tuple(ports)


def _port(text: AttributeReader, given: Declaration, default_name: str) -> Port:
    if given.name:
        attributes = text.known_table(given.table, ARGUMENT_ATTRIBUTES, "an argument")
    else:
        text.type(given.type)
        attributes = text.known_table(given.table, _RESULT_ATTRIBUTES, "a result")
    size = attributes.get("graph.size")
    if size is not None and (not is_size_name(size) or size.startswith("$")):
        raise text.error(given.type, f"graph.size must be one name, not '{size}'")
    name, donate = attributes.get("graph.name", default_name), attributes.get("graph.donate")
    seed, encoding = attributes.get("graph.seed", False), attributes.get("graph.encoding")
    return Port(name, size, donate, seed, encoding)


def _read_ops(name: str, header: FunctionHeader, body: BodyReader) -> Sequence[Value] | None:
    """Gives values with the types of the function's results, if those are known."""
    text, statements, outputs = body.text, header.body.ops, header.outputs or []
    returns, results, may_be_return = False, None, False
    for at, statement in enumerate(statements):
        failures = text.mistakes.failures
        if statement.name not in ("return", "func.return"):
            body.statement(statement)
            may_be_return = text.mistakes.failures > failures and not statement.targets
            continue
        body.visit(statement)
        returns = True
        if any(later.name for later in statements[at + 1 :]):
            text.refuse(statement.name, "a return must be the last op")
            continue
        with text.going_on(statement.name):
            results = _returned(statement, outputs, body)
    if not returns:
        if not may_be_return:
            text.refuse(header.name, f"@{name} must end in a return")
        with text.going_on(header.name):
            results = _promised(text, outputs)
    return results


def _returned(statement: Statement, outputs: list[Declaration], body: BodyReader) -> list[Value]:
    text, values = body.text, []
    if statement.targets or statement.regions:
        raise text.error(statement.name, "a return has no results and no regions")
    for token in statement.operands:
        with text.going_on(token):
            values.append(body.use(token))
    if len(values) < len(statement.operands) or not all(given.type for given in outputs):
        return _promised(text, outputs)
    body.builder.location = text.origin(statement)
    body.check_signature(statement, values, ())
    if len(outputs) != len(values):
        wanted = f"the function declares {counted(len(outputs), 'result')}"
        raise text.error(statement.name, f"{wanted}, but returns {len(values)}")
    body.check_types([given.type for given in outputs], values, statement.name)
    body.builder.create("func.return", values, text.table(statement.table))
    return values


def _promised(text: AttributeReader, outputs: list[Declaration]) -> list[Value]:
    values = []
    for given in outputs:
        if isinstance(type := text.type(given.type), OpenTensor):
            raise Skipped
        values.append(Value(type))
    return values
