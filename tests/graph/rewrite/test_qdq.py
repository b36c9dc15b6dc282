"""Quantized graphs stay in integers, and give what their floats would."""

import numpy as np
import pytest

import tensmith
from tensmith.audit.certify import certify, used_by
from tensmith.audit.check import check
from tensmith.options import Options
from tensmith.report.plan import remarks_in
from tests.support.machine_code import assembly
from tests.support.programs import module_of

RNG = np.random.default_rng(0)
ZEROS = """%z = graph.constant dense<117> : tensor<ui8>
  %none = graph.constant dense<0> : tensor<ui8>; %a = graph.dequantize_linear %x, 0.02, %z;"""
CONV = f"""{ZEROS} %f = graph.dequantize_linear %w, %s {{axis = 0}}
  %c = graph.conv %a, %f, %bias {{pads = [1, 1, 1, 1]}}; %q = graph.quantize_linear %c, 0.11, %z
  %d = graph.dequantize_linear %q, 0.11, %z; %sum = graph.add %d, %a; %r = graph.relu %sum
  %k = graph.quantize_linear %r, 0.13, %z; %e = graph.dequantize_linear %k, 0.13, %z
  %p = graph.max_pool %e {{kernel_shape = [2, 2]}}; %y = graph.quantize_linear %p, 0.13, %z"""
IMAGE = {"x": "1x64x6x7xui8", "w": "64x64x3x3xi8", "s": "64xf32", "bias": "64xf32"}
GEMM = f"""{ZEROS} %f = graph.dequantize_linear %w, %s {{axis = 0}}; %t = graph.transpose %f
  %m = graph.matmul %a, %t; %h = graph.mul %m, 0.5; %b = graph.sub %bias, %h
  %c = graph.clamp %b, -1.0, 6.0; %y = graph.quantize_linear %c, 0.05, %z"""
MATRIX = {"x": "9x40xui8", "w": "24x40xi8", "s": "24xf32", "bias": "24xf32"}
CONCAT = f"""{ZEROS} %b = graph.dequantize_linear %x, 0.031, %none
  %c = graph.concat %a, %b {{axis = 1}}; %y = graph.quantize_linear %c, 0.02, %z"""
BY_ROWS = """%a = graph.dequantize_linear %x, %r {axis = 0}
  %f = graph.dequantize_linear %w, %s {axis = 1}; %m = graph.matmul %a, %f
  %y = graph.quantize_linear %m, 0.05"""


def drawn(types):
    def one(type):
        *shape, element = type.split("x")
        shape = tuple(map(int, shape))
        if element == "f32":
            return RNG.uniform(1e-3, 3e-3, shape).astype(np.float32)
        return RNG.integers(0, 256, shape).astype(element.replace("i", "int"))

    return {name: one(type) for name, type in types.items()}


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@pytest.mark.parametrize(
    ("body", "result", "types", "product"),
    [
        (CONV, "1x64x5x6", IMAGE, "conv_integer"),
        (GEMM, "9x24", MATRIX, "matmul_integer"),
        (CONCAT, "9x80", {"x": "9x40xui8"}, "concat"),
        (
            BY_ROWS,
            "9x8",
            {"x": "9x12xi8", "r": "9xf32", "w": "12x8xui8", "s": "8xf32"},
            "matmul_integer",
        ),
    ],
    ids=["conv", "gemm", "concat", "rows"],
)
def test_it_gives_the_integers_of_the_float_ops(body, result, types, product, device):
    module, constants = module_of(f"{body}; return %y", f"{result}xui8", **types), drawn(types)
    x = constants.pop("x")
    program = tensmith.compile(module, constants=constants, device=device)
    assert product in {row["op"] for row in program.plan["groups"]}
    assert not {"conv", "matmul"} & {row["op"] for row in program.plan["groups"]}
    expected = tensmith.interpret(module, {"x": x}, constants=constants)
    assert len(np.unique(expected)) > 2
    apart = np.abs(program(x).astype(int) - expected)
    assert apart.max() <= 1 and apart.mean() < 0.01


def test_only_bytes_lie_between_the_kernels():
    module, constants = module_of(f"{CONV}; return %y", "1x64x5x6xui8", **IMAGE), drawn(IMAGE)
    del constants["x"]
    program = tensmith.compile(module, constants=constants)
    assert program.plan["workspace_bytes"] <= 3 * 64 * 6 * 7


@pytest.mark.parametrize(
    "floats",
    [
        "%mean = graph.global_average_pool %v; %u = graph.mul %v, %mean",
        "%u = graph.average_pool %v {kernel_shape = [3, 1], strides = [3, 1], pads = [1, 0, 0, 0]}",
        "%u = graph.average_pool %v {kernel_shape = [3, 1]}",
    ],
    ids=["gate", "pool", "overlapping pool"],
)
def test_float_ops_read_the_bytes(floats):
    """The scales' ratio puts no mean of three on a tie, which may fall either way."""
    body = f"""{CONV}; %v = graph.dequantize_linear %q, 0.11, %z; {floats}
      %out = graph.quantize_linear %u, 0.103, %z; return %out"""
    module, constants = module_of(body, "1x64x?x7xui8", **IMAGE), drawn(IMAGE)
    x = constants.pop("x")
    program = tensmith.compile(module, constants=constants)
    assert program.plan["workspace_bytes"] <= 3 * 64 * 6 * 7
    expected = tensmith.interpret(module, {"x": x}, constants=constants)
    apart = np.abs(program(x).astype(int) - expected)
    assert apart.max() <= 1 and apart.mean() < 0.01


@pytest.mark.parametrize(
    ("element", "zero", "window"),
    [
        ("ui8", 117, "kernel_shape = [3, 3], pads = [1, 1, 1, 1]"),
        (
            "i8",
            -128,
            "kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 0, 0], ceil_mode = true",
        ),
        ("ui8", 0, "kernel_shape = [8, 16], pads = [2, 0, 0, 3], count_include_pad = true"),
        ("i8", 127, "kernel_shape = [8, 16], pads = [0, 3, 0, 0]"),
    ],
)
def test_an_average_pool_sums_bytes_with_the_bits_of_their_floats(element, zero, window):
    body = f"""%z = graph.constant dense<{zero}> : tensor<{element}>
      %a = graph.dequantize_linear %x, 0.25, %z; %y = graph.average_pool %a {{{window}}}
      return %y"""
    module = module_of(body, "1x32x?x?xf32", x=f"1x32x9x17x{element}")
    assert "tensor<i16>" in str(tensmith.run_passes(module, "qdq,decompose,fuse"))
    (x,) = drawn({"x": f"1x32x9x17x{element}"}).values()
    x[0, 0], x[0, 1] = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    # With a power of two for a scale, the floats' sums are exact too.
    expected = tensmith.compile(module, profile="reproducible")(x)
    np.testing.assert_array_equal(tensmith.compile(module)(x), expected)


def test_a_tie_may_move_one_step_and_check_accepts_that():
    body = """%a = graph.dequantize_linear %x, 0.11
      %p = graph.average_pool %a {kernel_shape = [2, 2]}
      %y = graph.quantize_linear %p, 0.11; return %y"""
    module, inputs = module_of(body, "1x8x8x8xui8", x="1x8x9x9xui8"), drawn({"x": "1x8x9x9xui8"})
    apart = tensmith.compile(module)(**inputs).astype(int) - tensmith.interpret(module, inputs)
    sums = np.lib.stride_tricks.sliding_window_view(inputs["x"], (2, 2), (2, 3)).sum((-2, -1))
    assert np.abs(apart).max() == 1 and not apart[sums % 4 != 2].any()
    assert check(module, Options(), "cpu", inputs).failure is None


@pytest.mark.parametrize("element", ["ui8", "i8", "i32"])
def test_a_programs_dequantization_can_be_certified(element):
    module = module_of("%y = graph.dequantize_linear %x, 0.5; return %y", "4xf32", x=f"4x{element}")
    ((capsule, elements),) = used_by(module, Options()).items()
    assert certify(capsule, elements, Options(), "cpu")["elements"][element]["holds"]


def test_a_window_that_misses_the_image_stays_minus_infinity():
    body = f"""{ZEROS} %p = graph.max_pool %a {{kernel_shape = [2], pads = [1, 1], dilations = [3]}}
      %y = graph.quantize_linear %p, 2.0, %z; return %y"""
    program = tensmith.compile(module_of(body, "1x1x1xui8", x="1x1x2xui8"))
    assert program(np.full((1, 1, 2), 200, np.uint8)).item() == 0


def test_a_pool_of_bytes_fills_its_vectors():
    body = f"""{ZEROS} %p = graph.max_pool %a {{kernel_shape = [2, 1]}}
      %y = graph.quantize_linear %p, 0.02, %z; return %y"""
    code = assembly(str(module_of(body, "1x1x7x64xui8", x="1x1x8x64xui8")), "x86-64-v3")
    assert any("vpmaxub" in line and "ymm" in line for line in code.splitlines())
    assert "vcvt" not in code


@pytest.mark.parametrize("scale", ["1.0e4", "1.0e36"])
def test_a_mask_with_a_huge_scale_leaves_the_other_term_alone(scale):
    body = f"""{ZEROS} %m = graph.dequantize_linear %mask, {scale}, %z; %sum = graph.add %a, %m
      %y = graph.quantize_linear %sum, 0.02, %z; return %y"""
    x, mask = np.arange(256, dtype=np.uint8), np.where(np.arange(256) % 3, 117, 0).astype(np.uint8)
    y = tensmith.compile(module_of(body, "256xui8", x="256xui8", mask="256xui8"))(x, mask)
    np.testing.assert_array_equal(y, np.where(mask, x, 0))


@pytest.mark.parametrize(
    ("changes", "profile", "reason"),
    [
        ({}, "reproducible", "qdq is off"),
        ({"w": "24x40xi16"}, "default", "more than 8 bits"),
        ({"axis": 1, "s": "40xf32"}, "default", "the scales differ along"),
        ({"x": "9x40000xui8", "w": "24x40000xi8"}, "default", "may not fit"),
    ],
)
def test_it_says_why_it_declines(changes, profile, reason):
    body = GEMM.replace("axis = 0", f"axis = {changes.get('axis', 0)}")
    types = {name: changes.get(name, type) for name, type in MATRIX.items()}
    module = module_of(f"{body}; return %y", "9x24xui8", **types)
    (remark,) = remarks_in(tensmith.run_passes(module, "qdq", profile=profile))
    assert not remark["applied"] and reason in remark["reason"]
