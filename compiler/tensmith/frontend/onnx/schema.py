"""The inputs and attributes that an op may have, as ONNX or else its importer states them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensmith.frontend.source import Unsupported
from tensmith_dialect.errors import CompileError, counted

from .attributes import attribute_of
from .node import DECLARED, Importer, Item, Required
from .package import AttributeProto, schemas

_KINDS: Mapping[object, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    list[int]: AttributeProto.INTS,
    list[float]: AttributeProto.FLOATS,
    list[str]: AttributeProto.STRINGS,
}


@dataclass(frozen=True)
class Schema:
    """What is said of an op in one opset. Reading it from ONNX's C++ object is slow."""

    version: int
    kinds: Mapping[str, int]
    defaults: Mapping[str, AttributeProto]
    required: Collection[str]
    optional: Sequence[bool]  # for each input; the last stands for all that follow
    input_counts: range
    native: Any = None  # ONNX's OpSchema, which may have a function body
    importer: Importer | None = None  # of an op that ONNX does not define

    @classmethod
    def of(cls, native: Any) -> Schema:
        attributes, single = native.attributes, schemas().OpSchema.FormalParameterOption.Single
        defaults = {n: AttributeProto.FromString(x._default_value) for n, x in attributes.items()}
        return cls(
            native.since_version,
            {name: int(attribute.type) for name, attribute in attributes.items()},
            {name: default for name, default in defaults.items() if default.type},
            {name for name, attribute in attributes.items() if attribute.required},
            [x.option != single for x in native.inputs],
            range(native.min_input, native.max_input + 1),
            native,
        )

    def check(self, inputs: Sequence[Item], given: Mapping[str, AttributeProto]) -> None:
        # ONNX Runtime adds inputs and attributes to its ops without a new opset.
        unknown = CompileError if self.native else Unsupported
        if len(inputs) not in self.input_counts:
            raise unknown(f"it cannot take {counted(len(inputs), 'input')}")
        for position, input in enumerate(inputs):
            if input is None and not self.optional[min(position, len(self.optional) - 1)]:
                raise CompileError(f"its input {position} cannot be left out")
        for name, attribute in given.items():
            if name not in self.kinds:
                raise unknown(f"in this opset it has no attribute '{name}'")
            if attribute.type != self.kinds[name]:
                raise CompileError(f"its attribute '{name}' has the wrong type")
        if missing := {*self.required} - given.keys():
            raise CompileError(f"it lacks the attribute '{min(missing)}'")


def _declared_schema(importer: Importer, attributes: Mapping[str, object]) -> Schema:
    inputs = [*inspect.signature(importer).parameters.values()][2:]
    named = [x for x in inputs if x.kind is not x.VAR_POSITIONAL]
    least, most = sum(x.default is x.empty for x in named), len(named) if named == inputs else 2**31
    required = {name: x.kind for name, x in attributes.items() if isinstance(x, Required)}
    defaults = {
        name: attribute_of(name, x)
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
    if schemas().has_schema(op, opset, domain):
        return Schema.of(schemas().get_schema(op, opset, domain))
    from . import microsoft  # noqa: F401  # late: it fills DECLARED, which most models do without

    return _declared_schema(*DECLARED[domain, op]) if (domain, op) in DECLARED else None
