"""Leaves a node to ONNX Runtime, as a model of its own inside a `foreign.onnx`."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tensmith.capsules.providers import onnx_runtime
from tensmith.frontend.graph import SMALL, Graph
from tensmith.frontend.symbolic import is_symbolic
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value, fresh_name
from tensmith_dialect.ops.foreign import ONNX
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, Array, DType, TensorType

from .model import Model
from .node import Item
from .order import reads_of
from .types import CODE_OF_ELEMENT, element_coded

# The least whose initializers need not be inputs, and the newest that ONNX Runtime 1.18 reads.
_IR_VERSIONS = (4, 10)
# For every symbolic size. The index 1 fits the first, and most windows fit the second.
_TRIAL_SIZES = (2, 32)


def through_onnx_runtime(
    g: Graph, model: Model, node: NodeProto, opsets: Mapping[str, int], value: Callable[[str], Item]
) -> list[Value | None]:
    """The node's outputs. It takes `node` over. `value` gives what a name stands for."""
    if reason := onnx_runtime.unavailable():
        raise CompileError(reason)
    operands, literals = dict[str, Value](), dict[str, Array]()
    for name in dict.fromkeys(filter(None, reads_of(node))):
        if (x := value(name)) is None:  # a function has passed on an input that it was not given
            node.input[:] = ["" if each == name else each for each in node.input]
            continue
        if not isinstance(x, Value) or x.tensor.element.name not in onnx_runtime.CAPSULE.elements:
            raise CompileError(f"its input '{name}' is no tensor that NumPy has a type for")
        if x in g.known and not is_symbolic(g.known[x]) and g.known[x].size <= SMALL:
            literals[name] = g.known[x]  # it may decide a shape
        else:
            operands[name] = x
    alone = _alone(g, model, node, opsets, operands, literals)
    named = {str(size): size for x in operands.values() for size in x.tensor.shape}
    types = [*_result_types(alone, model, operands)]
    stated = {"op": node.op_type, "model": base64.b64encode(alone.SerializeToString()).decode()}
    inputs = [*operands.values()]
    axes: list[Size | None] = [
        named.get(size) if isinstance(size, str) else size for _, shape in types for size in shape
    ]
    if None in axes:
        vector = [TensorType((1 + len(axes),), I64)]
        shapes = g.create(ONNX, inputs, {**stated, "gives": "shapes"}, vector).result
        for at in (at for at, size in enumerate(axes) if size is None):
            axes[at] = g.counted(g.shaped(g.part(shapes, 0, at + 1, at + 2), ()))
        inputs, stated = [*inputs, shapes], {**stated, "gives": "kept"}
    known = (size for size in axes if size is not None)
    declared = [TensorType(tuple(next(known) for _ in shape), element) for element, shape in types]
    results = iter(g.create(ONNX, inputs, stated, declared).results)
    return [next(results) if name else None for name in node.output]


def _alone(
    g: Graph,
    model: Model,
    node: NodeProto,
    opsets: Mapping[str, int],
    operands: Mapping[str, Value],
    literals: Mapping[str, Array],
) -> ModelProto:
    for tensor in _tensors_in(node):
        if tensor.name in model.weights and tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = g.weights[tensor.name].tobytes()
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]
    inputs = [
        helper.make_tensor_value_info(
            name,
            CODE_OF_ELEMENT[x.tensor.element],
            [size if isinstance(size, int) else str(size) for size in x.tensor.shape],
        )
        for name, x in operands.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    tensors = [numpy_helper.from_array(array, name) for name, array in literals.items()]
    return helper.make_model(
        helper.make_graph([node], node.op_type, inputs, outputs, tensors),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        ir_version=min(max(model.proto.ir_version, _IR_VERSIONS[0]), _IR_VERSIONS[1]),
    )


def _tensors_in(node: NodeProto) -> Iterator[TensorProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.TENSOR:
            yield attribute.t
        for inner in attribute.g.node:
            yield from _tensors_in(inner)


def _session(model: ModelProto) -> Any:
    try:
        return onnx_runtime.new_session(model.SerializeToString())
    except Exception as error:  # it has error types of its own
        raise CompileError(str(error).partition("\n")[0]) from None


def _result_types(
    alone: ModelProto, model: Model, operands: Mapping[str, Value]
) -> Iterator[tuple[DType, Sequence[int | str | None]]]:
    """As ONNX Runtime infers them. It shows an unknown rank as 0, so a Shape tells them apart."""
    session, asked = _session(alone), ModelProto.FromString(alone.SerializeToString())
    outputs = session.get_outputs()
    for at, output in enumerate(outputs):
        if not output.type.startswith("tensor("):
            raise CompileError(f"its output '{output.name}' is a {output.type}, and no tensor")
        name = fresh_name(f"shape{at}", reads_of(alone.graph.node[0]), alone.graph.node[0].output)
        asked.graph.node.append(helper.make_node("Shape", [output.name], [name]))
        asked.graph.output.append(helper.make_empty_tensor_value_info(name))
    if not any(entry.domain == "" for entry in asked.opset_import):
        asked.opset_import.append(helper.make_opsetid("", 13))
    is_ranked = all(output.shape for output in outputs)
    ranks = outputs if is_ranked else _session(asked).get_outputs()[len(outputs) :]
    for at, (output, rank) in enumerate(zip(outputs, ranks, strict=True)):
        element = element_coded(TensorProto.DataType.Value(output.type[7:-1].upper()))
        if output.shape or rank.shape == [0]:
            yield element, output.shape
        else:
            yield element, [None] * _rank(session, at, model, operands)


def _rank(session: Any, output: int, model: Model, operands: Mapping[str, Value]) -> int:
    """That which the model states, or else that of a trial on ones. Each call checks it."""
    name, graph = session.get_outputs()[output].name, model.proto.graph
    for info in (*graph.value_info, *graph.output):
        if info.name == name and info.type.tensor_type.HasField("shape"):
            return len(info.type.tensor_type.shape.dim)
    names = sizes.names_of(size for x in operands.values() for size in x.tensor.shape)
    for example in (dict.fromkeys(names, size) for size in _TRIAL_SIZES):
        with contextlib.suppress(Exception):  # ONNX Runtime's own
            ones = {
                input: np.ones(x.tensor.concrete_shape(example), x.tensor.element.dtype)
                for input, x in operands.items()
            }
            return int(session.run([name], ones)[0].ndim)
    raise CompileError(f"nothing gives the rank of '{name}': state it in the model's value_info")
