"""ONNX Runtime without its optimizations, and the protos that it needs."""

import numpy as np
import onnxruntime
from onnx import AttributeProto, helper


class Refused(Exception):
    """ONNX Runtime does not run this, or its result is no measure."""


def session(model):
    """A function from the inputs, by name, to the list of results."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # It would share a buffer between two tensors whose sizes have the same names.
    options.enable_mem_reuse = options.enable_mem_pattern = False
    loaded = _attempt(onnxruntime.InferenceSession, model.SerializeToString(), options)
    names = [info.name for info in model.graph.input]
    return lambda inputs: _attempt(loaded.run, None, {name: inputs[name] for name in names})


def _attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:  # its errors have no common class
        raise Refused(str(error)) from None


def info_of(name, dtype, shape=None, is_sequence=False):
    make = helper.make_tensor_sequence_value_info if is_sequence else helper.make_tensor_value_info
    return make(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def model_of(nodes, inputs, outputs, opset):
    graph = helper.make_graph(nodes, "drawn", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def bodies_of(node):
    return [each.g for each in node.attribute if each.type == AttributeProto.GRAPH]


def reads_of(node):
    """The names that a node or its subgraphs take from the scope around it."""
    names = dict.fromkeys(filter(None, node.input))
    for body in bodies_of(node):
        own = {x.name for x in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        names.update({x: None for inner in body.node for x in reads_of(inner) if x not in own})
    return list(names)
