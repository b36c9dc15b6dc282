"""Launches are recorded as CUDA graphs, whose replays give what the launches would."""

import functools
import gc
from collections import Counter

import numpy as np
import pytest

import tensmith
from tensmith_runtime import load
from tensmith_runtime.gpu import replay
from tests.runtime.cuda.fake import Result
from tests.runtime.cuda.programs import EMBED, STEPS, assert_embeds, compiled, embed_inputs, stepped
from tests.runtime.cuda.test_dlpack import Foreign

LAYERS = """
func.func @main(%x: tensor<[N]x8xf32>, %m: tensor<8x8xf32>) -> tensor<[N]x8xf32> {
  %a = graph.matmul %x, %m
  %b = graph.matmul %a, %m
  %c = graph.matmul %b, %m
  return %c
}
"""
# Three buffers rotate, and %shift is the same in every step or follows the step's number.
LEAPFROG = """
func.func @main(%a: tensor<[N]xi64>, %n: tensor<i64>) -> tensor<[N]xi64> {{
  %last, %before = graph.for %i to %n iter_args(%x = %a, %y = %a) {{
    %rolled = graph.pad %x {{pads = [1, -1], mode = "wrap"}}
    %back = graph.pad %y {{pads = [-1, 1], mode = "wrap"}}
    %sum = graph.add %rolled, %back
    %next = graph.add %sum, {shift}
    graph.yield %next, %x
  }}
  return %last
}}
"""
HALVING = """
func.func @main(%x: tensor<[N]xf32>) -> tensor<[N]xf32> {
  %y = graph.while iter_args(%u = %x) {
    %top = graph.reduce_max %u {keepdims = false}
    %again = graph.greater %top, 1.0
    graph.condition %again
  } do {
    %sums = graph.cumsum %u {axis = 0}
    %rolled = graph.pad %sums {pads = [1, -1], mode = "wrap"}
    %less = graph.mul %rolled, 0.125
    graph.yield %less
  }
  return %y
}
"""


def counted(cuda, call):
    start = len(cuda.calls)
    return call(), Counter(cuda.calls[start:])


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def test_a_later_call_is_one_launch_of_a_graph(cuda):
    layers, w = load(compiled(LAYERS)), integers(8, 8)
    for rows, launches, recorded in (5, 3, 0), (5, 0, 3), (4, 3, 0), (5, 0, 0), (4, 0, 3):
        x = integers(rows, 8) + len(cuda.calls) % 3
        y, calls = counted(cuda, functools.partial(layers, x, w))
        np.testing.assert_array_equal(y, x @ w @ w @ w)
        assert (calls["cuLaunchKernel"], calls["cuGraphAddKernelNode"]) == (launches, recorded)
        assert calls["cuGraphLaunch"] == (not launches)
    layers = None
    gc.collect()
    assert not cuda.graphs and not cuda.runnable


def test_only_the_launches_whose_arrays_moved_are_changed(cuda):
    layers, w, out = load(compiled(LAYERS)), integers(8, 8), Foreign(cuda, integers(4, 8))
    weights = Foreign(cuda, w)
    for turn in range(4):
        inputs = {"x": Foreign(cuda, x := integers(4, 8) + turn), "m": weights}
        _, calls = counted(cuda, lambda inputs=inputs: layers.run(inputs, out=out))
        np.testing.assert_array_equal(out.fetch(), x @ w @ w @ w)
        assert calls["cuGraphExecKernelNodeSetParams"] == (turn > 1)


@pytest.mark.parametrize("shift", ["1", "%i"])
def test_a_loop_is_replayed_many_steps_at_a_time(cuda, monkeypatch, shift):
    monkeypatch.setattr(replay, "_LOOP_LAUNCHES", 4)
    text, inputs = LEAPFROG.format(shift=shift), {"a": np.arange(5), "n": 31}
    program, launches = load(compiled(text)), []
    for _ in range(3):
        y, calls = counted(cuda, lambda: program.run(inputs))
        np.testing.assert_array_equal(y, tensmith.interpret(tensmith.parse(text), inputs))
        launches.append(calls["cuLaunchKernel"])
    assert (launches[0] < 20) == (shift == "1") and launches[2] < 4
    assert calls["cuGraphLaunch"] <= 10 and not calls["cuGraphExecKernelNodeSetParams"]


def test_loops_that_the_host_steers_replay_what_lies_between_its_reads(cuda):
    halving, x = load(compiled(HALVING)), np.float32([4096, 0, 512])
    for _ in range(2):
        y, calls = counted(cuda, lambda: halving(x))
        np.testing.assert_array_equal(y, tensmith.interpret(tensmith.parse(HALVING), {"x": x}))
        assert calls["cuGraphLaunch"] > 2
    steps = load(compiled(STEPS))
    for count in 4, 4, 5, 4:
        np.testing.assert_array_equal(steps(integers(9), count), stepped(integers(9), count))


def test_a_replay_reports_a_bad_index(cuda):
    embed, (ids, scale) = load(compiled(EMBED)), embed_inputs(3)
    for _ in range(2):
        embed(ids, scale)
    with pytest.raises(tensmith.InputError, match="out of range"):
        embed(np.int32([0, 7, 1]), scale)
    assert_embeds(embed(ids, scale), ids, scale)


def test_more_shapes_than_are_remembered_are_not_recorded_again_and_again(cuda, monkeypatch):
    monkeypatch.setattr(replay, "_REMEMBERED", 2)
    layers = load(compiled(LAYERS))
    for rows in (1, 2, 3) * 3:
        layers(integers(rows, 8), integers(8, 8))
    assert "cuGraphCreate" not in cuda.calls


@pytest.mark.parametrize(
    "function", ["cuGraphAddKernelNode", "cuGraphInstantiate", "cuGraphExecKernelNodeSetParams"]
)
def test_after_a_fault_in_a_graph_the_next_call_is_right(cuda, function):
    def call(turn):
        x, w = integers(4, 8) + turn, integers(8, 8) - turn
        np.testing.assert_array_equal(layers(Foreign(cuda, x), Foreign(cuda, w)), x @ w @ w @ w)

    layers, nth = load(compiled(LAYERS)), 1 if function == "cuGraphInstantiate" else 2
    cuda.fail = lambda name: (
        name == function and cuda.calls.count(name) == nth and Result.CUDA_ERROR_UNKNOWN
    )
    with pytest.raises(tensmith.ResourceError, match=function):
        [*map(call, range(3))]
    call(3)
    gc.collect()
    assert len(cuda.graphs) == len(cuda.runnable) == 1


@pytest.mark.gpu
def test_replays_on_a_gpu(gpu):
    layers, w = load(compiled(LAYERS)), integers(8, 8)
    for rows in 5, 5, 5, 900, 5:
        np.testing.assert_array_equal(layers(x := integers(rows, 8), w), x @ w @ w @ w)
    for shift in "1", "%i":
        text, inputs = LEAPFROG.format(shift=shift), {"a": np.arange(5), "n": 3001}
        program, expected = load(compiled(text)), tensmith.interpret(tensmith.parse(text), inputs)
        for _ in range(3):
            np.testing.assert_array_equal(program.run(inputs), expected)
