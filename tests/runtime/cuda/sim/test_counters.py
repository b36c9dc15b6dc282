import numpy as np
import pytest

from tensmith_runtime.cuda.sim import Counters, Simulator
from tensmith_runtime.cuda.sim.memory.heap import BLANK
from tensmith_runtime.cuda.sim.scheduler import Launch
from tests.runtime.cuda.sim.launching import kernel, line_of, run


def counters_of(setup, access, blocks=3, threads=64):
    gpu, body = Simulator(), f"{setup}\n{access}"
    run(body, blocks, threads, np.zeros(8192, np.uint32), simulator=gpu)
    return gpu.launches[-1].by_line[line_of(kernel(body), access)]


@pytest.mark.parametrize(
    ("stride", "shift", "sectors", "excess"),
    [(0, 0, 1, 0), (4, 0, 4, 0), (4, 4, 5, 0), (8, 0, 8, 3), (128, 0, 32, 27)],
)
@pytest.mark.parametrize("index", ["%t", "%r0"])
def test_sectors_of_each_of_six_warps(index, stride, shift, sectors, excess):
    setup = f"mad.wide.u32 %d1, {index}, {stride}, %xs;"
    loads = counters_of(setup, f"ld.global.u32 %r1, [%d1+{shift}];")
    assert loads == Counters(load_requests=6, load_sectors=6 * sectors, excess_sectors=6 * excess)
    stores = counters_of(setup, f"st.global.u32 [%d1+{shift}], 0;")
    assert stores == Counters(
        store_requests=6, store_sectors=6 * sectors, excess_sectors=6 * excess
    )


def test_idle_threads_count_for_nothing():
    counters = counters_of("setp.lt.u32 %p1, %r0, 41;", "@%p1 ld.global.u32 %r1, [%x];")
    assert counters == Counters(load_requests=2, load_sectors=6)


@pytest.mark.parametrize(
    ("type", "stride", "conflicts"),
    [
        ("u32", 0, 0),
        ("u32", 4, 0),
        ("u32", 8, 1),
        ("u32", 128, 31),
        ("u32", 132, 0),
        ("u8", 1, 0),
        ("u16", 64, 15),
        ("u64", 8, 0),
        ("u64", 16, 2),
        ("v4.u32", 16, 0),
        ("v4.u32", 128, 28),
    ],
)
def test_bank_conflicts_of_each_of_three_warps(type, stride, conflicts):
    setup = f"mov.u32 %r2, tile; mad.lo.u32 %r2, %t, {stride}, %r2; setp.lt.u32 %p1, %t, 32;"
    value = "{0, 0, 0, 0}" if "v4" in type else "0"
    counters = counters_of(setup, f"@%p1 st.shared.{type} [%r2], {value};")
    assert counters == Counters(shared_requests=3, bank_conflicts=3 * conflicts)


def test_a_launch_sums_its_lines_and_the_trips_of_a_loop():
    gpu = Simulator()
    body = """mov.u32 %r2, 0;
        again: ld.global.u32 %r1, [%x]; add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 5;
        @%p1 bra again;"""
    run(body, 2, 32, simulator=gpu)
    (record,) = gpu.launches
    assert (record.kernel, record.grid, record.block) == ("k", (2, 1, 1), (32, 1, 1))
    assert len(record.by_line) == 2
    assert record.total == Counters(10, 40, 2, 8)


def test_a_sample_of_a_huge_grid_needs_no_memory_and_stops_at_its_budget():
    gpu, grid, block = Simulator(), (10**6, 1, 1), (32, 1, 1)
    body = "again: ld.global.u32 %r1, [%x]; st.global.u32 [%y], 1; setp.{}.u32 %p1, %r1, 0;"
    records = [
        gpu.run(
            gpu.load(kernel(body.format(test) + "@%p1 bra again;")),
            "k",
            Launch(grid, block, [BLANK, BLANK], 0, sample=[7, 999_999], budget=100),
        )
        for test in ("ne", "eq")
    ]
    assert (records[0].total, records[0].is_cut_short) == (Counters(2, 8, 2, 8), False)
    assert records[1].is_cut_short
    assert 20 < records[1].total.load_requests < 60


def test_only_the_latest_launches_are_kept():
    gpu = Simulator()
    module = gpu.load(".entry k() { ret; }")
    for blocks in range(1, 1101):
        gpu.launch(module, "k", (1 + (blocks == 1100), 1, 1), (1, 1, 1), [])
    assert len(gpu.launches) == 1024
    assert gpu.launches[-1].grid == (2, 1, 1)
