"""Sequences and optionals as a model's inputs and outputs, which a caller sees as lists and None.

A compiled program has only tensors. So an input becomes a tensor for each item, and the model is
compiled again for other lengths. An output becomes two tensors: its data, and how to cut that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.lists import Flat, Ragged, Stacked, Tensors
from tensmith.options import Options
from tensmith.weights.named import merged
from tensmith_dialect.errors import CompileError, InputError
from tensmith_dialect.ir import Value, fresh_name
from tensmith_dialect.types import F32, Array, TensorType
from tensmith_runtime import Executable, Program

from .model import Model
from .node import Item
from .package import TypeProto, ValueInfoProto
from .types import is_structured, leaf_of

# The first number of an output's layout. Any other is the axis along which its items are joined.
_ABSENT, _TENSOR, _STACKED, _FLAT = range(-4, 0)
_MAX_PROGRAMS = 16
# For each input that is no plain tensor: its length, or None if it is absent.
_Lengths = tuple[tuple[str, int | None], ...]


def as_tensors(g: Graph, x: Item) -> tuple[Value, Value]:
    """An output's data, and its layout."""
    match x:
        case Value():
            return x, g.vector((_TENSOR,))
        case Stacked(whole):
            return whole, g.vector((_STACKED,))
        case Ragged(whole, ends, axis):
            return whole, g.concat(g.vector((axis,)), ends, axis=0)
        case Flat(vectors, table, pattern):
            rows = g.pad(table, len(pattern.shape), axes=[1], pads=[1, 0])
            layout = g.concat(g.vector((_FLAT,)), g.shaped(rows, (rows.tensor.count,)), axis=0)
            return vectors.whole, layout
        case Tensors(items) if items:
            flat = g.concat(*(g.shaped(item, (item.tensor.count,)) for item in items), axis=0)
            shapes = (size for item in items for size in (item.tensor.rank, *item.tensor.shape))
            return flat, g.vector((_FLAT, *shapes))
        case Tensors() | None:
            return g.filled(0, TensorType((0,), F32)), g.vector((_FLAT if x else _ABSENT,))
    raise CompileError(f"an optional of {x.encoding.name} is not supported")


def _cut(data: Any, layout: Any) -> Any:
    data, layout = (x if isinstance(x, np.ndarray) else x.numpy() for x in (data, layout))
    form, *numbers = layout.tolist()
    if form in (_ABSENT, _TENSOR):
        return data if form == _TENSOR else None
    if form == _STACKED:
        return [data[at, ...] for at in range(len(data))]
    if form != _FLAT:
        return [np.ascontiguousarray(item) for item in np.split(data, numbers, form)[:-1]]
    items: list[Array] = []
    while numbers:
        shape, numbers = numbers[1 : 1 + numbers[0]], numbers[1 + numbers[0] :]
        item, data = np.split(data, [math.prod(shape)])
        items.append(item.reshape(shape))
    return items


def _is_sequence(type: TypeProto) -> bool:
    inner = type.optional_type.elem_type if type.HasField("optional_type") else type
    return bool(inner.HasField("sequence_type"))


class StructuredProgram(Program):
    def __init__(
        self, model: Model, options: Options, compile: Callable[[Model, Options], Program]
    ) -> None:
        self._model, self._compile, constants = model, compile, merged([options.constants])
        self._options = replace(options, constants=constants)
        self._structured = {n: x.type for n, x in model.input_infos.items() if is_structured(x)}
        self._compiled = functools.lru_cache(_MAX_PROGRAMS)(self._compile_for)
        self._newest: Program | None = None
        if self._structured:  # the caller may change them before the first call
            model.weights.keep(model.weights)
            constants.keep(constants)
        else:
            self._compiled(())

    def __repr__(self) -> str:
        return f"<tensmith.Program for {self._model.name}, with sequences or optionals>"

    def __getattr__(self, name: str) -> Any:
        """Such as `timing`. They are those of the newest program on tensors."""
        if name.startswith("_") or self._newest is None:
            raise AttributeError(name)
        return getattr(self._newest, name)

    @property
    def executable(self) -> Executable:  # type: ignore[override]
        raise CompileError(
            f"{self._model.name} takes or gives sequences or optionals, and only the calls of a "
            "compiled program can do that"
        )

    @property
    def plan(self) -> Mapping[str, Any]:
        return (self._newest or self.executable).plan

    def _items(self, name: str, length: int) -> list[str]:
        if not _is_sequence(self._structured[name]):
            return [name]
        return [fresh_name(f"{name}[{at}]", self._model.input_infos) for at in range(length)]

    def _compile_for(self, lengths: _Lengths) -> Program:
        infos, lists = dict(self._model.input_infos), dict[str, Sequence[str] | None]()
        for name, length in lengths:
            leaf, items = leaf_of(infos.pop(name).type), self._items(name, length or 0)
            if length is None or _is_sequence(self._structured[name]):
                lists[name] = None if length is None else items
            for item in items if length else ():
                infos[item] = info = ValueInfoProto(name=item, type=leaf)
                for size in info.type.tensor_type.shape.dim if name in lists else ():
                    size.ClearField("dim_param")  # the items may differ
        self._newest = self._compile(self._model.taking(infos, lists), self._options)
        return self._newest

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        names = [name for name in self._model.input_infos if name not in self._model.initializers]
        if len(positional) > len(names) or not named.keys().isdisjoint(names[: len(positional)]):
            raise InputError(f"the program takes each of these once: {', '.join(names)}")
        return self.run({**dict(zip(names, positional, strict=False)), **named})

    def run(self, inputs: Mapping[str, Any], out: Any = None) -> Any:
        if not isinstance(inputs, Mapping):
            raise InputError(f"expected a mapping of names to arrays, not {type(inputs).__name__}")
        if out is not None:
            raise InputError("a program with sequences or optionals takes no out")
        tensors, lengths = dict(inputs), list[tuple[str, int | None]]()
        for name, stated in self._structured.items():
            if (given := tensors.pop(name, None)) is None and stated.HasField("optional_type"):
                lengths.append((name, None))
                continue
            items = given if _is_sequence(stated) else [given]
            if not isinstance(items, list | tuple):
                raise InputError(f"argument '{name}' is a sequence, so it must be a list of arrays")
            lengths.append((name, len(items)))
            tensors.update(zip(self._items(name, len(items)), items, strict=True))
        try:
            program = self._compiled(tuple(lengths))
        except CompileError as error:
            raise InputError(error.message, error.location, error.notes) from error
        returned = program.run(tensors)
        flat = iter(returned if isinstance(returned, tuple) else (returned,))
        infos = self._model.output_infos.values()
        results = [_cut(next(flat), next(flat)) if is_structured(x) else next(flat) for x in infos]
        return results[0] if len(results) == 1 else tuple(results)
