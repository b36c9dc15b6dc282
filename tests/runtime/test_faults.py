"""A fault at each seam that owns a resource: nothing leaks, and the next attempt works.

The tests replace the function at the seam, so the product has no switch for this. native_test.c
does the same for the C runtime, and tests/runtime/cuda for the driver.
"""

import errno
import gc
import os
import signal
import sys
import threading

import llvmlite.binding as llvm
import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith.backends.llvm import codegen
from tensmith.backends.llvm.code_cache import KERNELS
from tensmith_runtime import _native, cpu
from tensmith_runtime.cuda.sim import Simulator
from tensmith_runtime.saved import container
from tests.runtime.process import succeeds_in_a_child
from tests.runtime.saved.programs import assert_runs, compiled

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
NO_SPACE = OSError(errno.ENOSPC, "No space left on device")
# Small, with weights that a program of their own transforms first.
SCALED = """
func.func @main(%x: tensor<[N]x512xf32>, %w: tensor<512xf32>) -> tensor<[N]x512xf32> {
  %scale = graph.neg %w
  %y = graph.mul %x, %scale
  return %y
}"""


def held():
    gc.collect()
    census = {kind: usage.live for kind, usage in tensmith.allocation_census().items()}
    return census, threading.active_count(), len(os.listdir("/dev/fd")), gc.get_threshold()


def compile_and_call(device="cpu"):
    constants = {"w": np.full(512, 3, "f")}
    program = tensmith.compile(tensmith.parse(SCALED), constants=constants, device=device)
    assert (program(np.ones((2, 512), "f")) == -3).all()


@pytest.mark.parametrize(
    ("owner", "name", "fault", "outcome"),
    [
        (_native, "allocate", MemoryError(), tensmith.ResourceError),
        (llvm, "create_lljit_compiler", RuntimeError("no memory"), tensmith.ResourceError),
        (llvm.JITLibraryBuilder, "link", RuntimeError("no memory"), tensmith.ResourceError),
        (threading.Thread, "start", RuntimeError("can't start new thread"), None),
        (threading.Thread, "start", KeyboardInterrupt(), KeyboardInterrupt),
        (llvm, "create_context", KeyboardInterrupt(), KeyboardInterrupt),
        (codegen.Job, "code", KeyboardInterrupt(), KeyboardInterrupt),
        (cpu, "describe", KeyboardInterrupt(), KeyboardInterrupt),
        (os, "replace", NO_SPACE, None),
        (os, "replace", KeyboardInterrupt(), KeyboardInterrupt),
        (Simulator, "allocate", tensmith.ResourceError("full"), tensmith.ResourceError),
        (Simulator, "upload", tensmith.ResourceError("lost"), tensmith.ResourceError),
        (Simulator, "launch", KeyboardInterrupt(), KeyboardInterrupt),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_use_of_a_seam_fails_in_its_turn(cache, monkeypatch, owner, name, fault, outcome):
    def faulty(*arguments, **named):
        uses.append(name)
        if len(uses) == failing:
            raise type(fault)(*fault.args)
        return real(*arguments, **named)

    def attempt():
        uses.clear(), KERNELS.clear(), cache.clear(with_tuning=True)
        compile_and_call("cuda-sim" if owner is Simulator else "cpu")

    real, uses, failing = getattr(owner, name), [], 0
    monkeypatch.setattr(owner, name, faulty)
    attempt()
    before, count = held(), 1 if name == "start" else len(uses)  # a later thread may not be needed
    assert uses
    for failing in range(1, count + 1):  # noqa: B007 (`faulty` reads it)
        if outcome is None:
            attempt()
        else:
            with pytest.raises(outcome):
                attempt()
        assert not list(cache.path.glob("*.partial"))
    assert held() == before
    failing = 0
    compile_and_call()


@pytest.mark.parametrize("written", [0, 1])
def test_a_process_that_is_killed_while_it_writes_the_cache(cache, monkeypatch, written):
    def killed_halfway(value):
        if len(cache.entries()) < written:
            return pieces_of(value)
        whole = b"".join(pieces_of(value))
        monkeypatch.setattr(os, "replace", kill)
        return [whole[: len(whole) // 2]]

    def kill(*paths):
        os.kill(os.getpid(), signal.SIGKILL)

    def child():
        monkeypatch.setattr(container, "pieces_of", killed_halfway)
        compile_and_call()
        return True

    pieces_of = container.pieces_of
    assert not succeeds_in_a_child(child)
    assert [entry.kind for entry in cache.entries()].count("partial") == 1
    for state in ("miss", "hit"):
        program = tensmith.compile(tensmith.parse(SCALED), constants={"w": np.full(512, 3, "f")})
        assert program.timing.disk_cache == state and (program(np.ones((1, 512), "f")) == -3).all()
    cache.clear(with_tuning=False)
    assert not os.listdir(cache.path)


def test_a_save_that_fails_keeps_the_earlier_file(tmp_path, monkeypatch):
    def cut_short(value):
        yield b"half"
        raise NO_SPACE

    compiled().save(tmp_path / "model.tsm")
    monkeypatch.setattr(container, "pieces_of", cut_short)
    with pytest.raises(tensmith.ResourceError, match="No space left"):
        compiled().save(tmp_path / "model.tsm")
    assert os.listdir(tmp_path) == ["model.tsm"]
    assert_runs(tensmith_runtime.load(tmp_path / "model.tsm"))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_call_for_which_the_system_has_no_memory():
    import resource

    def child():
        before, limits = held(), resource.getrlimit(resource.RLIMIT_AS)
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, limits[1]))
        with pytest.raises(tensmith.ResourceError, match="do not fit in memory"):
            program(ids, 0, 1, state)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert_runs(program)
        return held() == before

    program, ids, state = compiled(), np.zeros(2**24, np.int64), np.zeros((2**24, 8), "f")
    assert succeeds_in_a_child(child)
