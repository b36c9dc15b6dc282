"""One ONNX node as its importer sees it, and the table of importers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, helper
from onnx.defs import OpSchema

from tensmith.frontend.forms import Passed
from tensmith.frontend.lists import TensorList
from tensmith_dialect.errors import CompileError, counted
from tensmith_dialect.ir import Value

from .encodings import Encoded

MICROSOFT = "com.microsoft"
# The oldest `onnx` that is supported knows this opset.
_STANDARD_OPSET = 23


@dataclass(frozen=True)
class Node:
    op: str
    version: int  # the opset in which the op last changed, as far as the model's opset knows
    attributes: Mapping[str, Any]  # with the schema's defaults
    outputs: Sequence[str]  # an optional output that nothing wants has no name
    run: Callable[[GraphProto, Sequence[Passed]], Sequence[Passed]]  # a subgraph, in its scope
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
        is_old = onnx.defs.has(op, _STANDARD_OPSET)
        opset = helper.make_opsetid(
            "", _STANDARD_OPSET if is_old else onnx.defs.onnx_opset_version()
        )
        node = helper.make_node(op, ins, outs, **attributes)
        made = self.call(helper.make_function("", op, ins, outs, [node], [opset]), inputs)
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
class Schema:
    """What is said of an op in one opset. Reading it from ONNX's C++ object is slow."""

    version: int
    kinds: Mapping[str, int]
    defaults: Mapping[str, AttributeProto]
    required: Collection[str]
    optional: Sequence[bool]  # for each input; the last stands for all that follow
    input_counts: range
    native: OpSchema | None = None  # ONNX's, which may have a function body
    importer: Importer | None = None  # of an op that ONNX does not define

    @classmethod
    def of(cls, native: OpSchema) -> Schema:
        attributes = native.attributes
        return cls(
            native.since_version,
            {name: int(attribute.type) for name, attribute in attributes.items()},
            {name: x.default_value for name, x in attributes.items() if x.default_value.type},
            {name for name, attribute in attributes.items() if attribute.required},
            [x.option != OpSchema.FormalParameterOption.Single for x in native.inputs],
            range(native.min_input, native.max_input + 1),
            native,
        )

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
        if missing := {*self.required} - given.keys():
            raise CompileError(f"it lacks the attribute '{min(missing)}'")


@dataclass(frozen=True)
class Required:
    kind: object


_KINDS: Mapping[object, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    list[int]: AttributeProto.INTS,
    list[float]: AttributeProto.FLOATS,
    list[str]: AttributeProto.STRINGS,
}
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


def _declared_schema(importer: Importer, attributes: Mapping[str, object]) -> Schema:
    inputs = [*inspect.signature(importer).parameters.values()][2:]
    named = [x for x in inputs if x.kind is not x.VAR_POSITIONAL]
    least, most = sum(x.default is x.empty for x in named), len(named) if named == inputs else 2**31
    required = {name: x.kind for name, x in attributes.items() if isinstance(x, Required)}
    defaults = {
        name: helper.make_attribute(name, x)
        for name, x in attributes.items()
        if isinstance(x, int | float | str)
    }
    kinds = {
        name: defaults[name].type if name in defaults else _KINDS[required.get(name, x)]
        for name, x in attributes.items()
    }
    optional = ["None" in str(x.annotation) for x in inputs]
    return Schema(1, kinds, defaults, required, optional, range(least, most + 1), None, importer)


@functools.cache
def schema_of(op: str, domain: str, opset: int) -> Schema | None:
    if onnx.defs.has(op, opset, domain):
        return Schema.of(onnx.defs.get_schema(op, opset, domain))
    return _declared_schema(*DECLARED[domain, op]) if (domain, op) in DECLARED else None


def attribute_value(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
