"""Imports a model with as little fixed as it allows: for every call, or else for calls like one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from tensmith.options import Options
from tensmith.weights.onnx.model import Model
from tensmith.weights.onnx.types import declared_type, has_no_rank
from tensmith.weights.reads import Reads, Watched
from tensmith.weights.sources import open_constants
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, fresh_name
from tensmith_dialect.parameters import fit_parameter
from tensmith_dialect.signature import Tensor
from tensmith_dialect.types import Array, TensorType

from .graph import Undecided
from .translate import Facts, translate


class NeedsArguments(CompileError):
    """The model has no graph that serves every call."""


@dataclass(frozen=True)
class Variant:
    function: Function
    weights: Mapping[str, Array]
    values: Mapping[str, Array]  # of the inputs that it was specialized on
    reads: Reads  # what the import has learned of the weights and the caller's constants


def shape_of(argument: Any) -> tuple[int, ...]:
    return tuple(getattr(argument, "shape", ()))


def import_variant(model: Model, options: Options, arguments: Mapping[str, Any]) -> Variant:
    """The model under the options' `constants` and `dims`, such that it takes `arguments`.

    These may be some of a call's or none. An initializer that is also an input stays a weight
    unless it is among them.
    """
    weights = model.weights.without(arguments)
    bound = {name: options.constants[name] for name in model.inputs if name in options.constants}
    shown = {name: x for name, x in bound.items() if name not in model.initializers} | {**arguments}
    types, problems = _input_types(model, shown)
    example = _example(types, shown)
    constants = Watched(open_constants([weights, options.constants]))
    facts = Facts(
        constants,
        types,
        {name: int(size) for name, size in options.dims.items()},
        example={**example, **options.dims} if shown else None,
    )
    while True:
        try:
            function = translate(model, facts, problems)
            return Variant(function, weights, facts.values, constants.reads)
        except Undecided as undecided:
            inputs = undecided.inputs & shown.keys()
            names = undecided.names | sizes.names_of(n for i in inputs for n in types[i].shape)
            if not inputs and names.isdisjoint(example):
                raise _needs(model, undecided) from None
        values = {name: _value(name, types[name], shown[name], name in bound) for name in inputs}
        fixed = {name: example[name] for name in names & example.keys()}
        facts = replace(facts, fixed={**fixed, **facts.fixed}, values={**facts.values, **values})


def _input_types(model: Model, shown: Mapping[str, Any]) -> tuple[dict[str, TensorType], list[str]]:
    types, problems, names = {}, [], dict[str, str]()
    for name, info in model.inputs.items():
        if name in model.initializers and name not in shown:
            continue
        if has_no_rank(info):
            if name not in shown:
                raise _needs(model, Undecided([name]), "does not state the rank of")
            info = _with_rank(info, len(shape_of(shown[name])))
        try:
            types[name] = declared_type(info, names)
        except CompileError as error:
            problems.append(f"input '{name}': {error.message}")
    return types, problems


def _with_rank(info: ValueInfoProto, rank: int) -> ValueInfoProto:
    ranked = ValueInfoProto(name=info.name, type=info.type)
    ranked.type.tensor_type.shape.SetInParent()
    for _ in range(rank):
        ranked.type.tensor_type.shape.dim.add()
    return ranked


def _example(types: dict[str, TensorType], shown: Mapping[str, Any]) -> dict[str, int]:
    """The sizes that arguments give. ONNX does not hold a model to the names of its dimensions,
    so where two arguments disagree, the later one's axis is renamed in `types`."""
    example: dict[str, int] = {}
    for input, type in types.items():
        if input not in shown or len(actual := shape_of(shown[input])) != type.rank:
            continue
        shape = list(type.shape)
        for axis, length in enumerate(actual):
            if (name := sizes.as_atom(shape[axis])) and example.setdefault(name, length) != length:
                taken = sizes.names_of(size for each in types.values() for size in each.shape)
                name = fresh_name(name, taken, example)
                shape[axis], example[name] = sizes.symbol(name), length
        types[input] = type.with_shape(tuple(shape))
    return example


def _value(name: str, type: TensorType, argument: Any, is_constant: bool) -> Array:
    if is_constant:
        argument = fit_parameter(name, argument, type, None)
    return np.array(Tensor(name, type).accept(argument), type.element.dtype)


def _needs(
    model: Model, undecided: Undecided, why: str = "depends on the value of"
) -> CompileError:
    if undecided.inputs:
        what = f"{why} " + ", ".join(f"'{name}'" for name in sorted(undecided.inputs))
        fix = "give it among the constants, or with --input"
    else:
        what, fix = f"depends on {', '.join(sorted(undecided.names))}", "fix it with dims or --dim"
    return NeedsArguments(
        f"the graph of {model.name} {what}: {fix}. Only calls of a compiled program can do without"
    )
