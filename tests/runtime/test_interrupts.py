"""Ctrl-C reaches the caller, even where it lands in a finalizer."""

import _thread
import gc
import itertools
import operator
import signal
import sys
from functools import partial

import numpy as np
import pytest
from llvmlite.binding import ffi

import tensmith
import tensmith_runtime
from tensmith.backends.llvm.code_cache import KERNELS
from tensmith.backends.llvm.codegen import Job
from tensmith_dialect.types import F32
from tensmith_runtime.allocations import allocation_census
from tensmith_runtime.cuda.sim import Simulator
from tensmith_runtime.finalizers import interruptible, on_collection
from tensmith_runtime.gpu.array import DeviceArray

TEXT = """
func.func @main(%x: tensor<[N]xf32>) -> tensor<[N]xf32> {
  %w = graph.parameter {name = "w"} : tensor<1xf32>
  %y = graph.mul %x, %w
  return %y
}"""
# llvmlite's, those of weak collections, and that of a pool of threads.
FINALIZERS = {"__del__", "_remove", "remove", "weakref_cb"}


def build(**options):
    KERNELS.clear()
    return tensmith.compile(tensmith.parse(TEXT), constants={"w": np.ones(1, "f")}, **options)


OWNERS = {
    "program": build,
    "gpu program": partial(build, device="cuda-sim"),
    "result": lambda: build()(np.ones(4096, "f")),
    "device array": lambda: DeviceArray.empty(Simulator(), F32, (4,)),
}


@pytest.fixture(autouse=True)
def quiet():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.collect()
    gc.disable()  # so that the same finalizers run each time, and none of another test's
    # Hypothesis and JAX watch collections, and would take the signal in their own callbacks.
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    yield
    gc.callbacks[:] = callbacks
    gc.enable()
    signal.signal(signal.SIGINT, previous)


def live():
    return {kind: usage.live for kind, usage in allocation_census().items()}


def take_signals():
    """Python looks for signals where a function begins."""


def with_signal_pending(action, number=signal.SIGINT):
    """No Python instruction lies between the signal and `action`."""
    list(map(operator.call, (partial(_thread.interrupt_main, number), action)))
    take_signals()


def interrupt_each_frame(prepare, is_chosen=lambda frame: True):
    """Runs what `prepare` gives again and again, with an interrupt in one more frame each time."""
    for target in itertools.count():
        action, frames = prepare(), itertools.count()

        def profile(frame, event, _, frames=frames, target=target):
            if event == "call" and is_chosen(frame) and next(frames) == target:
                raise KeyboardInterrupt

        try:
            sys.setprofile(profile)
            action()
            sys.setprofile(None)
            take_signals()
        except KeyboardInterrupt:
            continue
        assert next(frames) <= target, f"frame {target} swallowed the interrupt"
        return target


@pytest.mark.parametrize("make", OWNERS.values(), ids=OWNERS)
def test_an_interrupt_waits_for_a_release(make):
    before, owners = live(), [make()]
    with pytest.raises(KeyboardInterrupt):
        with_signal_pending(owners.clear)
    assert live() == before


@pytest.mark.parametrize("name", ["program", "device array"])
def test_an_interrupt_within_a_release_is_raised_after_it(name):
    def is_chosen(frame):
        return frame.f_code.co_name in {*FINALIZERS, "_dispose", "free"}

    before = live()
    assert interrupt_each_frame(lambda: [OWNERS[name]()].clear, is_chosen) > 0
    assert live() == before


def test_no_finalizer_of_a_compilation_swallows_an_interrupt():
    build()
    assert interrupt_each_frame(lambda: build, lambda f: f.f_code.co_name in FINALIZERS) > 5
    assert build()(np.ones(2, "f")).tolist() == [1, 1]


def test_nor_one_that_a_failed_compilation_leaves_to_its_error(monkeypatch):
    def fail():
        try:
            build()
        except ZeroDivisionError as error:
            return [error].clear

    monkeypatch.setattr(Job, "code", lambda job: 1 / 0)
    assert interrupt_each_frame(fail, lambda f: f.f_code.co_name in FINALIZERS) > 0


def test_an_interrupt_in_llvmlite_leaves_its_lock_free_and_frees_nothing_twice():
    def is_chosen(frame):
        code = frame.f_code
        return code.co_filename == ffi.__file__ and code.co_name in ("__exit__", "detach")

    def prepare():
        assert not ffi.lib._lock._lock._is_owned()
        return build

    build()
    assert interrupt_each_frame(prepare, is_chosen) > 5
    gc.collect()


def test_no_finalizer_of_loading_swallows_an_interrupt(tmp_path):
    build().save(tmp_path / "a.tsm")
    load = partial(tensmith_runtime.load, tmp_path / "a.tsm")
    assert interrupt_each_frame(lambda: load, lambda f: f.f_code.co_name in FINALIZERS) > 2


def test_a_collected_cycle_passes_on_what_any_handler_raises():
    def time_out(number, frame):
        raise TimeoutError

    before, program = live(), build()
    program.itself = program
    del program
    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            with_signal_pending(gc.collect, signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert live() == before


def test_a_finalizers_own_error_is_reported_and_not_raised(monkeypatch):
    class Faulty:
        def __del__(self):
            raise ValueError

    seen = []
    monkeypatch.setattr(sys, "unraisablehook", hook := lambda report: seen.append(report.exc_type))
    on_collection(set(), lambda: 1 / 0)
    interruptible(lambda: bool(Faulty()))()
    assert seen == [ZeroDivisionError, ValueError]
    assert sys.unraisablehook is hook


def test_an_action_runs_once():
    runs, owner = [], set()
    release = on_collection(owner, lambda: runs.append("called"))
    on_collection(owner, lambda: runs.append("collected"))
    release()
    release()
    del owner
    assert runs == ["called", "collected"]
