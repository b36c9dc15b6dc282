"""A kernel's loops ask whether to stop after a bounded amount of work, however they nest."""

import functools
import signal
from unittest import mock

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith.targets import TARGETS
from tests.plan.foreign import ARCHITECTURE, Emulator
from tests.support.fences import FencedProgram, fenced_scratch
from tests.support.programs import module_of

PERIOD = 2**16
ADD = "%v = graph.add %u, 1; graph.yield %v"
# Each adds its own work to `%start`. The function gives that, where `%steps` and M are both n.
LOOPS = {
    "counted": (f"%end = graph.for %t to %steps iter_args(%u = %start) {{ {ADD} }}", lambda n: n),
    "while": (
        "%end = graph.while iter_args(%u = %start) { %go = graph.less %u, %steps; "
        f"graph.condition %go }} do {{ {ADD} }}",
        lambda n: n,
    ),
    "repeat": (
        f'%end = graph.repeat {{index = "$t", steps = "M"}} iter_args(%u = %start) {{ {ADD} }}',
        lambda n: n,
    ),
    "three deep": (
        "%end = graph.for %p to 7 iter_args(%a = %start) { "
        "%d = graph.for %q to 9 iter_args(%b = %a) { "
        f"%c = graph.for %t to %steps iter_args(%u = %b) {{ {ADD} }}; "
        "graph.yield %c }; graph.yield %d }",
        lambda n: 63 * n,
    ),
    "a sum in each step": (
        '%end = graph.repeat {index = "$t", steps = 50} iter_args(%u = %start) { '
        '%one = kernel.read %ones {at = ["$j"]}; %term = graph.add %one, %u; '
        '%own = graph.sub %term, %u; %sum = kernel.reduce %own {kind = "sum", axes = ["$j"]}; '
        "%v = graph.add %u, %sum; graph.yield %v }",
        lambda n: 50 * n,
    ),
}
each_loop = pytest.mark.parametrize("name", LOOPS)


def module_for(name):
    loop = LOOPS[name][0]
    axes = '["$i", "$j"], extents = ["N", "M"]' if "$j" in loop else '["$i"], extents = ["N"]'
    body = (
        f"%r = kernel.compute %x, %y, %n {{axes = {axes}}} "
        "do(%in: tensor<[N]xi64>, %ones: tensor<[M]xi64>, %count: tensor<i64>) { "
        '%start = kernel.read %in {at = ["$i"]}; %steps = kernel.read %count {at = []}; '
        f'{loop}; kernel.write %end {{at = ["$i"]}} }} : tensor<[N]xi64>; return %r'
    )
    return module_of(body, "[N]xi64", x="[N]xi64", y="[M]xi64", n="i64")


def inputs_for(length, n):
    return {"x": np.zeros(length, np.int64), "y": np.ones(n, np.int64), "n": np.int64(n)}


@functools.cache
def fenced(name):
    with fenced_scratch(at_end=True):
        return FencedProgram(compile_module(module_for(name), Options()), 1, at_end=True)


@each_loop
def test_no_step_is_lost_between_stretches(name):
    for n in 0, 1, PERIOD // 3, PERIOD - 1, PERIOD, PERIOD + 1, 2 * PERIOD + 5:
        for length in 1, 11:
            assert fenced(name)(**inputs_for(length, n)).tolist() == [LOOPS[name][1](n)] * length


@each_loop
def test_polls_follow_the_work(name):
    for n in 100, PERIOD // 3, 2 * PERIOD:
        with mock.patch.object(fenced(name), "is_stopped", return_value=False) as poll:
            fenced(name)(**inputs_for(1, n))
        periods = LOOPS[name][1](n) // PERIOD
        assert periods // 2 <= poll.call_count <= 2 * periods + 63


@each_loop
def test_a_yes_leaves_all_loops(name):
    with mock.patch.object(fenced(name), "is_stopped", return_value=True) as poll:
        fenced(name)(**inputs_for(1, 5 * PERIOD))
    assert poll.call_count == 1


@pytest.mark.parametrize(("threads", "length"), [(1, 1), (1, 2**20), (3, 2**20)])
def test_ctrl_c_ends_an_endless_loop_of_a_saved_program(threads, length, tmp_path):
    tensmith.compile(module_for("while")).save(tmp_path / "a.tsm")
    program = tensmith_runtime.load(tmp_path / "a.tsm", threads=threads)
    inputs = inputs_for(length, 3)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            program(**{**inputs, "n": np.int64(2**62)})
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert (program(**inputs) == 3).all()


def test_a_long_loop_on_the_other_architecture(tmp_path):
    target = next(x for x in TARGETS.values() if getattr(x, "architecture", "") == ARCHITECTURE)
    executable = compile_module(module_for("while"), Options("default", target))
    program = Emulator(tmp_path).load(executable)
    assert program(**inputs_for(3, PERIOD + 1)).tolist() == [PERIOD + 1] * 3


def test_a_long_step_with_an_inner_loop_compiles():
    chain = "; ".join(f"%v{n + 1} = graph.add %v{n}, %u" for n in range(300))
    inner = f"%w = graph.for %t to %steps iter_args(%v0 = %u) {{ {chain}; graph.yield %v300 }}"
    body = (
        f"%y = graph.for %s to %steps iter_args(%u = %x) {{ {inner}; graph.yield %w }}; return %y"
    )
    program = tensmith.compile(module_of(body, "[N]xi64", x="[N]xi64", steps="i64"))
    assert [launch.polls for launch in program.executable.launches] == [True]
    assert program(np.array([1, 2]), 2).tolist() == [601**2, 2 * 601**2]
