import ml_dtypes
import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tests.frontend.onnx.texts import model, normal, onnx

from tensmith.frontend.onnx.types import ENCODING_OF_CODE, SmallFloat  # isort: skip

KNOWN = {
    code: encoding
    for code, encoding in ENCODING_OF_CODE.items()
    if code in onnx.TensorProto.DataType.values()
}
OPSET = onnx.defs.onnx_opset_version()


def every(encoding):
    return np.arange(2**encoding.bits, dtype=np.uint8).view(getattr(ml_dtypes, encoding.name))


def assert_same(ours, theirs):
    """Also in the sign of 0."""
    assert ours.dtype == theirs.dtype
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    np.testing.assert_array_equal(ours, theirs, strict=True)
    np.testing.assert_array_equal(*(np.signbit(x[x == 0]) for x in (ours, theirs)))


@pytest.mark.parametrize("code", KNOWN, ids=lambda code: KNOWN[code].name)
def test_every_code_is_stored_decoded_and_encoded(code):
    stored = np.resize(every(KNOWN[code]), (7, 3, 13))
    graph = f"""(float[7, 3, 13] x) => (float[7, 3, 13] y, z) {{
      y = Cast<to = 1>(w)
      z = Cast<to = {code}, saturate = 0>(x)
    }}"""
    y, z = tensmith.compile(model(graph, OPSET, w=stored))(stored.astype(np.float32))
    assert_same(y, stored.astype(np.float32))
    assert_same(z, stored)


@pytest.mark.parametrize("code", [c for c, x in KNOWN.items() if isinstance(x, SmallFloat)])
def test_a_float_rounds_once_to_the_nearest_even(code):
    numbers = every(KNOWN[code])
    wide = np.unique(numbers.astype(np.float64))
    wide = wide[np.isfinite(wide)]
    ends = wide[-1] + (wide[-1] - wide[-2]) * np.array([0.49, 0.5, 0.51, 1e30, np.inf])
    ties = (wide[1:] + wide[:-1]) / 2
    x = np.concatenate([ties, ends, -ends, [-0.0, -1e-40]]).astype(np.float32)
    graph = f"""(float[N] x, double[M] above) => (loose, tight, up) {{
      loose = Cast<to = {code}, saturate = 0>(x)
      tight = Cast<to = {code}>(x)
      up = Cast<to = {code}>(above)
    }}"""
    loose, tight, up = tensmith.compile(model(graph, OPSET))(x, np.nextafter(ties, np.inf))
    with np.errstate(all="ignore"):
        assert_same(loose, x.astype(numbers.dtype))
    assert_same(tight, x.clip(wide[0], wide[-1]).astype(np.float32).astype(numbers.dtype))
    np.testing.assert_array_equal(up.astype(np.float64), wide[1:])


def test_arguments_and_results_are_ml_dtypes_everywhere(tmp_path):
    graph = """(int4[N, 2] x, float8e4m3fn[N] f) => (int4[2, M] y, bool[N] lost) {
      turned = Transpose(x)
      y = Pad(turned, pads)
      lost = IsNaN(f)
    }"""
    source = model(graph, pads=[0, 1, 0, 0])
    program = tensmith.compile(source)
    program.save(tmp_path / "moves.tsm")
    x = np.array([[-8, 7], [1, -1]], ml_dtypes.int4)
    f = np.array([np.nan, 448], ml_dtypes.float8_e4m3fn)
    text = tensmith.parse(str(tensmith.load(source)))
    np.save(tmp_path / "x.npy", x)
    for y, lost in (
        program(np.load(tmp_path / "x.npy"), f),
        program(x, f),
        tensmith_runtime.load(tmp_path / "moves.tsm")(np.asfortranarray(x), f),
        tensmith.compile(source, device="cuda-sim")(x, f),
        tensmith.interpret(text, {"x": x, "f": f}),
    ):
        assert_same(y, np.array([[0, -8, 1], [0, 7, -1]], ml_dtypes.int4))
        assert lost.tolist() == [True, False]
    with pytest.raises(tensmith.InputError, match=r"'x' of ml_dtypes.int4: .* array of uint8"):
        program(x.view(np.uint8), f)


def test_a_weight_of_four_bits_stays_packed(tmp_path):
    w = np.random.default_rng(0).integers(-8, 8, (127, 96)).astype(ml_dtypes.int4)
    zero, scale = w[:4], normal(4, 96)
    graph = """(float[N, 127] x) => (y) {
      weight = DequantizeLinear<axis = 0, block_size = 32>(w, scale, zero)
      y = MatMul(x, weight)
    }"""
    onnx.save(model(graph, w=w, zero=zero, scale=scale), tmp_path / "four.onnx")
    program = tensmith.compile(tmp_path / "four.onnx")
    assert sum(x.nbytes for x in program.executable.constants) < 0.6 * w.size + scale.nbytes
    block = np.arange(127) // 32
    weight = (w.astype(float) - zero.astype(float)[block]) * scale[block]
    for x in normal(1, 127), normal(20, 127):
        np.testing.assert_allclose(program(x), x @ weight, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, x)", "it takes no int4: cast that first"),
        ("y = DequantizeLinear(x, one, byte)", "its zero point must have the type"),
    ],
)
def test_what_is_refused(nodes, message):
    source = model(f"(int4[2] x) => (y) {{ {nodes} }}", one=np.float32(1), byte=np.int8(0))
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.compile(source)


@pytest.mark.parametrize(
    ("argument", "message"),
    [('ui8> {graph.encoding = "int3"}', "int3"), ('f32> {graph.encoding = "int4"}', "of ui8")],
)
def test_an_encoding_is_a_known_one_of_bytes(argument, message):
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.parse(f"func.func @main(%x: tensor<{argument}) {{ return }}")
