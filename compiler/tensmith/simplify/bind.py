"""Applies what the caller fixed, and makes every condition on sizes explicit.

Sizes that have to agree get one name, so that fusion sees equal extents. What is left becomes
`graph.require`, which outlives the op that needed it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, conditions_of
from tensmith_dialect.definition import Condition
from tensmith_dialect.errors import CompileError, hint_among
from tensmith_dialect.ir import Block, Function, Module, Value
from tensmith_dialect.parameters import check_parameter
from tensmith_dialect.signature import Signature
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import Array, TensorType

from ..cache.reads import outline_of
from ..options import Options
from ..passes.manager import define_pass
from .specialize import as_type, specialize


@define_pass("bind")
def bind(module: Module, options: Options) -> Module:
    """Fixes `dims`, turns arguments among the constants into parameters, and unifies sizes."""
    entry, constants = module.entry, options.constants
    if entry.is_kernel:
        raise CompileError(f"@{entry.name} is a kernel, and cannot be the entry", entry.location)
    known = list(Signature.of(entry).derivations)
    for name in options.dims:
        if name not in known:
            hint = hint_among(name, known)
            raise CompileError(f"@{entry.name} has no size named {name}{hint}")
    fixed = [
        Condition(sizes.symbol(n), "eq", int(v), "dims fixes it") for n, v in options.dims.items()
    ]
    fixed += _constant_sizes(entry, constants)
    needed = [c for op in entry.body.ops for c in conditions_of(op, module.functions)]
    # A size that an argument's value binds keeps its name, and so comes first.
    by_value = [port.size for port in entry.inputs if port.size and port.name not in constants]
    values = _solve([*fixed, *needed], [*by_value, *known])

    builder = Builder(module.functions)
    builder.location = entry.location
    for name in filter(values.__contains__, by_value):
        builder.require(Condition(sizes.symbol(name), "eq", values[name], f"{name} is fixed"))
    for condition in fixed:
        left = sizes.substitute(condition.left, values)
        if replace(condition, left=left).decide() is False:
            message = f"{condition.reason}, so {condition.left} cannot be {left}"
            raise CompileError(f"{message} and has to be {condition.right}", entry.location)
        builder.require(replace(condition, left=left))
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
    for op in entry.body.ops:
        if op.name == "graph.parameter" and op["name"] in constants:
            builder.location, type = op.location, op.result.tensor.substitute(values)
            renamed[op.result] = _parameter(builder, op["name"], constants, type)
            renamed[op.result].name = op.result.name
            continue
        results = specialize(builder, op, [renamed[operand] for operand in op.operands], values)
        renamed.update(zip(op.results, results, strict=True))
    return module.with_functions(
        replace(entry, body=Block(arguments, builder.ops), inputs=tuple(ports))
    )


def _parameter(
    builder: Builder, name: str, constants: Mapping[str, Array], type: TensorType
) -> Value:
    """A constant has its own shape, even where `type` spells that with sizes that stay open."""
    shape = outline_of(constants, name).shape
    stored = builder.graph("parameter", name=name, type=type.held_by(shape))
    return as_type(builder, stored, type)


def _constant_sizes(entry: Function, constants: Mapping[str, Array]) -> Iterator[Condition]:
    bound = [
        (port.name, value, entry.location)
        for port, value in zip(entry.inputs, entry.arguments, strict=True)
    ]
    bound += [
        (op["name"], op.result, op.location)
        for op in entry.body.ops
        if op.name == "graph.parameter"
    ]
    for name, value, location in bound:
        if name in constants:
            array = outline_of(constants, name)
            check_parameter(name, array, value.tensor, location)
            reason = f"the constant '{name}' has the shape {array.shape}"
            for size, actual in zip(
                value.tensor.shape, value.tensor.held_by(array.shape).shape, strict=True
            ):
                yield Condition(size, "eq", actual, reason)
    for port in entry.inputs:
        if port.size is not None and port.name in constants:
            number = int(constants[port.name])
            yield Condition(sizes.symbol(port.size), "eq", number, f"'{port.name}' is {number}")


def _solve(conditions: list[Condition], preference: list[str]) -> dict[str, Size]:
    """Names that equal a number, or a name that is earlier in `preference`."""
    rank = {name: at for at, name in enumerate(dict.fromkeys(preference))}
    links: dict[str, Size] = {}  # a union-find forest, whose roots are numbers and open names
    waiting: dict[str, list[Size]] = {}  # the differences to try again once a name is solved

    def root(name: str) -> Size:
        path = [name]
        while (next := sizes.as_atom(links[path[-1]])) in links:
            path.append(next)
        links.update(dict.fromkeys(path, links[path[-1]]))
        return links[name]

    pending = list(dict.fromkeys(c.left - c.right for c in conditions if c.relation == "eq"))
    unsolved: set[Size] = set()
    for difference in pending:  # it grows
        known = {name: root(name) for name in sizes.names(difference) if name in links}
        rest = sizes.substitute(difference, known)
        if not sizes.names(rest):
            continue
        name = max(sizes.names(rest), key=rank.__getitem__)
        slope, offset = sizes.linear_in(rest, name) or (0, 0)
        solution, uneven = sizes.divide(-offset, slope) if slope != 0 else (0, 1)
        plain = solution >= 0 if isinstance(solution, int) else sizes.as_atom(solution) in rank
        if isinstance(slope, int) and uneven == 0 and plain:
            links[name] = solution
            woken = [other for other in waiting.pop(name, ()) if other in unsolved]
            unsolved.difference_update(woken)
            pending += woken
        elif rest not in unsolved:
            unsolved.add(rest)
            for name in sizes.names(rest):
                waiting.setdefault(name, []).append(rest)
    return {name: root(name) for name in list(links)}
