"""Calibration on another compiler's PTX, whose layouts are known to be right on hardware."""

import re
import warnings
from functools import cache

import numpy as np
import pytest

from tensmith_runtime.cuda.sim import KernelFault, Simulator
from tests.runtime.cuda.sim.launching import launch

triton = pytest.importorskip("triton", reason="Triton is not installed")
tl = triton.language


@triton.jit
def matmul(a, b, c, rows, columns, depth):
    m = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    n = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    total = tl.zeros((32, 32), c.dtype.element_ty)
    for first in range(0, depth, 32):
        k = first + tl.arange(0, 32)
        left = tl.load(a + m * depth + k[None, :], mask=m < rows, other=0)
        right = tl.load(b + k[:, None] * columns + n)
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + m * columns + n, total, mask=m < rows)


@triton.jit
def softmax(x, y, length):
    at = tl.arange(0, 256)
    row = tl.load(x + tl.program_id(0) * length + at, mask=at < length, other=-float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(y + tl.program_id(0) * length + at, powers / tl.sum(powers, 0), mask=at < length)


@pytest.fixture(scope="module", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@cache
def compiled(function, types, multiples_of_16=()):
    """(PTX, bytes of dynamic shared memory)"""
    signature = dict(zip(function.arg_names, types.split(), strict=True))
    hints = {(at,): [["tt.divisibility", 16]] for at in multiples_of_16}
    with warnings.catch_warnings(action="ignore"):
        kernel = triton.compile(
            triton.compiler.ASTSource(function, signature, {}, hints),
            target=triton.backends.compiler.GPUTarget("cuda", 80, 32),
            options={"num_warps": 4, "num_stages": 3},
        )
    return kernel.asm["ptx"], kernel.metadata.shared


def run(name, ptx, shared, grid, *arguments, **options):
    # Triton appends pointers to scratch memory, which these kernels do not use.
    unused = [0] * (len(re.findall(r"\.param \.", ptx)) - len(arguments))
    return launch(ptx, grid, 128, *arguments, *unused, name=name, shared=shared, **options)[-1]


def matmul_ptx(operand="fp16", result="fp32"):
    return compiled(matmul, f"*{operand} *{operand} *{result} i32 i32 i32", (0, 1, 2, 4, 5))


def multiply(ptx, shared, a, b, dtype=np.float32, rows=50, **options):
    c = np.zeros((len(a), 64), dtype)
    return run("matmul", ptx, shared, (2, 2), a, b, c, rows, 64, 160, **options)


def f16_operands():
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape).astype(np.float16) for shape in ((50, 160), (160, 64)))


def test_pipelined_f16_matmul():
    (ptx, shared), (a, b), simulator = matmul_ptx(), f16_operands(), Simulator()
    for instruction in ("cp.async.cg", "cp.async.wait_group", "x4.trans", "m16n8k16"):
        assert instruction in ptx
    got = multiply(ptx, shared, a, b, simulator=simulator)
    np.testing.assert_allclose(got, a.astype(np.float64) @ b, rtol=0, atol=2e-5)
    # Triton swizzles its tiles to avoid conflicts, and each block reads its slabs exactly once.
    total = simulator.launches[-1].total
    assert total.bank_conflicts == 0
    assert total.load_sectors * 32 == 2 * (a.nbytes + b.nbytes)
    assert total.store_sectors * 32 == got.nbytes


@pytest.mark.parametrize(
    ("operand", "result", "dtype", "result_dtype", "instruction"),
    [
        ("fp16", "fp16", "float16", "float16", "f16.f16.f16.f16"),
        ("bf16", "fp32", "bfloat16", "float32", "f32.bf16.bf16.f32"),
        ("fp32", "fp32", "float32", "float32", "f32.tf32.tf32.f32"),
        ("i8", "i32", "int8", "int32", "s32.s8.s8.s32"),
    ],
)
def test_matmul_of_small_integers_is_exact(operand, result, dtype, result_dtype, instruction):
    import ml_dtypes  # noqa: F401  (NumPy learns of bfloat16)

    rng, (ptx, shared) = np.random.default_rng(1), matmul_ptx(operand, result)
    a, b = rng.integers(-3, 4, (50, 160)), rng.integers(-3, 4, (160, 64))
    assert instruction in ptx
    got = multiply(ptx, shared, a.astype(dtype), b.astype(dtype), result_dtype)
    np.testing.assert_array_equal(got, a @ b)


def test_softmax():
    x = np.random.default_rng(2).standard_normal((7, 200), np.float32) * 3
    got = run("softmax", *compiled(softmax, "*fp32 *fp32 i32"), len(x), x, np.zeros_like(x), 200)
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(got, powers / powers.sum(axis=1, keepdims=True), rtol=5e-6)


def test_each_barrier_of_the_softmax_is_missed():
    x, (ptx, shared) = np.eye(200, dtype=np.float32), compiled(softmax, "*fp32 *fp32 i32")
    barriers = list(re.finditer(r"bar\.sync\s+0;", ptx))
    assert barriers
    for barrier in barriers:
        planted = ptx[: barrier.start()] + ptx[barrier.end() :]
        with pytest.raises(KernelFault, match="shared-memory race"):
            run("softmax", planted, shared, 2, x, x, 200)


def test_missing_barrier_after_a_wait():
    ptx, shared = matmul_ptx()
    planted = re.sub(r"(wait_group\s+\d+;\s*)bar\.sync\s+0;", r"\1", ptx, count=1)
    with pytest.raises(KernelFault, match="shared-memory race: a load"):
        multiply(planted, shared, *f16_operands())


def test_wait_that_leaves_too_many_groups():
    ptx, shared = matmul_ptx()
    planted = re.sub(r"wait_group\s+(\d+)", lambda m: f"wait_group {int(m[1]) + 1}", ptx, count=1)
    with pytest.raises(KernelFault, match=r"before the wait for the cp\.async"):
        multiply(planted, shared, *f16_operands())


def test_overruns():
    ptx, shared = matmul_ptx()
    with pytest.raises(KernelFault, match=r"out-of-bounds global load .* offset 16000 in"):
        multiply(ptx, shared, *f16_operands(), rows=51)
    with pytest.raises(KernelFault, match="out-of-bounds shared store"):
        multiply(ptx, shared - 16, *f16_operands())
