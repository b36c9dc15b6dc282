"""Applies what the caller fixed, and makes every condition on sizes explicit.

Sizes that have to agree get one name, so that fusion sees equal extents. What is left becomes
`graph.require`, which outlives the op that needed it. A `graph.pin` tells where each name went.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensmith.options import Options
from tensmith.passes.manager import define_pass
from tensmith.weights.reads import outline_of
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, conditions_of
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError, hint_among
from tensmith_dialect.ir import Block, Function, Module, Op, Value
from tensmith_dialect.ops.flow import LOOPS, YIELD, in_branches, run_time_names
from tensmith_dialect.parameters import check_parameter
from tensmith_dialect.pins import PIN, Pin, explain, pins_in
from tensmith_dialect.signature import Guard, Signature
from tensmith_dialect.types import Array, TensorType

from .specialize import as_type, require_under, specialize, specialize_ops
from .unify import placed, solve


@define_pass("bind")
def bind(module: Module, options: Options) -> Module:
    """Fixes `dims`, turns arguments among the constants into parameters, and unifies sizes."""
    entry, constants = module.entry, options.constants
    if entry.is_kernel:
        raise CompileError(f"@{entry.name} is a kernel, and cannot be the entry", entry.location)
    signature, earlier = Signature.of(entry), pins_in(entry)
    known = list(signature.derivations)
    for name in options.dims:
        if name not in known:
            message = f"@{entry.name} has no size named {name}{hint_among(name, known)}"
            raise CompileError(message, notes=explain(earlier, [name]))
    fixed = [
        Guard(Condition(sizes.symbol(n), "eq", int(v), "dims fixes it"), entry.location)
        for n, v in options.dims.items()
    ]
    fixed += _constant_sizes(entry, constants)
    # A size that an argument's value binds keeps its name, and so comes first.
    by_value = [port.size for port in entry.inputs if port.size and port.name not in constants]
    values, found = solve([*fixed, *_needed(entry, module.functions)], [*by_value, *known])
    pins = placed(found, entry) | earlier

    builder = Builder(module.functions)
    for name in filter(values.__contains__, by_value):
        builder.location, reason = pins[name].location, f"{name} is fixed"
        builder.require(Condition(sizes.symbol(name), "eq", values[name], reason, (name,)))
    for guard in fixed:
        builder.location, condition = guard.location, guard.condition
        left = sizes.substitute(condition.left, values)
        if replace(condition, left=left).decide() is False:
            message = f"{condition.reason}, so {condition.left} cannot be {left}"
            notes = explain(pins, sorted(sizes.names(condition.left)))
            raise CompileError(f"{message} and has to be {condition.right}", guard.location, notes)
        require_under(builder, condition, values, pins)
    builder.location = entry.location
    for donation in (guard.condition for guard in signature.guards):
        if any(name in values for name in sizes.names_of((donation.left, donation.right))):
            require_under(builder, donation, values, pins)
    renamed, ports, arguments = {}, [], []
    for port, argument in zip(entry.inputs, entry.arguments, strict=True):
        type = argument.tensor.substitute(values)
        if port.name in constants:
            if port.donate is not None:
                raise CompileError(f"'{port.name}' is donated, so it cannot be a constant")
            renamed[argument] = _parameter(builder, port.name, constants, type)
            renamed[argument].name = argument.name
        else:
            renamed[argument] = Value(type, argument.name)
            ports.append(port)
            arguments.append(renamed[argument])

    def copy(op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.name == "graph.parameter" and op["name"] in constants:
            builder.location, type = op.location, op.result.tensor.substitute(values)
            parameter = _parameter(builder, op["name"], constants, type)
            parameter.name = op.result.name
            return [parameter]
        try:
            return specialize(builder, op, operands, values, pins)
        except CompileError as error:
            shapes = (size for x in (*op.operands, *op.results) for size in x.tensor.shape)
            error.notes = error.notes or (*explain(pins, sorted(sizes.names_of(shapes))),)
            raise

    specialize_ops(builder, entry.body.ops, renamed, copy, values, pins)
    *ops, end = builder.ops
    ops += [_stated(pins[name]) for name in found if name not in earlier]
    body = Block(arguments, [*ops, end])
    bound = replace(entry, body=body, inputs=tuple(ports))
    return _without_idle_kernels(module.with_functions(*builder.functions.values(), bound))


def _without_idle_kernels(module: Module) -> Module:
    """A copy at other sizes may have taken a loop function's place."""
    functions = module.functions
    launched = {
        op["kernel"] for f in functions.values() for op in f.ops if op.name == "loop.launch"
    }
    kept = {name: f for name, f in functions.items() if name in launched or not f.is_kernel}
    return replace(module, functions=kept)


def _stated(pin: Pin) -> Op:
    builder, attributes = Builder(), dict(vars(pin))
    builder.location = attributes.pop("location")
    return builder.create(PIN, (), attributes)


def _needed(entry: Function, functions: Mapping[str, Function]) -> Iterator[Guard]:
    """What every call has to meet. Branches, and sizes that only the run gives, pin nothing."""
    parents, optional, later = entry.parents(), in_branches(entry), set(run_time_names(entry))
    for op in (op for op in entry.ops if op not in optional):
        names_itself = op.name in ("graph.require", YIELD, *LOOPS)
        for condition in conditions_of(op, functions, parents.get(op)):
            if later.isdisjoint(sizes.names_of((condition.left, condition.right))):
                label = "" if names_itself else f"{op.name}: "
                yield Guard(replace(condition, reason=label + condition.reason), op.location)


def _parameter(
    builder: Builder, name: str, constants: Mapping[str, Array], type: TensorType
) -> Value:
    """A constant has its own shape, even where `type` spells that with sizes that stay open."""
    shape = outline_of(constants, name).shape
    stored = builder.graph("parameter", name=name, type=type.held_by(shape))
    return as_type(builder, stored, type)


def _constant_sizes(entry: Function, constants: Mapping[str, Array]) -> Iterator[Guard]:
    inputs = zip(entry.inputs, entry.arguments, strict=True)
    bound = [(port.name, value, entry.location) for port, value in inputs]
    bound += [(x["name"], x.result, x.location) for x in entry.ops if x.name == "graph.parameter"]
    for name, value, location in bound:
        if name in constants:
            array = outline_of(constants, name)
            check_parameter(name, array, value.tensor, location)
            reason = f"the constant '{name}' has the shape {array.shape}"
            held = value.tensor.held_by(array.shape)
            for size, actual in zip(value.tensor.shape, held.shape, strict=True):
                yield Guard(Condition(size, "eq", actual, reason), location)
    for port in entry.inputs:
        if port.size is not None and port.name in constants:
            number = int(constants[port.name])
            reason = f"'{port.name}' is {number}"
            yield Guard(Condition(sizes.symbol(port.size), "eq", number, reason), entry.location)
