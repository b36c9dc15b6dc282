"""What ONNX Runtime's optimizer and quantizers make of a model gives ONNX Runtime's results."""

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import model, normal, onnx, onnx_runtime

runtime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")

_GRAPH = """(float[N, 3, 8, 8] x) => (float[N, 32] y) {
    convolved = Conv<pads = [1, 1, 1, 1]>(x, filters)
    a = LeakyRelu(convolved)
    gate = Sigmoid(a)
    b = Mul(a, gate)
    joined = Concat<axis = 1>(a, b)
    pooled = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(joined)
    flat = Flatten(pooled)
    product = Gemm(flat, w, bias)
    rows = Relu(product)
    again = MatMul(rows, v)
    total = Add(again, rows)
    y = Softmax(total)
}"""
X = normal(4, 3, 8, 8)


def extended(source, path):
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path
    runtime.InferenceSession(source, options)


def static(source, path):
    class Reader(quantization.CalibrationDataReader):
        calls = iter([{"x": X}])

        def get_next(self):
            return next(self.calls, None)

    settings = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    form = quantization.QuantFormat.QOperator
    quantization.quantize_static(source, path, Reader(), form, **settings)


def dynamic(source, path):
    quantization.quantize_dynamic(source, path, ["MatMul"], reduce_range=True)
    extended(path, path)


@pytest.mark.parametrize(
    ("tool", "ops", "tolerance"),
    [
        (extended, "FusedConv FusedGemm QuickGelu", 1e-5),
        (static, "QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearSoftmax", 2e-2),
        (dynamic, "DynamicQuantizeMatMul", 2e-2),
    ],
)
def test_a_model_after(tool, ops, tolerance, tmp_path):
    source, path = str(tmp_path / "plain.onnx"), str(tmp_path / "changed.onnx")
    weights = {"filters": (4, 3, 3, 3), "w": (32, 32), "v": (32, 32), "bias": (32,)}
    onnx.save(model(_GRAPH, 17, **{n: normal(*x) / 4 for n, x in weights.items()}), source)
    tool(source, path)
    assert {*ops.split()} <= {node.op_type for node in onnx.load(path).graph.node if node.domain}
    ours, (theirs,) = tensmith.interpret(path, {"x": X}), onnx_runtime(path)(x=X)
    assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)
