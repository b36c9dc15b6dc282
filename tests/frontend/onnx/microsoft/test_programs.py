"""What the compiled programs hold in memory, and that one of them serves every call."""

import pickle

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.microsoft.cases import rotary_tables
from tests.frontend.onnx.microsoft.nodes import (
    B,
    S,
    Weight,
    assert_near,
    case,
    floats,
    integers,
    steps,
    weights,
)
from tests.frontend.onnx.texts import model, onnx, onnx_runtime


def decoder(attributes="", sinks=False):
    """Attention as the language-model builder writes it. The mask gives the lengths."""
    cosines, sines = (table.array for table in rotary_tables(8))
    past = "float[B, 2, P, 16] k, float[B, 2, P, 16] v"
    graph = f"""(float[B, S, 160] x, int64[B, T] mask, {past}) => (y, next_k, next_v) {{
        lengths = ReduceSum<keepdims = 0>(mask, axes)
        before = Sub(lengths, one)
        last = Cast<to = 6>(before)
        shape = Shape(mask)
        columns = Gather(shape, one)
        total = Cast<to = 6>(columns)
        y, next_k, next_v = com.microsoft.GroupQueryAttention
            <num_heads = 6, kv_num_heads = 2, do_rotary = 1 {attributes}>
            (x, "", "", k, v, last, total, cos, sin {', "", "", sinks' * sinks})
    }}"""
    made = model(graph, 21, axes=[1], one=1, cos=cosines, sin=sines, sinks=floats(6))
    made.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return made


def workspace(program, **sizes):
    text = str(program.plan["workspace_bytes"]).replace("floordiv", "//")
    return eval(text, {"max": max, "min": min}, sizes)


@pytest.mark.parametrize("sinks", [False, True])
def test_one_saved_program_serves_prompts_steps_and_both_kinds_of_cache(sinks):
    source = decoder("" if sinks else ", local_window_size = 4", sinks)
    program, judge = pickle.loads(pickle.dumps(tensmith.compile(source))), onnx_runtime(source)
    for prompts, capacity, chunks in ([5, 3], 0, [1, 1]), ([4], 16, [1, 3, 1]):
        mask = np.int64(np.arange(max(prompts)) < np.c_[prompts])
        caches, tokens = [floats(len(prompts), 2, capacity, 16) for _ in "kv"], max(prompts)
        for chunk in (*chunks, 0):
            x = floats(len(prompts), tokens, 160)
            inputs = {"x": x, "mask": mask, "k": caches[0], "v": caches[1]}
            _, *caches = results = program(**inputs)
            assert_near(results, judge(**inputs))
            mask, tokens = np.pad(mask, [(0, 0), (0, chunk)], constant_values=1), chunk
    # Neither the scores nor a copy of the cache is stored.
    assert workspace(program, B=1, S=4096, P=0, T=4096) < 4096 * 4096
    assert workspace(program, B=1, S=1, P=4095, T=4096) < 4096 * 2 * 16 * 4


def test_lengths_beyond_the_cache_fail_the_call():
    mask, cache = np.int64([[1, 1, 9]]), floats(1, 2, 2, 16)
    with pytest.raises(tensmith.InputError, match="index 10"):
        tensmith.compile(decoder())(x=floats(1, 1, 160), mask=mask, k=cache, v=cache)


def test_fused_attention_stores_no_scores():
    given = floats(B, S, 16), weights(16, 48), weights(48), integers(B, S, dtype=np.int32, below=2)
    program = tensmith.compile(case("Attention", *given, num_heads=4, unidirectional=1).model())
    assert workspace(program, B=1, S=4096) < 4096 * 4096


def packed():
    x, data, scales = floats(S, 256), Weight(integers(256, 8, 16)), Weight(steps(256, 8))
    sizes, flat = {"K": 256, "N": 256, "block_size": 32}, Weight(data.array.ravel())
    yield case("MatMulNBits", x, data, scales, Weight(integers(256, 4)), **sizes)
    yield case("MatMulBnb4", x, flat, Weight(scales.array.ravel()), **sizes, quant_type=1)
    table = Weight(data.array.reshape(256, 128))
    yield case("GatherBlockQuantized", table, np.arange(S), scales, block_size=32)
    up, down = ((Weight(integers(4, 64 * n, 32)), Weight(steps(4, 64 * n)), None) for n in (2, 1))
    settings = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    yield case("QMoE", floats(S, 64), floats(S, 4), *up, *down, k=2, **settings)


@pytest.mark.parametrize("row", [*packed()], ids=lambda row: row.op)
def test_weights_stay_packed(row):
    program = tensmith.compile(row.model())
    assert_near(program(**row.feed), onnx_runtime(row.model())(**row.feed))
    held = sum(array.nbytes for array in program.executable.constants)
    assert held + workspace(program, S=1) < 256 * 256 * 0.75


def test_accuracy_level_4_rounds_the_activations_as_onnx_runtime_does():
    given = (
        floats(S, 200),
        Weight(integers(70, 2, 64)),
        Weight(steps(70, 2)),
        Weight(integers(70, 1)),
    )
    row = case("MatMulNBits", *given, K=200, N=70, block_size=128, accuracy_level=4)
    row.check("cpu")
    with pytest.raises(AssertionError):
        row.check("cpu", profile="reproducible")
