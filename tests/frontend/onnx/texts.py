"""Small models, from ONNX's text syntax. Importing this skips a test file without `onnx`."""

import numpy as np
import pytest

import tensmith

onnx = pytest.importorskip("onnx")


def model(graph, opset=23, functions="", **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    parsed = onnx.parser.parse_model(f"{header} main {graph} {functions}")
    tensors = (onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in initializers.items())
    parsed.graph.initializer.extend(tensors)
    return parsed


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def ops_in(source):
    """The names of the imported ops that compute something."""
    names = (op.name.removeprefix("graph.") for op in tensmith.load(source).entry.body.ops[:-1])
    return [name for name in names if name not in ("constant", "parameter", "require")]


def onnx_runtime(source):
    """A function from the inputs, by name, to the list of results."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = runtime.InferenceSession(
        source if isinstance(source, str) else source.SerializeToString(), options
    )
    return lambda **inputs: session.run(None, inputs)


def assert_as_onnx_runtime(source, program, /, **inputs):
    results = program(**inputs)
    results = results if isinstance(results, tuple) else (results,)
    for ours, theirs in zip(results, onnx_runtime(source)(**inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)
