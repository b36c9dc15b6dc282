"""One ONNX node as its importer sees it, and the table of importers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tensmith.frontend.lists import TensorList
from tensmith_dialect.ir import Value

from .attributes import attribute_of
from .encodings import Encoded
from .package import FunctionProto, GraphProto, newest_opset, schemas

MICROSOFT = "com.microsoft"
# The oldest `onnx` that is supported knows this opset.
_STANDARD_OPSET = 23


@dataclass(frozen=True)
class Node:
    op: str
    version: int  # the opset in which the op last changed, as far as the model's opset knows
    attributes: Mapping[str, Any]  # with the schema's defaults
    outputs: Sequence[str]  # an optional output that nothing wants has no name
    run: Callable[[GraphProto, Sequence[Item]], Sequence[Item]]  # a subgraph, in its scope
    producer: str  # the tool that wrote the model
    call: Callable[[FunctionProto, Sequence[Item]], Sequence[Item]]

    def __getitem__(self, attribute: str) -> Any:
        """None for an attribute that has no value, or that this version of the op lacks."""
        return self.attributes.get(attribute)

    def pick(self, *attributes: str) -> dict[str, Any]:
        return {name: self[name] for name in attributes}

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def standard(
        self, op: str, /, *inputs: Value | None, results: int = 1, **attributes: Any
    ) -> list[Value]:
        """Builds one of ONNX's own ops. Attributes that are None keep their defaults."""
        ins, outs = [f"x{at}" for at in range(len(inputs))], [f"y{at}" for at in range(results)]
        is_old = schemas().has_schema(op, _STANDARD_OPSET)
        function = FunctionProto(name=op, input=ins, output=outs)
        function.opset_import.add(version=_STANDARD_OPSET if is_old else newest_opset())
        stated = [attribute_of(name, x) for name, x in attributes.items() if x is not None]
        function.node.add(op_type=op, input=ins, output=outs, attribute=stated)
        made = self.call(function, inputs)
        return [value for value in made if isinstance(value, Value)]


# What a name stands for. None is an input that is left out.
Item: TypeAlias = Value | Encoded | TensorList | None
Results: TypeAlias = Value | Encoded | TensorList | Sequence[Item]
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


@dataclass(frozen=True)
class Required:
    kind: object


# The ops that ONNX does not define, by domain and name: their importers and attributes.
DECLARED: dict[tuple[str, str], tuple[Importer, Mapping[str, object]]] = {}


def declares(*ops: str, **attributes: object) -> Callable[[_Function], _Function]:
    """Registers the importer of ops that ONNX has no schema for.

    They are in Microsoft's domain, or in ONNX's own if the name starts with `ai.onnx.`.
    An attribute is stated by its default, by its type if it has none, or as `Required(type)`. The
    inputs are the importer's parameters, and one whose annotation allows None may be left out.
    """

    def register(function: _Function) -> _Function:
        for op in ops:
            name = op.removeprefix("ai.onnx.")
            DECLARED[MICROSOFT if name == op else "", name] = function, attributes
        return function

    return register
