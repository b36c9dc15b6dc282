"""A product finds the range for the dynamic quantization of its result."""

from random import Random

import numpy as np
import pytest

import tensmith
from tensmith.options import Options
from tests.support.bits import assert_same_bits
from tests.support.graphs import Graph
from tests.support.oracle import expected_bits
from tests.support.programs import assert_computes, module_of
from tests.support.schedules import rescheduled

FUSING = "expand-layers,decompose,fuse,fuse-ranges"
GELU = "%p = graph.matmul %x, %w; %y = graph.gelu %p"
BYTES = "%p = graph.matmul_integer %x, %w; %f = graph.cast %p {to = f32}; %y = graph.mul %f, 0.01"


def quantized(product, x, w):
    body = f"{product}; %q, %scale, %zero = graph.dynamic_quantize_linear %y"
    results = f"{'?x' * x.count('x')}ui8, f32, ui8"
    return module_of(f"{body}; return %q, %scale, %zero", results, x=x, w=w)


def families(program):
    return [launch["kernel"].removeprefix("tsm_")[:3] for launch in program.plan["launches"]]


@pytest.mark.parametrize(
    ("product", "x", "w"),
    [(GELU, "[M]x20xf32", "20x384xf32"), (BYTES, "2x[M]x12xui8", "12x320xi8")],
    ids=["floats", "bytes"],
)
def test_the_products_launch_begins_the_quantization(product, x, w):
    module = quantized(product, x, w)
    program = tensmith.compile(module, threads=3)
    (fused,) = (x for x in program.plan["launches"] if x["kernel"].startswith("tsm_ranged"))
    assert fused["nodes"][-1] == program.plan["launches"][-1]["nodes"][0]
    for rows in 0, 1, 13:
        assert_computes(program, Graph(module, {}, 0), {"M": rows})


@pytest.fixture(scope="module")
def copying():
    module = quantized("%y = graph.matmul %x, %w", "1x1xf32", "1x128xf32")
    return module, tensmith.compile(module)


@pytest.mark.parametrize("rest", [0.0, 1.5, -1.5])
@pytest.mark.parametrize("one", [-0.0, 1e-40, 7.0, -7.0, np.inf, -np.inf, np.nan, -np.nan])
def test_the_bits_order_every_float(copying, rest, one):
    (module, program), w = copying, np.full((1, 128), rest, np.float32)
    w[0, 77] = one
    inputs = {"x": np.ones((1, 1), np.float32), "w": w}
    assert_same_bits(program.run(inputs), expected_bits(module, inputs))


@pytest.mark.parametrize("seed", range(2))
def test_any_schedule_leaves_whole_runs_to_a_task(seed):
    module = quantized(GELU, "9x5xf32", "5x640xf32")
    scheduled = tensmith.run_passes(module, f"{FUSING},schedule")
    program = tensmith.compile(rescheduled(scheduled, Options().target, Random(seed)), threads=4)
    assert "ran" in families(program)
    assert_computes(program, Graph(module, {}, 0), {})


def test_the_fused_text_is_legal_and_runs_on_a_gpu():
    module = quantized(GELU, "3x4xf32", "4x128xf32")
    fused = tensmith.parse(str(tensmith.run_passes(module, FUSING)))
    tensmith.run_passes(fused, "verify-legality{strict}")
    inputs = Graph(module, {}, 0).inputs({})
    for text, is_fused in (fused, True), (module, False):
        program = tensmith.compile(text, device="cuda-sim")
        assert ("ran" in families(program)) == is_fused
        assert_same_bits(program.run(inputs), expected_bits(module, inputs))


@pytest.mark.parametrize(
    ("product", "w"),
    [(GELU, "4x100xf32"), (GELU.replace("%w", "%w {schedule = {pack_a = true}}"), "4x128xf32")],
    ids=["no whole runs", "a stated schedule"],
)
def test_other_products_leave_the_range_to_a_pass_of_its_own(product, w):
    fused = tensmith.run_passes(quantized(product, "3x4xf32", w), f"number-nodes,{FUSING}")
    assert all(len(op.results) < 2 for op in fused.entry.ops)
