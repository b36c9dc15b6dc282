"""Divergence, and what threads do together."""

import numpy as np
import pytest

from tests.runtime.cuda.sim.launching import kernel, launch, run

T = np.arange(128)
LANE, FIRST = T % 32, T - T % 32


def test_threads_reconverge_whatever_the_order_of_the_text():
    """Collatz steps, laid out backwards, twice over with a barrier and a shuffle in between."""
    got = run(
        """mov.u32 %r1, 0; mov.u32 %r5, 0; bra outer;
        join: bar.sync 0; shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1;
            add.u32 %r5, %r5, 1; setp.lt.u32 %p3, %r5, 2; @%p3 bra outer; bra done;
        odd: mad.lo.u32 %r2, %r2, 3, 1; bra head;
        even: shr.u32 %r2, %r2, 1; bra head;
        head: setp.eq.u32 %p1, %r2, 1; @%p1 bra join;
            add.u32 %r1, %r1, 1; and.b32 %r3, %r2, 1; setp.eq.u32 %p2, %r3, 1;
            @%p2 bra odd; bra even;
        outer: add.u32 %r2, %r0, 1; bra head;
        done:""",
        blocks=2,
        threads=64,
    )

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    assert got.tolist() == [steps(t + 1) + steps((t ^ 1) + 1) for t in range(128)]


def test_a_thread_that_continues_early_waits_for_the_others():
    body = """mov.u32 %r1, 0; mov.u32 %r2, 0;
        head: bar.red.popc.u32 %r3, 0, 1; add.u32 %r1, %r1, %r3; add.u32 %r2, %r2, 1;
        setp.eq.u32 %p1, %r2, 3; @%p1 bra done;
        setp.lt.u32 %p2, %t, 5; @%p2 bra head;
        add.u32 %r1, %r1, 1000; bra head;
        done:"""
    assert run(body, threads=40).tolist() == [120] * 5 + [2120] * 35


def test_a_barrier_waits_for_threads_that_are_in_an_inner_loop_with_the_same_header():
    body = """mov.u32 %r1, 0; mov.u32 %r2, 0;
        head: add.u32 %r2, %r2, 1; setp.le.u32 %p1, %r2, %t; @%p1 bra head;
        bar.red.popc.u32 %r3, 0, 1; add.u32 %r1, %r1, %r3; mov.u32 %r2, 0;
        setp.lt.u32 %p2, %r1, 100; @%p2 bra head;"""
    assert run(body, blocks=2, threads=64).tolist() == [128] * 128


def test_loop_with_two_entries():
    body = """mov.u32 %r1, 0; setp.lt.u32 %p1, %t, 7; @%p1 bra second;
        first: add.u32 %r1, %r1, 10;
        second: add.u32 %r1, %r1, 1; setp.lt.u32 %p2, %r1, 30; @%p2 bra first;"""
    assert run(body).tolist() == [34] * 7 + [33] * 25


def test_every_thread_of_many_batches_runs_once():
    got = run("ld.global.u32 %r1, [%x];", blocks=1500, threads=33)
    np.testing.assert_array_equal(got, 100 + np.arange(1500 * 33))


COOPERATION = {
    "shfl.sync.bfly.b32 %r1, %r0, 5, 31, -1;": T ^ 5,
    "shfl.sync.up.b32 %r1, %r0, 3, 0, -1;": np.where(LANE >= 3, T - 3, T),
    "shfl.sync.down.b32 %r1, %r0, 3, 31, -1;": np.where(LANE < 29, T + 3, T),
    "shfl.sync.down.b32 %r1, %r0, 3, 0x181f, -1;": np.where(T % 8 < 5, T + 3, T),
    "shfl.sync.up.b32 %r2|%p1, %r0, 2, 0x1800, -1; selp.u32 %r1, 1, 0, %p1;": T % 8 >= 2,
    "shfl.sync.idx.b32 %r1, %r0, 35, 31, -1;": FIRST + 3,
    "shfl.sync.idx.b32 %r1, %t, %block, 0x101f, -1;": T % 64 // 16 * 16 + T // 64,
    "vote.sync.ballot.b32 %r1, %p1, -1;": np.repeat([2**32 - 1, 0xFF, 0, 0], 32),
    "vote.sync.all.pred %p2, %p1, -1; selp.u32 %r1, 1, 0, %p2;": T < 32,
    "vote.sync.any.pred %p2, !%p1, -1; selp.u32 %r1, 1, 0, %p2;": T >= 32,
    "vote.sync.uni.pred %p2, %p1, -1; selp.u32 %r1, 1, 0, %p2;": FIRST != 32,
    "mov.u32 %r1, 0; @%p1 activemask.b32 %r1;": np.repeat([2**32 - 1, 0xFF, 0], [32, 8, 88]),
    "redux.sync.add.u32 %r1, %r0, -1;": 32 * FIRST + 496,
    "redux.sync.min.s32 %r1, %r0, -1;": FIRST,
    "bar.red.popc.u32 %r1, 0, %p1;": 40 * (T < 64),
    "bar.red.or.pred %p2, 0, %p1; selp.u32 %r1, 1, 0, %p2;": T < 64,
    "barrier.cta.red.and.aligned.pred %p2, 0, !%p1; selp.u32 %r1, 1, 0, %p2;": T >= 64,
    "mov.u32 %r1, %lanemask_lt;": (1 << LANE) - 1,
    "mov.u32 %r1, %lanemask_gt;": 2**32 - (2 << LANE),
    "mov.u32 %r1, %warpid;": T // 32 % 2,
    "atom.global.add.u32 %r1, [%xs], 2;": 100 + 2 * T,
    "atom.global.cas.b32 %r1, [%xs], 100, %r0;": 100 * (T == 0),
    "atom.max.u32 %r1, [%xs], %r0;": np.maximum(T - 1, 100),
    "st.shared.u32 [tile], 0; bar.sync 0; atom.shared.inc.u32 %r1, [tile], 9;": T % 64 % 10,
}


@pytest.mark.parametrize("body", COOPERATION)
def test_cooperation(body):
    got = run("setp.lt.u32 %p1, %r0, 40;" + body, blocks=2, threads=64)
    np.testing.assert_array_equal(got, COOPERATION[body])


def test_one_generic_access_reaches_every_space_and_two_allocations():
    body = """cvt.u64.u32 %d1, %cell; cvta.shared.u64 %d1, %d1;
        mov.u64 %d2, depot; cvta.local.u64 %d2, %d2;
        setp.lt.u32 %p1, %t, 8; setp.lt.u32 %p2, %t, 16; setp.lt.u32 %p3, %t, 24;
        selp.u64 %d3, %x, %y, %p3; selp.u64 %d3, %d2, %d3, %p2; selp.u64 %d3, %d1, %d3, %p1;
        st.u32 [%d3], %r0; ld.u32 %r1, [%d3]; st.global.u32 [%y], %r1;"""
    x, y = launch(kernel(body), 2, 32, np.zeros(64, np.uint32), np.zeros(64, np.uint32))
    assert y.tolist() == list(range(64))
    assert x.tolist() == [t * (16 <= t % 32 < 24) for t in range(64)]


def test_shared_addresses_that_differ_by_block():
    body = """mad.lo.u32 %r2, %block, 128, %cell; st.shared.u32 [%r2], %r0; bar.sync 0;
        xor.b32 %r2, %r2, 4; ld.shared.u32 %r1, [%r2];"""
    np.testing.assert_array_equal(run(body, blocks=4), T ^ 1)


def test_copies_land_by_group_and_fill_with_zeros():
    body = """min.u32 %r2, %t, 4;
        cp.async.ca.shared.global [%cell], [%x], 4, %r2; cp.async.commit_group;
        cp.async.ca.shared.global [%cell+128], [%x+4096], 4, 0; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.u32 %r1, [%cell];
        cp.async.wait_group 0; ld.shared.u32 %r3, [%cell+128]; or.b32 %r1, %r1, %r3;"""
    got = run(body, x=np.full(32, 0x44332211, np.uint32))
    assert got.tolist() == [0, 0x11, 0x2211, 0x332211] + [0x44332211] * 28


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(transposed):
    """Two matrices, whose rows are given in reverse."""
    body = f"""ld.global.u32 %r2, [%x]; ld.global.u32 %r3, [%x+128];
        st.shared.u32 [%cell], %r2; st.shared.u32 [%cell+128], %r3; bar.sync 0;
        mov.u32 %r4, tile+240; mad.lo.s32 %r4, %t, -16, %r4;
        ldmatrix.sync.aligned.m8n8.x2{".trans" * transposed}.shared.b16 {{%r2, %r1}}, [%r4];"""
    x = np.arange(128, dtype=np.uint16)
    second = x.reshape(16, 8)[::-1][8:]
    matrix = second.T if transposed else second
    expected = [[matrix[lane >> 2, lane % 4 * 2 + i] for i in (0, 1)] for lane in range(32)]
    assert run(body, x=x).view(np.uint16).reshape(32, 2).tolist() == expected


@pytest.mark.parametrize(
    ("type", "depth"), [("f16", 8), ("f16", 16), ("bf16", 8), ("tf32", 4), ("tf32", 8)]
)
def test_mma_by_the_row_and_column_of_each_element(type, depth):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 10, shape) for shape in ((16, depth), (depth, 8), (16, 8)))

    def words(values):
        wide = np.array(values, np.float32)
        if type == "tf32":
            return wide.view(np.uint32) | 0x1FFF  # bits that the instruction ignores
        narrow = wide.astype(np.float16) if type == "f16" else wide.view(np.uint16)[1::2].copy()
        return narrow.view(np.uint32)

    def fragments(lane):
        g, t = divmod(lane, 4)
        if type == "tf32":
            left = [a[g + i % 2 * 8, t + i // 2 * 4] for i in range(depth // 2)]
            right = [b[t + i * 4, g] for i in range(depth // 4)]
        else:
            left = [a[g + (i & 2) * 4, 2 * t + i % 2 + i // 4 * 8] for i in range(depth // 2)]
            right = [b[2 * t + i % 2 + i // 2 * 8, g] for i in range(depth // 4)]
        total = np.array([c[g + i // 2 * 8, 2 * t + i % 2] for i in range(4)], np.float32)
        return np.concatenate([total.view(np.uint32), words(left), words(right)])

    x = np.array([fragments(lane) for lane in range(32)]).T.copy()
    names = [f"%r{at + 1}" for at in range(len(x))]
    split = 4 + (len(x) - 4) * 2 // 3
    total, left, right = (", ".join(n) for n in (names[:4], names[4:split], names[split:]))
    body = "".join(f"ld.global.b32 {name}, [%x+{128 * at}];" for at, name in enumerate(names))
    body += f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{type}.{type}.f32"
    body += f" {{{total}}}, {{{left}}}, {{{right}}}, {{{total}}};"
    body += "".join(f"st.global.b32 [%y+{128 * at}], {names[at]};" for at in range(4))
    _, y = launch(kernel(body), 1, 32, x, np.zeros((4, 32), np.float32))
    d = a @ b + c
    assert y.tolist() == [
        [d[t // 4 + i // 2 * 8, t % 4 * 2 + i % 2] for t in range(32)] for i in range(4)
    ]
