"""Programs that use every part of a launch: constants, workspace, guards and the status word."""

import functools

import numpy as np

import tensmith
from tensmith.driver import compile_module
from tensmith.options import Options

# Integer-valued data keeps every sum exact, so results are compared for equality.
EMBED = """
func.func @main(%ids: tensor<[N]xi32>, %scale: tensor<[N]x1xf32>)
    -> (tensor<[N]x5xf32>, tensor<5xf32>) {
  %table = graph.parameter {name = "table"} : tensor<7x6xf32>
  %w = graph.parameter {name = "w"} : tensor<6x5xf32>
  %rows = graph.gather %table, %ids {axis = 0}
  %h = graph.matmul %rows, %w
  %top = graph.reduce %h {kind = "max", axes = [1], keepdims = true}
  %shifted = graph.sub %h, %top
  %y = graph.mul %shifted, %scale
  %total = graph.reduce %y {kind = "sum", axes = [0], keepdims = false}
  return %y, %total
}
"""
PREFIX = """
func.func @main(%x: tensor<[2*M+1]xf32>, %n: tensor<i64> {graph.size = "L"}) -> tensor<[L]xf32> {
  %head = graph.slice %x {axes = [0], starts = [0], ends = ["L"]}
  %y = graph.add %head, 1.0
  return %y
}
"""
DOUBLE = """
func.func @main(%x: tensor<[A]x[B]xf32>) -> tensor<[A]x[B]xf32> {
  %y = graph.add %x, %x
  return %y
}
"""
# Two loops, one inside the other, whose result takes the place of an argument.
STEPS = """
func.func @main(%a: tensor<[N]xf32> {graph.donate = 0}, %n: tensor<i64>) -> tensor<[N]xf32> {
  %last, %before = graph.for %i to %n iter_args(%x = %a, %y = %a) {
    %z = graph.for %j to %i iter_args(%w = %x) {
      %rolled = graph.pad %w {pads = [1, -1], mode = "wrap"}
      graph.yield %rolled
    }
    %next = graph.add %z, %y
    graph.yield %next, %x
  }
  return %last
}
"""
# A call with long columns splits their sums, and then reads the totals. Data gives the length.
CENTERED = """
func.func @main(%x: tensor<[N]x3xf32>, %n: tensor<i64>) -> tensor<[K]x3xf32> {
  graph.bind_size %n {name = "K"}
  %head = graph.slice %x {starts = [0], ends = ["K"]}
  %total = graph.reduce %head {kind = "sum", axes = [0]}
  %y = graph.sub %head, %total
  return %y
}
"""
COLUMNS = np.random.default_rng(1).integers(-9, 9, (9000, 3)).astype(np.float32)
_random = np.random.default_rng(0)
WEIGHTS = {
    "table": _random.integers(-9, 9, (7, 6)).astype(np.float32),
    "w": _random.integers(-9, 9, (6, 5)).astype(np.float32),
}


@functools.cache
def compiled(text, target="sm_75"):
    return compile_module(tensmith.parse(text), Options("default", target, {}, WEIGHTS))


def stepped(a, steps):
    x = y = a
    for step in range(steps):
        x, y = np.roll(x, step) + y, x
    return x


def embed_inputs(count):
    random = np.random.default_rng(count)
    ids, scale = random.integers(-7, 7, count), random.integers(1, 5, (count, 1))
    return ids.astype(np.int32), scale.astype(np.float32)


def assert_embeds(results, ids, scale):
    h = WEIGHTS["table"][ids] @ WEIGHTS["w"]
    y = (h - h.max(axis=1, keepdims=True)) * scale
    for result, expected in zip(results, (y, y.sum(axis=0)), strict=True):
        np.testing.assert_array_equal(np.asarray(result), expected, strict=True)
