from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.microsoft.cases import grouped
from tests.frontend.onnx.microsoft.nodes import Weight, case
from tests.frontend.onnx.texts import assert_as_onnx_runtime, model, normal, onnx

pytest.importorskip("onnxruntime")

CAPSULE = "onnxruntime/cpu/onnx/session"
INVERSE = """(float[B, N, N] x) => (y) {
  shifted = Add(x, one)
  inverse = com.microsoft.Inverse(shifted)
  y = Relu(inverse)
}"""


def with_domains(graph, functions="", **initializers):
    source = model(graph, 21, functions, one=np.float32(1), **initializers)
    source.opset_import.extend(
        onnx.helper.make_opsetid(x, 1) for x in ("com.microsoft", "ai.onnx.ml")
    )
    return source


def falling_back(source, **options):
    return tensmith.compile(source, fallback="onnxruntime", **options)


def providers(program):
    return [launch["provider"] for launch in program.plan["launches"]]


def test_a_node_runs_between_generated_ones_and_shows_in_the_audit():
    program = falling_back(source := with_domains(INVERSE))
    for x in normal(2, 3, 3), normal(1, 5, 5):
        assert_as_onnx_runtime(source, program, x=x)
    assert providers(program) == ["generated", "onnxruntime", "generated"]
    assert program.plan["capsules"][CAPSULE]["trust"] == "external"
    assert [row["op"] for row in program.plan["groups"]] == ["add", "onnx", "relu"]
    assert program.plan["nodes"][1]["op"] == "foreign.onnx Inverse"


def test_it_is_opt_in_also_for_text_and_for_a_cached_import(tmp_path):
    onnx.save(source := with_domains(INVERSE), path := tmp_path / "inverse.onnx")
    program = falling_back(path)
    for fallback in "none", "reference":
        with pytest.raises(tensmith.CompileError, match='With fallback="onnxruntime"'):
            tensmith.compile(path, fallback=fallback, assurance="trusted")
    text = tensmith.parse(str(tensmith.run_passes(source, "dce", fallback="onnxruntime")))
    assert_as_onnx_runtime(source, falling_back(text), x=normal(1, 2, 2))
    with pytest.raises(tensmith.CompileError, match="needs the fallback 'onnxruntime'"):
        tensmith.compile(text)
    with pytest.raises(tensmith.CompileError, match="cannot be saved"):
        program.save(tmp_path / "inverse.tsm")
    for options, cause in ({"profile": "reproducible"}, "bits"), ({"device": "cuda-sim"}, "device"):
        with pytest.raises(tensmith.CompileError, match=f"{CAPSULE}: .*{cause}"):
            falling_back(source, **options)


def test_sizes_that_only_the_run_gives():
    graph = """(float[N] x) => (y, counts) {
      values, places, counts = com.microsoft.Unique(x)
      shape = Shape(values)
      ones = Expand(one, shape)
      y = Add(values, ones)
    }"""
    program = falling_back(source := with_domains(graph))
    calls = [np.arange(n, dtype=np.float32) % (n // 2) for n in range(2, 40)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y, _) in zip(calls, pool.map(program, calls), strict=True):
            np.testing.assert_array_equal(y, np.unique(x) + 1, strict=True)
    assert_as_onnx_runtime(source, program, x=calls[7])


def test_a_rank_that_nothing_states_and_a_mode_that_the_importer_lacks():
    graph = """(float[N, 2] x) => (y, z) {
      y = ai.onnx.ml.SVMRegressor<n_supports = 2, coefficients = [1.0, -2.0], rho = [0.5],
        support_vectors = [1.0, 0.0, 0.0, 1.0], kernel_type = "RBF",
        kernel_params = [0.5, 0.0, 3.0]>(x)
      p = Sigmoid(x)
      z = ai.onnx.ml.LinearRegressor<coefficients = [0.25, 0.5], post_transform = "PROBIT">(p)
    }"""
    source = with_domains(graph)
    assert_as_onnx_runtime(source, falling_back(source), x=normal(5, 2))


def test_a_rank_whose_trial_needs_room_for_a_window():
    graph = "(float[N, T] x) => (y) { y = com.microsoft.UnfoldTensor<size = 3, step = 2>(x) }"
    source = with_domains(graph)
    assert_as_onnx_runtime(source, falling_back(source), x=normal(2, 11))


def test_a_form_of_a_known_op_that_is_not_imported():
    cached, scales = grouped([12], 5, 7, cache=np.uint8), [Weight(np.float32([0.1]))] * 2
    halves = (x[..., :8].copy() for x in cached.inputs[3:5])
    cached.inputs = (*cached.inputs[:3], *halves, *cached.inputs[5:], *[None] * 5, *scales)
    cached.attributes |= {f"{x}_quant_type": "PER_TENSOR" for x in "kv"} | {"kv_cache_bit_width": 4}
    window = {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    for row in cached, case("ai.onnx.AveragePool", normal(1, 1, 4), **window, opset_=19):
        with pytest.raises(tensmith.CompileError, match='With fallback="onnxruntime"'):
            tensmith.compile(row.model())
        row.check("cpu", fallback="onnxruntime")
    with pytest.raises(tensmith.CompileError, match="no attribute 'later'; nor can ONNX Runtime"):
        falling_back(case("Gelu", normal(3), later=1).model())


def test_in_a_function_in_a_loop_and_with_a_subgraph_of_its_own():
    function = """<domain: "local", opset_import: ["": 21, "com.microsoft": 1]>
      Turned (a) => (b) { b = com.microsoft.Inverse(a) }"""
    graph = """(float[3, 3] x, int64 steps, bool flag) => (y, z) {
      y = Loop(steps, "", x)
      <body = b (int64 i, bool on, float[3, 3] a) => (bool go, float[3, 3] c) {
        go = Identity(on)
        more = Add(a, one)
        c = local.Turned(more)
      }>
      z = If(flag) <
        then_branch = yes () => (float[3, 3] read) {
          words = Cast<to = 8>(y)
          read = Cast<to = 1>(words)
        },
        else_branch = no () => (float[3, 3] same) { same = Identity(x) }>
    }"""
    source = with_domains(graph, function)
    inputs = {"x": normal(3, 3), "steps": np.array(3), "flag": np.array(True)}
    assert_as_onnx_runtime(source, falling_back(source), **inputs)


def test_what_onnx_runtime_refuses():
    with pytest.raises(tensmith.CompileError, match=r"nor can ONNX Runtime run it: .*Mystery"):
        falling_back(with_domains("(float[2] x) => (y) { y = local.Mystery(x) }"))
    with pytest.raises(tensmith.InputError, match=r"Unique: .*1D"):
        graph = "(float[2, 2] x) => (y) { y, places, counts = com.microsoft.Unique(x) }"
        falling_back(with_domains(graph))(normal(2, 2))
