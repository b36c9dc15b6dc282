"""Imports a source with as little fixed as it allows: for every call, or for calls like one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from tensmith.options import Options
from tensmith.passes.manager import Step
from tensmith.weights.named import merged
from tensmith.weights.reads import Reads, Watched
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError, FailedGuard, InputError
from tensmith_dialect.ir import Module, fresh_name
from tensmith_dialect.parameters import fit_parameter
from tensmith_dialect.signature import Tensor
from tensmith_dialect.support.arguments import check_type
from tensmith_dialect.types import Array, DType, TensorType

from .source import Facts, Failure, NeedsArguments, Source, Undecided, is_assumed, size_name

_T = TypeVar("_T")
# The imports that one call may cause. Each learns from one more guard that has failed.
MAX_ATTEMPTS = 16


def failure_in(error: InputError) -> Failure:
    """It raises an error that no variant avoids."""
    if not (isinstance(error, FailedGuard) and is_assumed(error.message)):
        raise error
    return Failure(error.sizes, error.location)


def until_taken(call: Callable[[Sequence[Failure]], _T]) -> _T:
    """Makes a call again, with the sizes at which its guards have failed, while that is news."""
    failures: list[Failure] = []
    while True:
        try:
            return call(tuple(failures))
        except InputError as error:
            if (failure := failure_in(error)) in failures or len(failures) == MAX_ATTEMPTS:
                raise
            failures.append(failure)


@dataclass(frozen=True)
class Variant:
    module: Module
    options: Options  # with the module's weights under the caller's constants
    values: Mapping[str, Array]  # of the inputs that it was specialized on
    reads: Reads  # what the import has learned of the weights and the caller's constants


def shape_of(argument: Any) -> tuple[int, ...]:
    return tuple(getattr(argument, "shape", ()))


def variables_in(steps: Sequence[Step]) -> frozenset[str]:
    """What a pipeline takes gradients for, and so an import must not fold."""
    gradients = (step for step in steps if step.transform.name == "grad")
    return frozenset(name for step in gradients for name in step.settings.get("wrt", ()))


def import_variant(
    source: Source,
    options: Options,
    arguments: Mapping[str, Any] = {},
    entry: str | None = None,
    failures: Sequence[Failure] = (),
    variables: frozenset[str] = frozenset(),
) -> Variant:
    """The source under the options' `constants` and `dims`, such that it takes `arguments`.

    These may be some of a call's or none. A default stays a weight unless it is among them.
    """
    check_type("the entry", entry, str | None, "a function's name")
    weights = merged([source.weights], without=source.defaults & arguments.keys())
    bound = {name: options.constants[name] for name in source.inputs if name in options.constants}
    shown = {name: x for name, x in bound.items() if name not in source.defaults} | {**arguments}
    types = _input_types(source, shown)
    example = _example(types, shown)
    callers = frozenset(options.constants)
    options = replace(options, constants=merged([weights, options.constants]))
    constants, fixed = Watched(options.constants), {n: int(x) for n, x in options.dims.items()}
    facts = Facts(constants, types, fixed, example | fixed if shown else None, failures=failures)
    facts = replace(facts, fallback=options.fallback, variables=variables, given=callers)
    while True:
        try:
            module = replace(source.module(facts), weights=weights or None)
            module = module if entry is None else module.with_entry(entry.removeprefix("@"))
            return Variant(module, options, facts.values, constants.reads)
        except Undecided as undecided:
            if guesses := undecided.guesses - facts.reversed:
                facts = replace(facts, reversed=facts.reversed | guesses)
                continue
            inputs = undecided.inputs & shown.keys()
            names = undecided.names | sizes.names_of(n for i in inputs for n in types[i].shape)
            given = sizes.names_of(size for type in types.values() for size in type.shape)
            # A late size is taken for 1 until its guard has told better.
            seen = {name: size for failure in failures for name, size in failure.sizes.items()}
            numbers = {name: seen.get(name, 1) for name in names - given} | example
            fixed = {name: numbers[name] for name in names & numbers.keys() - facts.fixed.keys()}
            if not inputs and not fixed:
                raise _needs(source, undecided) from None
        values = {name: _value(name, types[name], shown[name], name in bound) for name in inputs}
        facts = replace(facts, fixed={**fixed, **facts.fixed}, values={**facts.values, **values})


def _input_types(source: Source, shown: Mapping[str, Any]) -> dict[str, TensorType]:
    ranked = (type for type in source.inputs.values() if isinstance(type, TensorType))
    types, taken = {}, {*sizes.names_of(size for type in ranked for size in type.shape)}
    for name, type in source.inputs.items():
        if name in source.defaults and name not in shown:
            continue
        if isinstance(type, DType):
            if name not in shown:
                raise _needs(source, Undecided([name]), "does not state the rank of")
            axes = [size_name(f"{name} {n}", taken) for n in range(len(shape_of(shown[name])))]
            taken.update(axes)
            type = TensorType(tuple(map(sizes.symbol, axes)), type)
        types[name] = type
    return types


def _example(types: dict[str, TensorType], shown: Mapping[str, Any]) -> dict[str, int]:
    """The sizes that arguments give. A source is not held to the names of its dimensions,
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
    source: Source, undecided: Undecided, why: str = "depends on the value of"
) -> CompileError:
    if undecided.inputs:
        what = f"{why} " + ", ".join(f"'{name}'" for name in sorted(undecided.inputs))
        fix = "give it among the constants, or with --input"
    else:
        what, fix = f"depends on {', '.join(sorted(undecided.names))}", "fix it with dims or --dim"
    return NeedsArguments(
        f"the graph of {source.name} {what}: {fix}. Only calls of a compiled program can do without"
    )
