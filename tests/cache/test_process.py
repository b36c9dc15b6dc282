"""Within one process: the kernel cache, the time census and the allocation census."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tensmith.backends.llvm.code_cache import KERNELS, KernelCache
from tensmith.backends.llvm.codegen import Job
from tensmith_runtime import timing
from tests.support.decisions import DECISIONS
from tests.support.planning import DENSE, chain, dense_inputs

X = np.arange(4, dtype="f")


def counts(program):
    return program.timing.kernels_compiled, program.timing.kernels_reused


def test_a_kernel_is_compiled_once_whatever_program_it_is_in():
    KERNELS.clear()
    assert counts(tensmith.compile(chain("softmax {}"))) == (1, 0)
    assert counts(
        tensmith.compile(chain("cumsum {} {axis = 0}", "materialize {}", "softmax {}"))
    ) == (1, 1)
    assert counts(tensmith.compile(chain("softmax {}"), device="cuda-sim")) == (1, 0)
    zero, minus_zero = (tensmith.compile(chain(f"mul {{}}, {n}")) for n in ("0.0", "-0.0"))
    assert (np.signbit(zero(X)).any(), np.signbit(minus_zero(X)).all()) == (False, True)


def test_it_drops_what_was_used_longest_ago():
    cache = KernelCache(3500)
    for key in b"a", b"b", b"c", b"a", b"d":
        cache.get(key) or cache.put(key, bytes(900))
    cache.put(b"huge", bytes(4000))
    assert [key for key in (b"a", b"b", b"c", b"d", b"huge") if cache.get(key)] == [
        b"a",
        b"c",
        b"d",
    ]
    assert 2700 <= cache.bytes <= 3500


def test_eviction_breaks_no_program_that_threads_compile_and_call(monkeypatch):
    monkeypatch.setattr(KERNELS, "limit", 3000)
    with ThreadPoolExecutor(4) as pool:
        programs = [*pool.map(lambda n: tensmith.compile(chain(f"add {{}}, {n}.25")), range(12))]
    assert KERNELS.bytes <= 3000
    KERNELS.clear()
    gc.collect()
    assert [program(X)[0] for program in programs] == [n + 0.25 for n in range(12)]


def test_it_compiles_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    KERNELS.clear()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    program = tensmith.compile(chain("neg {}", "materialize {}", "abs {}"))
    assert (program(X).tolist(), counts(program)) == (X.tolist(), (2, 0))


def test_the_compilations_thread_takes_the_kernels_that_llvms_has_not_begun(monkeypatch):
    def run(job, machine):
        if threading.current_thread() is threading.main_thread():
            helped.set()
        assert helped.wait(10)
        usual(job, machine)

    helped, usual = threading.Event(), Job.run
    KERNELS.clear()
    monkeypatch.setattr(Job, "run", run)
    program = tensmith.compile(chain("neg {}", "materialize {}", "abs {}"))
    assert (program(X).tolist(), counts(program)) == (X.tolist(), (2, 0))


def test_a_compilation_leaves_the_collector_and_the_threads_as_they_were():
    before = gc.get_threshold(), threading.active_count()
    tensmith.compile(chain("add {}, 123.5"))
    with pytest.raises(tensmith.CompileError):
        tensmith.compile(chain("neg {}"), dims={"Q": 1})
    assert (gc.get_threshold(), threading.active_count()) == before


def test_a_stage_does_not_count_the_stages_inside_it(monkeypatch):
    monkeypatch.setattr(timing.time, "perf_counter", iter([0, 1, 3, 7, 10, 11]).__next__)
    times = tensmith.Timing()
    with times.stage("outer"), times.stage("inner"):
        pass
    with times.stage("inner"):
        pass
    monkeypatch.undo()
    assert (times.seconds, times.total) == ({"outer": 5, "inner": 3}, 8)


def live():
    gc.collect()
    return {kind: usage.live for kind, usage in tensmith.allocation_census().items()}


@pytest.mark.parametrize(("device", "during_call"), [("cpu", "workspace"), ("cuda-sim", "device")])
def test_the_census_follows_a_programs_life(device, during_call):
    inputs, start = dense_inputs(100), live()
    program = tensmith.compile(tensmith.parse(DENSE), constants={"w": inputs["w"]}, device=device)
    executable, held = program.executable, live()
    weights = sum(array.nbytes for array in executable.constants)
    assert weights >= inputs["w"].nbytes
    assert {kind: held[kind] - start[kind] for kind in start} == {
        "code": len(executable.code) + sum(map(len, {*executable.objects.values()})),
        "constants": weights,
        "workspace": 0,
        "device": 0 if device == "cpu" else weights,
    }
    tensmith.allocation_census(reset_peaks=True)
    assert tensmith.allocation_census()[during_call].peak == held[during_call]
    program(inputs["x"])
    assert tensmith.allocation_census()[during_call].peak >= held[during_call] + 100 * 24 * 4
    assert live() == held
    del program, executable
    assert live() == start


def test_the_census_counts_what_a_call_allocates_as_it_runs():
    program, x = tensmith.compile(DECISIONS["growing"].module()), np.zeros(2000, "f")
    before = tensmith.allocation_census(reset_peaks=True)["workspace"].live
    grown = program(x, len(x))
    usage = tensmith.allocation_census()["workspace"]
    assert grown.nbytes <= usage.peak - before <= 5 * grown.nbytes and usage.live == before


def test_a_thousand_programs_leave_nothing_behind():
    def resident():
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")

    def compile_and_drop(numbers):
        for n in numbers:  # one in ten is new to LLVM
            weights = {"w": np.full(16384, n, "i")}
            assert tensmith.compile(modules[n // 10], constants=weights)()[0] == n + n // 10

    modules = [
        tensmith.parse(f"""
        func.func @main(%w: tensor<16384xi32>) -> tensor<16384xi32> {{
          %y = graph.add %w, {n}
          return %y
        }}""")
        for n in range(105)
    ]
    compile_and_drop(range(1000, 1050))
    start, is_linux = live(), os.path.exists("/proc/self/statm")
    before = is_linux and resident()
    compile_and_drop(range(1000))
    assert live() == start
    # The constants alone would be 64 MB, and the linkers more.
    assert not is_linux or resident() - before < 4 << 20
