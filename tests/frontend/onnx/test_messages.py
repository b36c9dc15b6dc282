"""What is read from ONNX's messages without its helpers agrees with them."""

import numpy as np
import pytest

import tensmith

onnx = pytest.importorskip("onnx", reason="needs onnx: pip install onnx")

from tensmith.frontend.onnx import translate  # noqa: E402
from tensmith.frontend.onnx.attributes import attribute_of, attribute_value  # noqa: E402
from tensmith.frontend.onnx.tensors import decode  # noqa: E402
from tensmith.frontend.onnx.types import ELEMENT_OF_CODE  # noqa: E402


@pytest.mark.parametrize(("code", "element"), ELEMENT_OF_CODE.items(), ids=str)
def test_a_tensor_that_lists_its_numbers(code, element):
    ends = (-1.5, np.inf) if element.is_float else element.limits
    array = np.array([[*ends], [0, 1]], element.dtype)
    tensor = onnx.helper.make_tensor("t", code, array.shape, array.ravel())
    assert not tensor.HasField("raw_data")
    read = decode(tensor)
    assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())
    tensor.dims[0] = 3
    with pytest.raises(tensmith.CompileError, match="the tensor 't' is no tensor<3x2x"):
        decode(tensor)


@pytest.mark.parametrize("value", [0, -3, 0.5, "", "äb", [1, 2], (0.5, 1), ["a", "b"]], ids=repr)
def test_an_attribute(value):
    assert attribute_of("a", value) == onnx.helper.make_attribute("a", value)
    listed = list(value) if isinstance(value, tuple) else value
    assert attribute_value(attribute_of("a", value)) == listed


def test_repeated_arithmetic_on_shapes_is_evaluated_once(monkeypatch):
    model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    main (float[N, M] x) => (int64[2, 1] a, int64[2, 1] b, int64[1, 2] c, int64[2] d, int64[2] e) {
      one = Constant<value_ints = [1]>()  zero = Constant<value_ints = [0]>()
      s = Shape(x)  t = Shape(x)
      a = Unsqueeze(s, one)  b = Unsqueeze(t, one)  c = Unsqueeze(t, zero)
      d = ReduceSum<keepdims = 0>(a, one)  kept = ReduceSum<keepdims = 1>(a, one)
      e = Squeeze(kept, one)
    }""")
    seen, results = [], translate.Translation._results
    monkeypatch.setattr(
        translate.Translation,
        "_results",
        lambda self, scope, node: seen.append(node.output[0]) or results(self, scope, node),
    )
    found = tensmith.interpret(model, {"x": np.ones((3, 5), "f")})
    assert [x.tolist() for x in found] == [[[3], [5]], [[3], [5]], [[3, 5]], [3, 5], [3, 5]]
    assert "b" not in seen and {"a", "c", "d", "kept"} <= set(seen)
