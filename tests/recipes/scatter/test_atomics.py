"""Scatters that a GPU runs with atomics are exact, in every language."""

import re
from functools import partial

import numpy as np
import pytest

import tensmith
from tensmith.driver import lower_module, plan_module
from tensmith.options import Options
from tensmith_dialect.types import ELEMENTS
from tests.backends.hip.test_clang import assert_compiles
from tests.backends.metal.test_address_spaces import errors_in
from tests.recipes.scatter.test_scatter import families, scatter
from tests.support.bits import assert_same_bits
from tests.support.nvrtc import through_nvrtc
from tests.support.programs import module_of
from tests.support.shim import compiler_for, needs_clang, needs_compiler, source_for

_NAN = np.float32(np.nan)
_ODD = np.float32([0.0, -0.0, np.inf, -np.inf, 1e-45, -1e-45, 1, -1, _NAN, -_NAN])


def drawn(element, rows, count, *width):
    """Any bits, so sums wrap. With few updates for each row, every odd float gets to decide."""
    rng, dtype = np.random.default_rng(count), ELEMENTS[element].dtype

    def values(n):
        if ELEMENTS[element].is_float:
            return _ODD[rng.choice(10, (n, *width), p=[0.3] * 2 + [0.05] * 8)].astype(dtype)
        bits = rng.integers(0, 256, (n, *width, dtype.itemsize), np.uint8)
        return bits[..., 0] < 30 if element == "i1" else bits.view(dtype)[..., 0]

    return {"x": values(rows), "i": rng.integers(-rows, rows, count), "u": values(count)}


def assert_exact(module, program, element, *calls):
    assert "sortruns" not in families(program)
    for call in calls:
        inputs = drawn(element, *call)
        assert_same_bits(program.run(inputs), tensmith.interpret(module, inputs))


JOINS = [
    *[("add", "i32"), ("max", "i32"), ("min", "ui32"), ("max", "f32"), ("min", "f32")],
    *[("add", "i64"), ("min", "i64"), ("max", "ui64"), ("max", "f64"), ("min", "f64")],
    *[("add", "i8"), ("max", "ui16"), ("max", "i1"), ("min", "f16")],
]
# Straight to memory, through tables, nothing, and with a table that would be too large.
CALLS = [(300, 500), (70, 256), (9, 1500), (3, 0), (5000, 40)]


@pytest.mark.parametrize(("kind", "element"), JOINS)
def test_each_join_is_exact(kind, element):
    module = scatter(kind, "[R]", "", element)
    assert_exact(module, tensmith.compile(module, device="cuda-sim"), element, *CALLS)


def in_language(name, request):
    if name == "cuda":
        return through_nvrtc
    if name == "webgpu":
        request.getfixturevalue("webgpu")
        return partial(tensmith.compile, device="webgpu")
    return compiler_for(name)


@pytest.mark.sampled(8, always=True)
@pytest.mark.parametrize(("kind", "element"), JOINS[:10])
@pytest.mark.parametrize(
    "name",
    ["cuda", "webgpu", *(pytest.param(x, marks=needs_compiler) for x in ("gfx942", "apple7"))],
)
def test_in_each_language(name, kind, element, request):
    if "64" in element and name in ("webgpu", "apple7"):
        element = element.replace("64", "32")
    module = scatter(kind, "[R]", "", element)
    assert_exact(module, in_language(name, request)(module), element, *CALLS)


@needs_clang
def test_clang_takes_them_for_amd_and_in_metals_address_spaces():
    assert_compiles(source_for(scatter("max", "[R]", "", "f64"), "gfx1100"), "gfx1100")
    assert errors_in(source_for(scatter("max", "[R]"), "apple7")) == ""


def test_a_target_without_wide_atomics_sorts():
    plan = plan_module(scatter("add", 50, "", "i64"), Options(machine="apple7"))
    assert any("sortruns" in launch["kernel"] for launch in plan["launches"])


@pytest.mark.parametrize("device", ["cuda-sim", pytest.param("hip-sim", marks=needs_compiler)])
@pytest.mark.parametrize("kept", [0, 1])
def test_without_either_barrier_the_table_has_a_race(device, kept):
    target = "sm_80" if device == "cuda-sim" else "gfx1100"
    text = str(lower_module(scatter("add", 9, "", "i32"), Options(machine=target)))
    before, between, after = re.split(r"loop\.barrier.*\n", text)
    parts = [before + between, after] if kept else [before, between + after]
    program = tensmith.compile(tensmith.parse("loop.barrier\n".join(parts)), device=device)
    with pytest.raises(tensmith.Error, match="no barrier between"):
        program.run(drawn("i32", 9, 256))


def test_rows_of_several_columns_and_more_updates_than_threads():
    module = scatter("add", 11, "3x", "i32")
    assert_exact(module, tensmith.compile(module, device="cuda-sim"), "i32", (11, 40_001, 3))


@pytest.mark.parametrize(("kind", "element"), [("add", "i32"), ("min", "f32")])
def test_the_loop_interpreter_agrees_and_nothing_is_refused(kind, element):
    module = scatter(kind, "[R]", "", element)
    lowered = tensmith.run_passes(module, "decompose,fuse,write-in-place,lower", target="sm_80")
    checked = tensmith.run_passes(tensmith.parse(str(lowered)), "verify-legality", target="sm_80")
    assert "loop.atomic" in str(checked)
    for stage in checked, tensmith.run_passes(checked, "legalize", target="sm_80"):
        for inputs in (drawn(element, *call) for call in CALLS[:2]):
            assert_same_bits(tensmith.interpret(stage, inputs), tensmith.interpret(module, inputs))


def test_a_histogram_reads_its_keys_once_and_stores_nothing_else():
    module = module_of(
        "%zeros = graph.constant dense<0> : tensor<256xi64>;"
        "%one = graph.constant dense<1> : tensor<i64>;"
        '%ones = graph.broadcast %one {shape = ["N"]};'
        '%y = graph.scatter %zeros, %keys, %ones {kind = "add"}; return %y',
        "256xi64",
        keys="[N]xi32",
    )
    program = tensmith.compile(module, device="cuda-sim")
    keys = np.random.default_rng(0).integers(0, 256, 400_000, np.int32)
    assert program(keys).tolist() == np.bincount(keys).tolist()
    assert program.plan["workspace_bytes"] <= 256
    traffic = program.driver.launches[-1].total
    assert traffic.load_sectors == keys.nbytes // 32
    assert traffic.store_sectors < traffic.load_sectors
    keys[123_456] = 256
    with pytest.raises(tensmith.InputError, match="index 256 is out of range"):
        program(keys)


def test_indices_are_checked_even_if_there_is_nothing_to_move():
    program = tensmith.compile(scatter("add", 4, "[W]x", "i32"), device="cuda-sim")
    with pytest.raises(tensmith.InputError, match="index 4 is out of range"):
        program(np.zeros((4, 0), "i"), np.array([4]), np.zeros((1, 0), "i"))


def test_a_sum_of_floats_cannot_be_stated_as_atomic():
    with pytest.raises(tensmith.CompileError, match="no exact atomic add of f32"):
        module_of(
            '%y = routine.scatter %x, %i, %u {kind = "add", rows = 4, atomic = true}; return %y',
            "4xf32",
            x="4xf32",
            i="1x9xi64",
            u="1x9x1xf32",
        )
