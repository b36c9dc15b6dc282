"""`interpret` during a trace: a module's ops join the traced ones, and its weights may be data."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.frontend.source import Source
from tensmith.frontend.specialize import Variant, import_variant
from tensmith.frontend.table import open_constants
from tensmith.graph.simplify.inline import inline
from tensmith.graph.simplify.specialize import as_type, specialize, specialize_ops
from tensmith.options import Options
from tensmith_dialect.errors import did_you_mean
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops.flow import run_time_names
from tensmith_dialect.ops.structure import callee_sizes
from tensmith_dialect.parameters import fit_parameter
from tensmith_dialect.pins import PIN
from tensmith_dialect.types import TensorType

from .arrays import Traced, asarray
from .tracer import current, refusal

_PARAMETER = "graph.parameter"


def is_traced(*mappings: Any) -> bool:
    given = (x for each in mappings if isinstance(each, Mapping) for x in each.values())
    return any(isinstance(x, Traced) for x in given)


def inlined(source: Source, inputs: Mapping[str, Any], constants: Any, entry: str | None) -> Any:
    """As the interpreter does, it writes a donated result into its argument."""
    g, named = current(), constants if isinstance(constants, Mapping) else {}
    weights = {name: x for name, x in named.items() if isinstance(x, Traced)}
    fixed = {name: x for name, x in named.items() if name not in weights} if named else constants
    variant = _imported(source, inputs, weights, fixed, entry)
    module, stored = inline.run(variant.module, Options()), variant.options.constants
    function = module.entry
    if len(module.functions) > 1:
        raise refusal("a module with kernels, or with calls that run once, cannot join a trace")
    _check_names(function, inputs, weights, stored)

    def weight(name: str, type: TensorType) -> Any:
        if name in weights:
            return weights[name]
        if name not in stored:
            raise refusal(f"the module needs '{name}'")
        return fit_parameter(name, stored[name], type, None)

    ports = [*zip(function.inputs, function.arguments, strict=True)]
    given = [inputs[x.name] if x.name in inputs else weight(x.name, y.tensor) for x, y in ports]
    values = [
        _value(x, argument.tensor, port.name)
        for x, (port, argument) in zip(given, ports, strict=True)
    ]
    numbers = [operator.index(x) for x, (port, _) in zip(given, ports, strict=True) if port.size]
    sizes = callee_sizes(function, [x.tensor for x in values], numbers)
    sizes |= {name: g.late_size() for name in run_time_names(function)}

    def copy(op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.name != _PARAMETER:
            return () if op.name == PIN else specialize(g, op, operands, sizes)
        type = op.result.tensor.substitute(sizes)
        return [_fitted(_value(weight(op["name"], type), type, op["name"]), type, op["name"])]

    renamed = {
        argument: _fitted(x, argument.tensor.substitute(sizes), port.name)
        for x, (port, argument) in zip(values, ports, strict=True)
    }
    specialize_ops(g, function.body.ops[:-1], renamed, copy, sizes)
    results = [Traced(renamed[x], is_scalar=False) for x in function.results]
    for x, (port, _) in zip(given, ports, strict=True):
        if port.donate is not None:
            if not isinstance(x, Traced):
                raise refusal(f"the module writes to '{port.name}': pass it as an argument")
            x.store(results[port.donate].value)
            results[port.donate] = x
    return results[0] if len(results) == 1 else tuple(results)


def _imported(
    source: Source,
    inputs: Mapping[str, Any],
    weights: Mapping[str, Traced],
    constants: Any,
    entry: str | None,
) -> Variant:
    """A model is imported for the call's sizes. Of a traced input it is shown only the shape."""
    data = {name: x for name, x in {**weights, **inputs}.items() if isinstance(x, Traced)}
    shown = {name: x for name, x in inputs.items() if name not in data}
    for name in data.keys() & source.inputs.keys():
        shape = tuple(map(current().number, data[name].type.shape))
        shown[name] = np.broadcast_to(np.zeros((), data[name].dtype), shape)
    options = Options(constants=open_constants(constants))
    variant = import_variant(source, options, shown, entry, variables=frozenset(weights))
    if needed := sorted(data.keys() & {*variant.values, *variant.reads.values}):
        raise refusal(f"the graph of {source.name} depends on the value of '{needed[0]}'")
    return variant


def _check_names(
    function: Function, inputs: Mapping[str, Any], weights: Mapping[str, Any], stored: Any
) -> None:
    ports = [port.name for port in function.inputs]
    parameters = [*ports, *(op["name"] for op in function.ops if op.name == _PARAMETER), *stored]
    for kind, names, known in ("input", inputs, ports), ("weight", weights, parameters):
        if unknown := [name for name in names if name not in known]:
            hint = did_you_mean(unknown[0], known)
            raise refusal(f"the module has no {kind} '{unknown[0]}'{hint}")


def _value(x: Any, type: TensorType, name: str) -> Value:
    is_number = isinstance(x, int | float | complex)
    value = asarray(x, type.element.dtype if is_number else None).value
    if (value.tensor.rank, value.tensor.element) != (type.rank, type.element):
        raise refusal(f"the module takes {type} as '{name}', not {value.type}")
    return value


def _fitted(x: Value, type: TensorType, name: str) -> Value:
    g = current()
    if not all(map(g.equal, x.tensor.shape, type.shape)):
        raise refusal(f"the module takes {type} as '{name}', not {x.type}")
    return as_type(g, x, type)
