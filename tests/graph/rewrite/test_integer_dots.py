"""Quantized activations: only under their licence, and just the arithmetic that is promised."""

import numpy as np
import pytest

import tensmith
from tensmith.audit.check import check
from tensmith.backends.llvm.codegen import generate
from tensmith.backends.registry import source_of
from tensmith.driver import lower_module
from tensmith.options import Options
from tensmith.report.plan import remarks_in
from tensmith.targets.cpus import host_cpu
from tensmith_dialect.ops.products.quantized import CODES, decoded
from tensmith_dialect.types import QUANTIZED
from tests.support.bits import assert_same_bits
from tests.support.quantized import DEPTH, activations, blocks, layer, linear_layer

_IS_X86 = host_cpu().architecture == "x86_64"
needs_x86 = pytest.mark.skipif(not _IS_X86, reason="needs x86")


def rounded(x, run):
    runs = np.pad(x, [(0, 0), (0, -x.shape[1] % run)]).reshape(len(x), -1, run)
    peaks = np.abs(runs).max(-1, keepdims=True, initial=1e-20)
    return (np.rint(runs * (127 / peaks)) * (peaks / 127.0)).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("format", QUANTIZED)
def test_it_multiplies_the_rounded_activations(format):
    w, x = blocks(format), activations(110).reshape(2, 55, DEPTH)
    x[0, 1, :32], x[0, 2, 7] = 0, 300
    program = tensmith.compile(layer(format), constants={"w": w}, settings={"integer-dots": True})
    assert len(program.plan["launches"]) == 1
    expected = -rounded(x.reshape(-1, DEPTH), 32).reshape(x.shape) @ decoded(w, format).T
    np.testing.assert_allclose(program(x), expected, rtol=1e-5, atol=2e-4)
    assert_same_bits(program(x[:, 3:4]), program(x)[:, 3:4])
    x[1, 4, 9], x[1, 5, 9] = np.nan, np.inf
    assert np.flatnonzero(~np.isfinite(program(x)[1]).any(-1)).tolist() == [4, 5]


@pytest.mark.parametrize(
    ("module", "options", "reason"),
    [
        (layer("q8_0"), {"profile": "default"}, "integer-dots is off under the profile 'default'"),
        (layer("q8_0"), {"constants": {}}, "the weights are not a constant"),
        (layer("q8_0"), {"target": "sm_80"}, "it is for a CPU"),
        (layer("q8_0", "f64"), {}, "the product is f64"),
        (layer("q8_0", perm="[0, 1]", rows=DEPTH), {"constants": {}}, "along the summed axis"),
    ],
)
def test_it_says_why_it_declines(module, options, reason):
    options = {"profile": "approximate", "constants": {"w": blocks("q8_0")}} | options
    (remark,) = remarks_in(tensmith.run_passes(module, "bind,canonicalize,integer-dots", **options))
    assert not remark["applied"] and reason in remark["reason"]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("znver4", "vpdpbusd"),
        ("alderlake", "{vex}\tvpdpbusd"),
        ("x86-64-v3", "vpmaddubsw"),
        ("neoverse-n1", "sdot"),
        ("cortex-a72", "mla"),
    ],
)
def test_each_target_uses_its_instruction(target, instruction):
    options = Options("approximate", target, {"M": 1}, {"w": blocks("q8_0")})
    code = source_of(lower_module(layer("q8_0"), options), options.target)
    assert instruction in generate(code, options.target, assembly=True).decode()


@pytest.mark.parametrize(
    ("form", "run"),
    [
        ({"bits": 4, "block": 32, "depth": 1400, "signed": True}, 32),
        ({"bits": 2, "block": 512, "depth": 700, "zeros": True, "turned": True}, 256),
        ({"bits": 4, "block": 24, "depth": 100, "zeros": True, "element": "f16"}, 24),
        ({"bits": 8, "block": 0, "depth": 96, "signed": True, "zeros": True}, 32),
    ],
    ids=str,
)
def test_linear_codes_keep_their_bits_and_are_multiplied_in_integers(form, run):
    module, constants, matrix = linear_layer(**form)
    program = tensmith.compile(module, constants=constants, settings={"integer-dots": True})
    x = activations(110, form["depth"]).astype(constants["s"].dtype)
    error = 8 * np.finfo(x.dtype).eps if x.dtype == "f" else np.finfo(x.dtype).eps
    expected = rounded(x.astype("f"), run) @ matrix
    assert np.abs(program(x) - expected).max() < error * np.abs(expected).max()
    assert_same_bits(program(x[3:4]), program(x)[3:4])
    assert len(program.plan["launches"]) == 1
    assert f"bits = {form['bits']}" in str(
        tensmith.run_passes(module, "integer-dots", profile="approximate")
    )


@pytest.mark.parametrize(
    ("stated", "options", "reason"),
    [
        (True, {}, "as the model's accuracy level allows"),
        (True, {"profile": "reproducible"}, "accuracy-level is off"),
        (True, {"settings": {"accuracy-level": False}}, "accuracy-level is off"),
        (False, {}, "integer-dots is off"),
    ],
)
def test_a_product_may_state_that_its_activations_can_be_rounded(stated, options, reason):
    module, *_ = linear_layer(4, 32, 64, stated="{may_round = true}" * stated)
    (remark,) = remarks_in(tensmith.run_passes(module, "integer-dots", **options))
    assert reason in remark["reason"] and remark["applied"] == ("allows" in reason)


def test_a_product_with_gguf_blocks_may_state_it_too():
    text = str(layer("q4_0")).replace("%x, %wt", "%x, %wt {may_round = true}")
    passes, constants = "bind,integer-dots", {"w": blocks("q4_0")}
    module = tensmith.run_passes(tensmith.parse(text), passes, constants=constants)
    assert "graph.quantized_matmul" in str(module)


def test_only_the_rows_that_are_read_are_multiplied():
    text = str(linear_layer(4, 32, 64, stated="{may_round = true}")[0])
    text = text.replace("-> tensor<[M]x", "-> tensor<1x").replace("[M]", "9")
    last = "%last = graph.slice %y {starts = [8], ends = [9]}\n return %last"
    module = tensmith.run_passes(tensmith.parse(text.replace("return %y", last)), "rewrite,crop")
    (product,) = (op for op in module.entry.ops if op.name == "graph.matmul_nbits")
    assert product.result.tensor.shape[0] == 1


@needs_x86
@pytest.mark.parametrize("format", ["q4_0", "q6_k", "tq2_0"])
def test_sums_in_16_bits_hold_the_greatest_codes(format):
    w, x = blocks(format), np.ones((2, 2, DEPTH), "f")
    w.reshape(-1, QUANTIZED[format].bytes)[:, CODES[format]] = 255
    options = {"constants": {"w": w}, "dims": {"M": 2}, "profile": "approximate"}
    program = tensmith.compile(layer(format), target="x86-64-v2", **options)
    np.testing.assert_allclose(program(x), -x @ decoded(w, format).T, atol=2e-4)


@needs_x86
@pytest.mark.parametrize("bits", [2, 4])
def test_a_long_group_widens_its_16_bit_sums_in_time(bits):
    module, constants, _ = linear_layer(bits, 256, 256, stated="{may_round = true}")
    constants["w"][:] = 255
    program = tensmith.compile(module, constants=constants, dims={"M": 1}, target="x86-64-v2")
    expected = 256 * (2**bits - 1) * constants["s"]
    np.testing.assert_allclose(program(np.ones((1, 256), "f")), expected, rtol=1e-6)


@needs_x86
def test_sums_in_16_bits_are_interpreted_as_they_run():
    module, constants, _ = linear_layer(4, 16, 16, stated="{may_round = true}")
    options = Options("default", "x86-64-v2", {"M": 1}, constants)
    assert "loop.dot_halves" in str(lower_module(module, options))
    assert check(module, options, "cpu", {"x": activations(1, 16)}).failure is None


@pytest.mark.parametrize(
    ("bits", "schedule"),
    [
        (4, "lanes = 2, tile_rows = 2, tile_vectors = 1"),  # no instruction takes two lanes
        (8, "biased = true, tile_rows = 1, block_rows = 2, block_columns = 32"),
    ],
)
def test_schedules_and_targets_change_no_bit(bits, schedule):
    def result(stated, **options):
        module, constants, _ = linear_layer(bits, 16, 32, zeros=True, stated=f"{{{stated}}}")
        program = tensmith.compile(module, constants=constants, dims={"M": 3}, **options)
        return program(activations(3, 32))

    plain = {"target": "x86-64-v2"} if _IS_X86 else {}
    scheduled = result(f"may_round = true, schedule = {{{schedule}}}", **plain)
    assert_same_bits(scheduled, result("may_round = true"))


def test_check_allows_for_the_rounded_activations():
    options = Options("approximate", constants={"w": blocks("q8_0")})
    inputs = {"x": activations(2).reshape(2, 1, DEPTH)}
    assert check(layer("q8_0"), options, "cpu", inputs).failure is None
