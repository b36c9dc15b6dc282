"""What happens to the whole process: forks, signals, small stacks, idleness and exit."""

import _thread
import ctypes
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from llvmlite.binding import ffi

import tensmith
import tensmith_runtime
from tensmith.backends.llvm.codegen import Job, Machine
from tensmith.backends.registry import source_of
from tensmith.capsules import CapsuleModule
from tensmith.targets import host_cpu
from tensmith_dialect.support.lazy import cached_property
from tensmith_runtime import llvm_internals
from tests.runtime.process import TEXT, X, build, succeeds_in_a_child
from tests.support.planning import capsule, chain

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.mark.parametrize("hold", [lambda: ffi.lib._lock, llvm_internals.outside_llvmlites_lock])
def test_a_fork_waits_for_a_thread_that_is_inside_llvm(hold):
    entered, left = threading.Event(), []

    def linger():
        with hold():
            entered.set()
            time.sleep(0.05)
            left.append(True)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(linger)
        entered.wait()
        assert succeeds_in_a_child(lambda: left and np.array_equal(build()(X), 2 * X))


def test_a_child_does_not_wait_for_a_property_that_its_parent_was_computing():
    class Lazy:
        def __init__(self, compute):
            self.compute = compute

        @cached_property
        def value(self):
            return self.compute()

    meeting = threading.Barrier(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: Lazy(lambda: (meeting.wait(), meeting.wait())).value)
        meeting.wait()
        assert succeeds_in_a_child(lambda: Lazy(lambda: True).value)
        meeting.wait()


def test_ctrl_c_stops_one_long_launch():
    program = tensmith.compile(
        tensmith.parse("""
        func.func @main(%x: tensor<[N]x1xf32>, %y: tensor<[N]xf32>) -> tensor<[N]xf32> {
          %pairs = graph.mul %x, %y
          %waves = graph.sin %pairs
          %peaks = graph.reduce_max %waves {axes = [1], keepdims = false}
          return %peaks
        }"""),
        threads=2,
    )
    assert len(program.plan["launches"]) == 1
    x, out = np.ones(2**19, "f"), np.zeros(2**19, "f")  # about a minute's work

    def interrupt():
        while not out.any():
            time.sleep(0.001)
        _thread.interrupt_main()

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        program.run({"x": x[:, None], "y": x}, out=out)
    assert not out.all()
    assert program(x[:2, None], 0 * x[:2]).tolist() == [0, 0]


def test_ctrl_c_just_before_a_provider_runs_is_not_lost():
    modules = [CapsuleModule("m", [capsule()])]
    program = tensmith.compile(chain("relu {}"), modules=modules, provider="only:mine")
    # `map` makes both calls with no bytecode between them, so the provider's is the first to run.
    raise_signal = ctypes.CDLL(None)["raise"]
    steps = functools.partial(raise_signal, signal.SIGINT), functools.partial(program, X[0, :4])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(map(functools.partial.__call__, steps))
    finally:
        signal.signal(signal.SIGINT, before)
    assert program(np.ones(4, "f")).tolist() == [1] * 4


def test_a_job_that_an_interrupt_closed_is_not_run():
    machine = Machine(host_cpu())
    job = Job(source_of(tensmith.parse(TEXT), host_cpu()), machine.layout, assembly=False)
    job.close()
    job.run(machine)
    assert job._buffer is None


def test_a_program_with_many_sizes_runs_on_a_small_stack():
    executable = build().executable
    first, *rest = executable.launches
    many = (*first.sizes, *range(1000, 1100))
    idle = [
        replace(first, tasks=0, sizes=(*(n * 10**6 + size for size in many),)) for n in range(200)
    ]
    program = tensmith_runtime.load(replace(executable, launches=(first, *rest, *idle)))
    assert 8 * program._table.register_count > 2**17

    def call():
        threading.stack_size(2**17)
        with ThreadPoolExecutor(1) as pool:
            return np.array_equal(pool.submit(program, X).result(), 2 * X)

    assert succeeds_in_a_child(call)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_idle_pool_sleeps():
    def states():
        tasks = {*Path("/proc/self/task").iterdir()} - {Path(f"/proc/self/task/{os.getpid()}")}
        return [(task / "stat").read_text().rpartition(") ")[2][0] for task in tasks]

    def falls_asleep():
        build(threads=5)(X)
        while states() != ["S"] * 4:  # or else the alarm ends it
            time.sleep(0.001)
        return True

    assert succeeds_in_a_child(falls_asleep)


def test_python_exits_while_threads_call_and_compile():
    script = f"""
import atexit, itertools, threading, numpy as np, tensmith
def build(n):
    return tensmith.compile(tensmith.parse({TEXT!r}.replace("512", str(n))), threads=3)
program, x, meeting = build(512), np.ones((4096, 512), "f"), threading.Barrier(4)
def forever(action):
    for n in itertools.count(1):
        action(n)
        n == 1 and meeting.wait()
for action in (build, lambda n: program(x), lambda n: program(x)):
    threading.Thread(target=forever, args=[action], daemon=True).start()
atexit.register(lambda: print(build(3)(x[:1, :3]).sum()))
meeting.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "6.0\n", "")
