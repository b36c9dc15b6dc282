"""Which lane holds which element of a matrix, by the PTX manual's formulas for each shape.

The simulator derives every layout from one rule, and the compiler relies on the same reading.
"""

import ml_dtypes
import numpy as np
import pytest

from tests.runtime.cuda.sim.launching import kernel, launch

GROUP, MEMBER = np.divmod(np.arange(32)[:, None], 4)
# For a thread's element i: (row, column) in A, and (row, column) in B.
LAYOUTS = {
    ("f16", 8): lambda i: ((GROUP + 8 * (i // 2), 2 * MEMBER + i % 2), (2 * MEMBER + i, GROUP)),
    ("tf32", 8): lambda i: ((GROUP + 8 * (i % 2), MEMBER + 4 * (i // 2)), (MEMBER + 4 * i, GROUP)),
    **dict.fromkeys(
        [("f16", 16), ("bf16", 16)],
        lambda i: (
            (GROUP + 8 * (i // 2 % 2), 2 * MEMBER + i % 2 + 8 * (i // 4)),
            (2 * MEMBER + i % 2 + 8 * (i // 2), GROUP),
        ),
    ),
}
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32}
STORE = "mad.wide.u32 %y, %t, 16, %ys; st.global.v4.b32 [%y], {%r1, %r2, %r3, %r4};"


def registers(first, count):
    return "{" + ", ".join(f"%r{first + at}" for at in range(count)) + "}"


def multiplied(form, *fragments):
    """Each thread's sums, given its elements of A, B and C."""
    words = [np.ascontiguousarray(x).view(np.uint32) for x in fragments]
    counts, given = [x.shape[1] for x in words], np.hstack(words)
    loads = "".join(f"ld.global.b32 %r{10 + at}, [%x+{4 * at}];" for at in range(sum(counts)))
    operands = ", ".join(registers(10 + sum(counts[:at]), n) for at, n in enumerate(counts))
    body = (
        f"mad.wide.u32 %x, %t, {4 * sum(counts)}, %xs; {loads}"
        f"mma.sync.aligned.{form} {registers(1, counts[2])}, {operands}; {STORE}"
    )
    _, got = launch(kernel(body), 1, 32, given, np.zeros((32, 4), fragments[2].dtype))
    return got[:, : counts[2]]


@pytest.mark.parametrize(("format", "depth"), LAYOUTS)
def test_mma(format, depth):
    rng, layout = np.random.default_rng(0), LAYOUTS[format, depth]
    a, b, c = (rng.integers(-8, 9, shape) for shape in ((16, depth), (depth, 8), (16, 8)))
    i = np.arange(4)
    in_c = GROUP + 8 * (i // 2), 2 * MEMBER + i % 2
    fragments = (
        a[layout(np.arange(depth // 2))[0]].astype(DTYPES[format]),
        b[layout(np.arange(depth // 4))[1]].astype(DTYPES[format]),
        c[in_c].astype(np.float32),
    )
    got = multiplied(f"m16n8k{depth}.row.col.f32.{format}.{format}.f32", *fragments)
    np.testing.assert_array_equal(got, (a @ b + c)[in_c])


@pytest.mark.parametrize("format", ["s8.s8", "s8.u8", "u8.s8", "u8.u8"])
@pytest.mark.parametrize(("rows", "depth"), [(8, 16), (16, 16), (16, 32)])
def test_mma_of_bytes_wraps(rows, depth, format):
    rng, types = np.random.default_rng(0), [{"s": np.int8, "u": np.uint8}[x] for x in format[::3]]
    a = rng.integers(0, 256, (rows, depth)).astype(types[0])
    b = rng.integers(0, 256, (depth, 8)).astype(types[1])
    c = rng.choice([2**31 - 1, -(2**31), 5], (rows, 8)).astype(np.int32)
    i, j, n = np.arange(rows * depth // 32), np.arange(depth // 4), np.arange(rows // 4)
    in_a = GROUP + 8 * (i // 4 % 2), 4 * MEMBER + i % 4 + 16 * (i // 8)
    in_b = 4 * MEMBER + j % 4 + 16 * (j // 4), GROUP
    in_c = GROUP + 8 * (n // 2), 2 * MEMBER + n % 2
    got = multiplied(f"m{rows}n8k{depth}.row.col.s32.{format}.s32", a[in_a], b[in_b], c[in_c])
    np.testing.assert_array_equal(got, (a.astype(np.int32) @ b.astype(np.int32) + c)[in_c])


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(transposed):
    """Thread 8m + r names row r of matrix m. Here the rows lie in the opposite order."""
    matrices = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    body = (
        "mad.wide.u32 %x, %t, 16, %xs; ld.global.v4.b32 {%r1, %r2, %r3, %r4}, [%x];"
        "mov.u32 %r5, tile; sub.u32 %r6, 31, %t; mad.lo.u32 %r5, %r6, 16, %r5;"
        "st.shared.v4.b32 [%r5], {%r1, %r2, %r3, %r4}; bar.sync 0;"
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 "
        f"{registers(1, 4)}, [%r5]; {STORE}"
    )
    _, got = launch(kernel(body), 1, 32, matrices, np.zeros((32, 4, 2), np.uint16))
    place = (GROUP, 2 * MEMBER + np.arange(2))[:: -1 if transposed else 1]
    np.testing.assert_array_equal(got, matrices[:, *place].swapaxes(0, 1))
