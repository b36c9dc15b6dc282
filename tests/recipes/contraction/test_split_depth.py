"""A long product with a small result shares its depth among threads, and keeps its bits."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith.analysis.fingerprints import fingerprint
from tensmith.graph.split.products import split_products
from tensmith.options import Options
from tensmith.targets import host_cpu
from tensmith.targets.dot_instructions import bf16_dot
from tests.recipes.contraction.test_bf16_dots import product
from tests.support.bits import assert_same_bits
from tests.support.graphs import Graph
from tests.support.programs import assert_computes, launches, module_of

PLAIN = "%y = graph.matmul %a, %b; return %y"
GRAM = "%t = graph.transpose %a; %y = graph.matmul %t, %a; return %y"
FUSED = """%x = graph.relu %a; %w = graph.neg %b; %p = graph.matmul %x, %w
    %s = graph.mul %p, 3; %y = graph.transpose %s; return %y"""
DEVICES = ["cpu", "cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)]


def split_early(module, device="cpu", **options):
    """Split from a depth of 300 on, and compiled from that text."""
    options |= {} if device == "cpu" else {"target": "sm_75"}
    text = str(tensmith.run_passes(module, "widen,fuse,split-products{min-depth=300}", **options))
    assert text.count("kernel.contract") == 2
    tensmith.run_passes(tensmith.parse(text), "verify-legality{strict}", **options)
    program = tensmith.compile(tensmith.parse(text), device=device, **options)
    assert launches(program) == 4
    return program


@pytest.mark.parametrize(
    ("body", "element", "shapes"),
    [
        (FUSED, "f32", {"a": "7x[K]", "b": "[K]x19"}),
        (FUSED, "i32", {"a": "1x[K]", "b": "[K]x5"}),
        (GRAM, "f64", {"a": "[K]x3"}),
        (PLAIN, "f16", {"a": "2x3x[K]", "b": "[K]x1"}),
    ],
)
def test_every_depth_has_the_fixed_orders_bits(body, element, shapes):
    result = "?x" * (shapes["a"].count("x") + 1) + element
    module = module_of(body, result, **{name: f"{x}x{element}" for name, x in shapes.items()})
    program = split_early(module)
    for depth in 0, 299, 512, 513, 1100:
        assert_computes(program, Graph(module, {}, 0), {"K": depth})


@pytest.mark.parametrize("device", DEVICES)
def test_chains_of_negative_zero_stay_negative(device, request):
    if device == "cuda":
        request.getfixturevalue("gpu")
    module = module_of(PLAIN, "?x?xf32", a="2x[K]xf32", b="[K]x3xf32")
    program = split_early(module, device)
    for depth in 5, 700:
        a, b = np.full((2, depth), -1e-30, np.float32), np.full((depth, 3), 1e-30, np.float32)
        b[:, 1], b[:256, 2] = np.arange(depth) ** 2 * 1e30, 0
        expected = tensmith.compile(module)(a, b)
        assert np.signbit(expected[0, 0]) and expected[0, 0] == 0
        assert_same_bits(np.asarray(program(a, b)), expected)


def test_rounds_bound_the_memory_and_open_sizes_decide():
    module = module_of(GRAM, "?x?xf64", a="[K]x[N]xf64")
    whole = tensmith.compile(tensmith.run_passes(module, "fuse,schedule"))
    program = tensmith.compile(module, threads=3)
    assert (launches(whole), launches(program)) == (1, 4)
    for depth, width in (16700, 66), (16400, 97), (16384, 5), (16700, 0), (40, 9):
        a = np.random.default_rng(0).standard_normal((depth, width))
        assert_same_bits(program(a), whole(a))

    def workspace(**dims):
        return tensmith.compile(module, dims=dims).plan["workspace_bytes"]

    assert 1 << 20 < workspace(K=10**8, N=96) < 3 << 20


@pytest.mark.parametrize(
    ("a", "b", "stated", "count"),
    [
        ("64x100000", "100000x64", "", 4),
        ("[M]x100000", "100000x64", "", 4),
        ("64x100000", "100000x64", " {schedule = {pack_a = true}}", 1),
        ("64x4096", "4096x64", "", 1),
        ("[M]x100000", "100000x4096", "", 1),
        ("16x8x100000", "16x100000x8", "", 1),
        ("64x100000", "100000x1", "", 1),
        ("[M]x[K]", "[K]x[N]", "", 1),
    ],
)
def test_which_products_are_split(a, b, stated, count):
    body = f"%y = graph.matmul %a, %b{stated}; return %y"
    module = module_of(body, "?x" * (a.count("x") + 1) + "f32", a=f"{a}xf32", b=f"{b}xf32")
    passes = "number-nodes,fuse,split-products,split-products"
    assert str(tensmith.run_passes(module, passes)).count("kernel.compute") == count


def split_text(body, target=None, **types):
    module = module_of(body, "?x?xf32", **{name: f"{x}xf32" for name, x in types.items()})
    return str(tensmith.run_passes(module, "fuse,split-products", target=target))


@pytest.mark.parametrize(("a", "count"), [("[N]x[N]", 1), ("[2*N]x[N]", 1), ("[K*N]x[N]", 4)])
def test_a_depth_that_grows_with_the_result_stays_whole(a, count):
    assert split_text(GRAM, a=a, sizes="[K]x[N]").count("kernel.compute") == count


@pytest.mark.parametrize(
    ("b", "split", "whole"), [("20000x1", 16, 17), ("20000x4", 1, 400), ("20000x5", 400, 500)]
)
def test_a_call_that_streams_many_rows_stays_whole(b, split, whole):
    zeros = tensmith.parse(split_text(PLAIN, "haswell", a="[M]x20000", b=b)).entry.ops[0]
    assert [zeros.result.tensor.concrete_shape({"M": m})[0] for m in (split, whole)] == [1, 0]


@pytest.mark.skipif(not bf16_dot(host_cpu()), reason="this CPU has no bf16 dots")
@pytest.mark.parametrize("is_bound", [False, True])
def test_bf16_dots_are_split_at_their_own_longer_blocks(is_bound):
    rng, depth = np.random.default_rng(0), 17001 if is_bound else "[K]"
    module = module_of(PLAIN, "?x?xf32", a=f"7x{depth}xf32", b=f"{depth}x19xf32")
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((7, 17001), (17001, 19)))
    options = {"settings": {"bf16-dots": True}, "constants": {"b": b} if is_bound else {}}
    program = tensmith.compile(module, **options)
    assert sum(bool(x["instructions"]) for x in program.plan["launches"]) == 2
    for k in [17001] if is_bound else [17001, 16896, 515]:
        x, w = np.ascontiguousarray(a[:, :k]), b[:k]
        assert_same_bits(program(*[x, w][: 2 - is_bound]), product(x, w, bf16_dot(host_cpu())))


def test_no_round_is_idle():
    text = split_text(PLAIN, "sm_80", a="320x1000000", b="1000000x352")
    rounds = int(re.search(r"steps = (\d+)", text)[1])
    length = int(re.search(r"extents = \[(\d+), 320, 352, 256\]", text)[1])
    assert (rounds - 1) * length < 1000000 // 256 <= rounds * length


def test_a_product_that_was_tuned_whole_stays_whole():
    module = module_of(PLAIN, "8x8xf32", a="8x20000xf32", b="20000x8xf32")
    fused, options = tensmith.run_passes(module, "fuse"), Options()
    record = {fingerprint(fused.entry.ops[0], options.target): {"tile_rows": 2}}
    for tuned, products in ({}, 2), (record, 1):
        text = str(split_products.run(fused, replace(options, tuned=tuned)))
        assert text.count("kernel.contract") == products
