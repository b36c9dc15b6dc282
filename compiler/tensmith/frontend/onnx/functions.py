"""Finds the function body in an op's schema, which then stands in for an importer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensmith.frontend.lists import TensorList, patterns_in
from tensmith.frontend.source import Undecided
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value

from .node import Item
from .package import AttributeProto, FunctionProto, NodeProto, TensorProto, TypeProto
from .schema import Schema, schema_of
from .types import CODE_OF_ELEMENT

# These got their body in a later opset, which computes the same from the same attributes.
_LATER_BODIES = {
    **dict.fromkeys(("Elu", "HardSigmoid", "Selu"), 6),
    **dict.fromkeys(("LeakyRelu", "PRelu"), 16),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), 28),
}


def schema_with_body(op: str, schema: Schema) -> Schema | None:
    if schema.version < _LATER_BODIES.get(op, 0):
        schema = schema_of(op, "", _LATER_BODIES[op]) or schema
    native = schema.native
    has_body = native and (native.has_function or native.has_context_dependent_function)
    return schema if has_body else None


def resolved_node(node: NodeProto, attributes: Mapping[str, AttributeProto]) -> NodeProto:
    """A copy with these attributes, some of which a function's caller gave under other names."""
    copy = NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        copy.attribute.append(attribute)
        copy.attribute[-1].name = name
    return copy


def body_of(
    schema: Schema,
    node: NodeProto,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Item],
) -> FunctionProto:
    native = schema.native
    assert native is not None
    if native.has_function:
        data = native.get_function_with_opset_version(max(native.function_opset_versions))
    else:
        resolved = resolved_node(node, attributes)
        for position, input in enumerate(inputs):
            if input is None:  # a function may have passed on an input that it was not given
                resolved.input[position] = ""
        try:
            data = native.get_context_dependent_function_with_opset_version(
                max(native.context_dependent_function_opset_versions),
                resolved.SerializeToString(),
                [_type_proto(input).SerializeToString() for input in inputs],
            )
        except Exception as error:  # ONNX's C++ raises several types
            raise CompileError(f"ONNX cannot expand it: {error}") from None
    body = FunctionProto.FromString(data)
    if not body.node:
        shapes = (input.tensor.shape for input in inputs if isinstance(input, Value))
        if names := sizes.names_of(size for shape in shapes for size in shape):
            raise Undecided(names=names)  # some bodies are written only for numbers
        raise CompileError("ONNX has no function body for these attributes and inputs")
    return body


def _type_proto(value: Item) -> TypeProto:
    type = TypeProto()
    if isinstance(value, TensorList):
        codes = (CODE_OF_ELEMENT[pattern.element] for pattern in patterns_in(value))
        type.sequence_type.elem_type.tensor_type.elem_type = next(codes, TensorProto.FLOAT)
    elif isinstance(value, Value):
        type.tensor_type.elem_type = CODE_OF_ELEMENT[value.tensor.element]
        (shape := type.tensor_type.shape).SetInParent()  # a scalar has one too
        for size in value.tensor.shape:
            stated = {"dim_value": size} if isinstance(size, int) else {"dim_param": str(size)}
            shape.dim.add(**stated)
    return type
