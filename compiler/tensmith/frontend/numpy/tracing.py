"""Runs a function once on stand-ins, and gives a module with all that a call has to know of it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensmith.frontend.source import size_name
from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError, InputError
from tensmith_dialect.ir import Module, Value, fresh_name
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import TensorType, element_of

from .arrays import Traced, asarray
from .captures import Captures
from .escapes import stand_ins_within
from .interception import intercepted
from .numbers import Number, number
from .places import package_of
from .tracer import Tracer, refusal, running
from .trees import flatten, leaves_of, mapped, paths_in, rebuilt


@dataclass(frozen=True)
class Freedom:
    """What a trace leaves open. Axes are (leaf, axis), and those with one label share a size."""

    axes: Mapping[tuple[int, int], int]
    numbers: frozenset[int] = frozenset()  # the leaves that are Python numbers and not constants
    aliases: tuple[tuple[int, int], ...] = ()  # each leaf that is the same array as an earlier one
    hides_arrays: bool = True  # whether closed-over arrays are inputs, and not weights


@dataclass(frozen=True)
class Output:
    """A leaf of the result: a leaf of the call, or else a result of the program."""

    at: int
    kind: str  # "argument", "array", "view", "scalar" or "number"


@dataclass(frozen=True)
class Trace:
    """The leaves are those of the arguments, and then the closed-over arrays."""

    module: Module
    captures: Captures
    inputs: Sequence[int]  # the leaf for each of the module's inputs
    written: Sequence[int]  # the leaves that it writes, in the order of its last results
    consulted: Sequence[int]  # the leaves whose values it is made for
    types: Mapping[int, TensorType | Size]  # of the arrays, and of the integers that are sizes
    conditions: Sequence[Condition]
    minds_layout: bool
    result: Any  # with an `Output` for each array

    @property
    def minds_aliases(self) -> bool:
        """Whether the function can tell one array that is given twice from two equal ones."""
        return bool(self.written) or self.captures.compares_identity


def is_array(x: Any) -> bool:
    return type(x) is np.ndarray or isinstance(x, np.number | np.bool_)


def _home_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    return package_of({"__name__": getattr(function, "__module__", None)})


def _names(function: Any, given: Sequence[Any], named: Mapping[str, Any]) -> list[str]:
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):
        parameters = []
    stems = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD][: len(given)]
    stems += [f"arg{at}" for at in range(len(stems), len(given))]
    pairs = [*zip(stems, given, strict=True), *named.items()]
    return [path for stem, tree in pairs for path in paths_in(tree, stem)]


class _Inputs:
    """Makes the stand-ins for a call's leaves."""

    def __init__(self, g: Tracer, freedom: Freedom) -> None:
        self.g, self.freedom = g, freedom
        self.values: dict[int, Value] = {}
        self.types: dict[int, TensorType | Size] = {}
        self.sizes: dict[Value, str] = {}  # of the inputs that bind one
        self._labels: dict[int, Size] = {}

    def _size(self, stem: str, example: int) -> Size:
        self.g.taken_sizes.add(name := size_name(stem, self.g.taken_sizes))
        self.g.example[name] = example
        return sizes.symbol(name)

    def _input(self, at: int, name: str, type: TensorType) -> Value:
        value = self.values[at] = Value(type, re.sub(r"\W", "_", name, flags=re.ASCII))
        self.g.arguments[fresh_name(name, self.g.arguments)] = value
        return value

    def array(self, at: int, name: str, x: Any, is_offered: bool = False) -> Traced:
        if (element := element_of(x.dtype)) is None:
            raise InputError(f"argument '{name}': compiled code has no arrays of {x.dtype}")
        shape: list[Size] = [*x.shape]
        for axis, length in enumerate(x.shape):
            if (label := self.freedom.axes.get((at, axis))) is not None:
                if label not in self._labels:
                    self._labels[label] = size = self._size(f"{name}_{axis}", length)
                    self.g.require(Condition(size, "ge", 2, "only a fixed size may be 0 or 1"))
                shape[axis] = self._labels[label]
        self.types[at] = type = TensorType(tuple(shape), element)
        result = Traced(value := self._input(at, name, type), isinstance(x, np.generic))
        result.buffer.is_ordered = x.flags.c_contiguous
        if is_offered or (not x.ndim and element.is_integer):  # as in `range(steps)`
            self.g.offered[value] = x
        return result

    def declared(self, at: int, name: str, type: TensorType) -> Traced:
        for size in sizes.names_of(type.shape):
            self.g.example[size] = sizes.TYPICAL
            self.g.promised.add(size)
        return Traced(self._input(at, name, type), is_scalar=False)

    def number(self, at: int, name: str, x: Any) -> Any:
        """An integer passes as its magnitude, since no size is negative."""
        array = np.array(x)
        value = self._input(at, name, TensorType((), element_of(array.dtype)))  # type: ignore[arg-type]
        if type(x) is not int:
            self.g.offered[value] = array
            return Number(value)
        self.sizes[value] = str(size := self._size(name, abs(x)))
        self.types[at] = size
        return number(size if x >= 0 else -size)

    def stand_in(self, at: int, name: str, x: Any) -> Any:
        if isinstance(x, TensorType):
            return self.declared(at, name, x)
        if is_array(x):
            return self.array(at, name, x)
        if isinstance(x, np.ndarray) or (hasattr(x, "__dlpack__") and not isinstance(x, type)):
            kind = type(x).__name__
            raise InputError(f"argument '{name}' is a {kind}: pass np.asarray of it, a plain array")
        return self.number(at, name, x) if at in self.freedom.numbers else x


def _run(function: Callable[..., Any], given: Any, named: Any) -> Any:
    leaves, after = list[Any](), list[Any]()
    before = flatten((given, named), leaves)
    try:
        result = function(*given, **named)
    except (ValueError, TypeError, IndexError) as error:  # NumPy wraps what a conversion raises
        if isinstance(cause := error.__cause__ or error.__context__, CompileError):
            raise cause from None
        raise
    is_alike = flatten((given, named), after) == before
    if not is_alike or any(a is not b for a, b in zip(leaves, after, strict=True)):
        raise refusal(
            "the function changes a list or a dict that it was given, which compiled code would "
            "not do: write into its arrays, as in `d[key] -= step`, or return a new one"
        )
    return result


def traced(
    function: Any, given: Sequence[Any], named: Mapping[str, Any], freedom: Freedom
) -> Trace:
    g, call = Tracer(_home_of(function)), (tuple(given), dict(named))
    leaves, inputs = leaves_of(call), _Inputs(g, freedom)
    g.taken_sizes.update(*(sizes.names_of(x.shape) for x in leaves if isinstance(x, TensorType)))
    captures = Captures(function, (x for x in leaves if not is_array(x)), g.home)
    hidden = [x.value for x in captures.arrays]
    names = [*_names(function, given, named), *(x.name for x in captures.arrays)]
    aliases, stand_ins = dict(freedom.aliases), list[Any]()
    with running(g), intercepted(captures.globals_read, g.home):
        for at, (name, x) in enumerate(zip(names, [*leaves, *hidden], strict=True)):
            if at in aliases:
                stand_ins.append(stand_ins[aliases[at]])
            elif at < len(leaves):
                stand_ins.append(inputs.stand_in(at, name, x))
            else:
                stand_ins.append(
                    inputs.array(at, name, x, True) if freedom.hides_arrays else asarray(x)
                )
        arrays = {
            at: x for at, x in enumerate(stand_ins) if type(x) is Traced and at not in aliases
        }
        first = {at: x.value for at, x in arrays.items()}
        result = _run(captures.bound(function, stand_ins[len(leaves) :]), *rebuilt(call, stand_ins))
        captures.check_unchanged()
        written = [at for at, x in arrays.items() if x.value is not first[at]]
        if lost := [names[at] for at in written if at not in inputs.values]:
            raise refusal(f"a module cannot write to {lost[0]}: pass it as an argument")
        results, result = _results(
            result, arrays, [x[0] for x in captures.frozen], freedom.hides_arrays
        )
        results += [arrays[at].value for at in written]
        module = g.module({f"output{at}": x for at, x in enumerate(results)})
    donors = {inputs.values[x]: at for at, x in enumerate(written, len(results) - len(written))}
    pairs = zip(module.entry.inputs, g.arguments.values(), strict=True)
    ports = tuple(
        replace(port, size=inputs.sizes.get(x), donate=donors.get(x)) for port, x in pairs
    )
    module = replace(Module.of(replace(module.entry, inputs=ports)), weights=g.arrays or None)
    consulted = [at for at, x in inputs.values.items() if x in g.consulted]
    conditions = [*g.conditions.values()]
    return Trace(
        module,
        captures,
        [*inputs.values],
        written,
        consulted,
        inputs.types,
        conditions,
        g.minds_layout,
        result,
    )


def _results(
    result: Any, arguments: Mapping[int, Traced], frozen: Sequence[Any], passes_on: bool
) -> tuple[list[Value], Any]:
    """With `passes_on`, a returned argument or frozen array is no result of the module."""
    values: list[Value] = []
    outputs = {id(x): Output(at, "argument") for at, x in arguments.items() if passes_on}
    leaves = [x for x in leaves_of(result) if isinstance(x, Traced)]
    shared = [x.buffer for x in arguments.values()]

    def output(x: Any) -> Any:
        if not isinstance(x, Traced | np.ndarray) and (passes_on or not np.isscalar(x)):
            if any(True for _ in stand_ins_within(x)):
                raise refusal(f"a {type(x).__name__} cannot hold results: return a tuple or a dict")
            return x
        if passes_on and type(x) is np.ndarray and any(np.may_share_memory(x, y) for y in frozen):
            return x
        if id(x) not in outputs:
            array = asarray(x)
            others = (y.buffer for y in leaves if y is not x)
            is_view = array.views and any(array.buffer is each for each in (*shared, *others))
            kind = "number" if type(x) is Number else "scalar" if array.is_scalar else "array"
            outputs[id(x)] = Output(len(values), "view" if is_view else kind)
            values.append(array.value)
        return outputs[id(x)]

    return values, mapped(output, result)
