"""Products in tiles have the bits of the separate ops, and do no work for what a mask excludes."""

import re
from functools import partial

import numpy as np
import pytest

import tensmith
from tensmith.backends.cuda.ptxas import assemble
from tensmith.driver import compile_module, lower_module
from tensmith.options import Options
from tensmith_dialect import sizes
from tensmith_dialect.interpreter import Interpreter
from tensmith_dialect.loop_interpreter.launch import run_launch
from tensmith_dialect.loop_interpreter.tasks import Allowance
from tests.graph.rewrite import attentions
from tests.support.bits import assert_same_bits
from tests.support.fences import FencedProgram, fenced_scratch
from tests.support.shim import compiler_for, needs_compiler
from tests.support.uniformity import divergent_barriers

MASKS = {
    "causal": '%seen = graph.compare %gap, 0 {kind = "ge"}',
    "window": """%a = graph.compare %gap, -3 {kind = "ge"}
                 %b = graph.compare %gap, 40 {kind = "lt"}
                 %seen = graph.and %a, %b""",
    "data": '%seen = graph.compare %bias, 1.0 {kind = "gt"}',
}


def products(mask="causal", tiles=True, m="[M]", k="[K]", d=8, n=20, batch=2):
    """Shaped like attention's gradients. Adding 0 gives the plain ones the tiles' sign of zero."""
    how, q, keys = "{in_tiles = true}" * tiles, f"{batch}x{m}", f"{batch}x{k}"
    zero = "-0.0" if tiles else "0.0"  # the first changes nothing
    return tensmith.parse(
        f"""
    func.func @main(%q: tensor<{q}x{d}xf32>, %k: tensor<{keys}x{d}xf32>, %g: tensor<{q}x{n}xf32>,
                    %v: tensor<{keys}x{n}xf32>, %bias: tensor<{m}x{k}xf32>)
        -> (tensor<{q}x{d}xf32>, tensor<{keys}x{d}xf32>, tensor<{keys}x{n}xf32>) {{
      %row = graph.iota {{axis = 0}} : tensor<{m}x{k}xi32>
      %col = graph.iota {{axis = 1}} : tensor<{m}x{k}xi32>
      %gap = graph.sub %row, %col
      {MASKS[mask]}
      %kt = graph.transpose %k {{perm = [0, 2, 1]}}
      %vt = graph.transpose %v {{perm = [0, 2, 1]}}
      %s = graph.matmul %q, %kt
      %t = graph.matmul %g, %vt
      %biased = graph.add %s, %bias
      %e = graph.exp %biased
      %et = graph.mul %e, %t
      %p = graph.select %seen, %e, 0.0
      %ds = graph.select %seen, %et, 0.0
      %pt = graph.transpose %p {{perm = [0, 2, 1]}}
      %dst = graph.transpose %ds {{perm = [0, 2, 1]}}
      %0 = graph.matmul %pt, %g {how}
      %dv = graph.add %0, {zero}
      %1 = graph.matmul %ds, %k {how}
      %dq = graph.add %1, {zero}
      %2 = graph.matmul %dst, %q {how}
      %dk = graph.add %2, {zero}
      return %dq, %dk, %dv
    }}"""
    )


def operands(m, k, d=8, n=20, batch=2, odd=False):
    """Some columns of the bias make zeros of whole cells."""
    rng, shapes = np.random.default_rng(m + k), [(m, d), (k, d), (m, n), (k, n)]
    given = [rng.standard_normal((batch, *shape), "f") / 3 for shape in shapes]
    bias = rng.standard_normal((m, k), "f")
    bias[:, 64:200] = -np.inf
    if odd:
        given[1][0, -1, 0], given[2][-1, 0, -1] = np.inf, np.nan
    return *given, bias


def tiled_kernels(program):
    return [x for x in program.executable.launches if "tiled" in x.kernel]


@pytest.mark.sampled(2, always=True)
@pytest.mark.parametrize("mask", MASKS)
def test_the_cpu_has_the_plain_bits_on_any_threads(mask):
    with fenced_scratch(at_end=True):
        executable = compile_module(products(mask), Options())
    (launch,) = executable.launches
    at = {"M": 300, "K": 600}
    assert [sizes.evaluate(launch.tasks, at | {"$workers": n}) for n in (2, 3)] == [2, 10]
    plain = tensmith.compile(products(mask, tiles=False))
    for m, k in (0, 3), (3, 0), (1, 1), (25, 65), (256, 256), (300, 600), (530, 257):
        for odd in (False, True)[: 1 + (m * k > 0)]:
            wanted = plain(*(given := operands(m, k, odd=odd)))
            assert not odd or not np.isfinite(wanted[0][0, :, 0]).any()
            for threads in 1, 3:
                assert_same_bits(FencedProgram(executable, threads, True)(*given), wanted)


@pytest.mark.sampled(2, 1000, always=True)
@pytest.mark.parametrize(
    ("target", "d", "n"), [("haswell", 80, 1), ("x86-64-v2", 5, 33), (None, 300, 64)]
)
def test_other_widths_and_vector_files(target, d, n):
    fixed = {"m": 70, "k": 270, "d": d, "n": n, "batch": 1}
    try:
        program = tensmith.compile(products("window", **fixed), target=target)
        got = program(*(given := operands(**fixed)))
    except tensmith.ResourceError as error:
        pytest.skip(error.message)
    assert len(tiled_kernels(program)) == 1
    assert_same_bits(got, tensmith.compile(products("window", False, **fixed))(*given))


@pytest.mark.parametrize(
    "device", ["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_gpu_has_the_same_bits(device):
    program, cpu = (tensmith.compile(products(batch=1), device=x) for x in (device, "cpu"))
    assert len(tiled_kernels(program)) == 3
    for m, k, odd in (0, 3, False), (3, 0, False), (33, 270, True), (270, 33, False):
        given = operands(m, k, batch=1, odd=odd)
        assert_same_bits(program(*given), cpu(*given))


def test_a_gpu_skips_the_tiles_that_a_mask_excludes():
    def work(mask):
        program = tensmith.compile(products(mask, m=160, k=128, n=8, batch=1), device="cuda-sim")
        program(*operands(160, 128, n=8, batch=1))
        return np.array([launch.total.shared_requests for launch in program.driver.launches])

    # Either mask leaves at most 8 of 5 x 2 tiles, and 10 of 4 x 3.
    every = work("data")
    assert len(every) == 3
    assert (work("causal") < 0.85 * every).all() and (work("window") < 0.85 * every).all()


@pytest.mark.sampled(1, 1000)
def test_a_cpu_skips_the_cells_that_hold_only_zeros():
    loops = lower_module(products("data", d=4, n=4), Options(machine="haswell"))

    def work(bias, score):
        """The ops that the loop interpreter runs for one cell."""
        allowance, (q, k, *rest, flags) = Allowance(1e9), operands(24, 24, 4, 4)
        q[:], k[:], flags[:] = 1, score / 4, bias
        Interpreter(loops, launcher=partial(run_launch, allowance=allowance))(q, k, *rest, flags)
        return 1e9 - allowance.left

    every, underflowed, masked = work(2, 0), work(2, -1000), work(0, 0)
    assert underflowed < 0.6 * every and masked < 0.6 * underflowed


@pytest.mark.sampled(1, 1000)
def test_a_gpu_takes_what_was_joined_for_a_cpu():
    module, given = products(m=20, k=40, batch=1), operands(20, 40, batch=1)
    joined = tensmith.run_passes(module, "number-nodes,fuse,fuse-tiles")
    assert str(joined).count("kernel.compute") == 1
    text = re.sub(r", plan\.nodes = \[.*?\]| \{plan\.nodes = \[[\d, ]*\]\}", "", str(joined))
    program = tensmith.compile(tensmith.parse(text), device="cuda-sim")
    assert len(tiled_kernels(program)) == 3
    assert_same_bits(program(*given), tensmith.compile(module)(*given))


def gradient(dtype, **shape):
    given = attentions.inputs(batch=1, heads=1, dtype=dtype, **shape)
    return attentions.gradient_of(attentions.causal, given), given


@pytest.mark.sampled(1, 1000)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_attention_on_a_gpu(dtype):
    module, given = gradient(dtype, width=16, values=24)
    program, wanted = tensmith.compile(module, device="cuda-sim"), tensmith.compile(module)(*given)
    assert len(tiled_kernels(program)) == 3
    if dtype is np.float32:
        assert_same_bits(program(*given), wanted)
        return
    for launch in program.plan["launches"]:
        if "tiled" in launch["kernel"] or "attention" in launch["kernel"]:
            assert all(name.startswith("mma") for name in launch["instructions"])
    for x, y in zip(program(*given), wanted, strict=True):
        np.testing.assert_allclose(x, y, 0, 2.0**-7 * np.abs(y).max())


@pytest.mark.sampled(4, 1000, always=True)
@pytest.mark.parametrize(
    ("dtype", "width"), [(np.float32, 64), (np.float16, 128), (np.float32, 128), (np.float16, 64)]
)
def test_it_assembles_without_spills(ptxas, dtype, width):
    module, _ = gradient(dtype, queries=1000, keys=1000, width=width, values=width)
    executable = compile_module(module, Options(machine="sm_80"))
    used = assemble(executable.code.decode(), "sm_80").resources
    assert sum("tiled" in name for name in used) == 3
    assert not any(x.spill_store_bytes for x in used.values())


@pytest.mark.sampled(1, 1000)
def test_it_fits_webgpu():
    module, _ = gradient(np.float32, queries=200, keys=200, width=64, values=64)
    kernels = lower_module(module, Options(machine="webgpu")).functions.values()
    tiled = [x for x in kernels if "tiled" in x.name]
    assert len(tiled) == 3 and not any(map(divergent_barriers, tiled))


@pytest.mark.sampled(1000, always=True)
def test_webgpu_runs_it(webgpu):
    module, given = gradient(np.float32)
    got = tensmith.compile(module, device="webgpu")(*given)
    for x, y in zip(got, tensmith.compile(module)(*given), strict=True):
        np.testing.assert_allclose(x, y, 0, 1e-5 * np.abs(y).max())


@needs_compiler
@pytest.mark.sampled(2, 1000, always=True)
@pytest.mark.parametrize("target", ["gfx942", "apple7"])
def test_the_source_languages(target):
    module, given = gradient(np.float32)
    got = compiler_for(target)(module)(*given)
    for x, y in zip(got, tensmith.compile(module)(*given), strict=True):
        np.testing.assert_allclose(x, y, 0, 1e-5 * np.abs(y).max())


@pytest.mark.parametrize(
    ("device", "settings"),
    [("cpu", "cell_rows = 13"), ("cuda-sim", "block_rows = 16, block_depth = 32, slab = 8")],
)
@pytest.mark.sampled(1, 1000)
def test_a_schedule_changes_no_bit(device, settings):
    fixed = {"m": 30, "k": 270, "batch": 1}
    module, given = products("window", **fixed), operands(**fixed)
    text = str(module).replace("in_tiles = true", f"in_tiles = true, schedule = {{{settings}}}")
    program = tensmith.compile(tensmith.parse(text), device=device)
    name, _, number = settings.partition(",")[0].partition(" = ")
    assert {x["schedule"][name] for x in program.plan["launches"]} == {int(number)}
    assert_same_bits(program(*given), tensmith.compile(module)(*given))


@pytest.mark.sampled(1000, always=True)
def test_an_added_infinity_is_skipped_too():
    def work(way):
        given = attentions.inputs(128, 128, batch=1, heads=1, values=8)
        program = tensmith.compile(attentions.gradient_of(way, given), device="cuda-sim")
        program(*given)
        return sum(x.total.shared_requests for x in program.driver.launches if "tiled" in x.kernel)

    assert 0 < work(attentions.added_infinity) < 0.8 * work(attentions.plain)  # 6 tiles of 8
