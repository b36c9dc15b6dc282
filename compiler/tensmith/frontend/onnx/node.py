"""One ONNX node as its importer sees it, and the table of importers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import onnx
from onnx import AttributeProto, GraphProto
from onnx.defs import OpSchema

from tensmith_dialect.errors import CompileError, counted
from tensmith_dialect.ir import Value


@dataclass(frozen=True)
class Node:
    op: str
    version: int  # the opset in which the op last changed, as far as the model's opset knows
    attributes: Mapping[str, Any]  # with the schema's defaults
    outputs: Sequence[str]  # an optional output that nothing wants has no name
    run: Callable[[GraphProto, Sequence[Value]], Sequence[Value]]  # a subgraph, in its scope
    producer: str  # the tool that wrote the model

    def __getitem__(self, attribute: str) -> Any:
        """None for an attribute that has no value, or that this version of the op lacks."""
        return self.attributes.get(attribute)

    def pick(self, *attributes: str) -> dict[str, Any]:
        return {name: self[name] for name in attributes}

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


@dataclass(frozen=True)
class Tensors:
    """An ONNX sequence, whose length is known at import."""

    items: tuple[Value, ...]


Item: TypeAlias = Value | Tensors | None  # what a name stands for; None for an input left out
Results: TypeAlias = Value | Tensors | Sequence[Value | None]
# (graph, node, *inputs). An input that is left out is None. To give None is to leave the node to
# the function body in its schema.
Importer: TypeAlias = Callable[..., Results | None]
IMPORTERS: dict[str, Importer] = {}
_Function = TypeVar("_Function", bound=Importer)


def imports(*ops: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        IMPORTERS.update(dict.fromkeys(ops, function))
        return function

    return register


class Schema:
    """What ONNX says of an op in one opset. Reading it from the C++ object is slow."""

    def __init__(self, native: OpSchema) -> None:
        self.native, self.version, attributes = native, native.since_version, native.attributes
        self.kinds = {name: int(attribute.type) for name, attribute in attributes.items()}
        self.defaults = {n: x.default_value for n, x in attributes.items() if x.default_value.type}
        self.required = {name for name, attribute in attributes.items() if attribute.required}
        # For each input. The last stands for all that follow.
        self.optional = [x.option != OpSchema.FormalParameterOption.Single for x in native.inputs]
        self.input_counts = range(native.min_input, native.max_input + 1)

    def check(self, inputs: Sequence[Item], given: Mapping[str, AttributeProto]) -> None:
        if len(inputs) not in self.input_counts:
            raise CompileError(f"it cannot take {counted(len(inputs), 'input')}")
        for position, input in enumerate(inputs):
            if input is None and not self.optional[min(position, len(self.optional) - 1)]:
                raise CompileError(f"its input {position} cannot be left out")
        for name, attribute in given.items():
            if name not in self.kinds:
                raise CompileError(f"in this opset it has no attribute '{name}'")
            if attribute.type != self.kinds[name]:
                raise CompileError(f"its attribute '{name}' has the wrong type")
        if missing := self.required - given.keys():
            raise CompileError(f"it lacks the attribute '{min(missing)}'")


@functools.cache
def schema_of(op: str, domain: str, opset: int) -> Schema | None:
    is_defined = onnx.defs.has(op, opset, domain)
    return Schema(onnx.defs.get_schema(op, opset, domain)) if is_defined else None


def attribute_value(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
