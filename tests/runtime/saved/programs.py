"""One program with most of what an Executable can hold."""

import functools

import numpy as np

import tensmith

# Packed and plain weights, an index check, a size from a value, a guard, a loop and a donation.
SOURCE = """
func.func @main(%ids: tensor<[T]xi64>, %position: tensor<i64> {graph.size = "P"},
                %steps: tensor<i64>, %state: tensor<[C]x8xf32> {graph.donate = 1})
    -> (tensor<[T]x8xf32> {graph.name = "rows"}, tensor<[C]x8xf32>) {
  %table = graph.parameter {name = "table"} : tensor<5x8xf32>
  %w = graph.parameter {name = "w"} : tensor<8x8xf32>
  %rows = graph.gather %table, %ids
  %mixed = graph.matmul %rows, %w
  %last, %before = graph.for %i to %steps iter_args(%u = %mixed, %previous = %rows) {
    %next = graph.sub %u, %previous
    graph.yield %next, %u
  }
  %updated = graph.dynamic_update %state, %last, %position {axis = 0}
  return %last, %updated
}
"""
# Small whole numbers, so that NumPy gives the exact results in any order.
WEIGHTS = {
    "table": np.arange(40, dtype="f").reshape(5, 8) - 20,
    "w": np.arange(64, dtype="f").reshape(8, 8) % 7 - 3,
}


@functools.cache
def compiled(device="cpu", target=None):
    return tensmith.compile(tensmith.parse(SOURCE), constants=WEIGHTS, device=device, target=target)


def expected(ids, position, steps, state):
    previous = WEIGHTS["table"][ids]
    rows, state = previous @ WEIGHTS["w"], state.copy()
    for _ in range(steps):
        rows, previous = rows - previous, rows
    state[position : position + len(ids)] = rows
    return rows, state


def assert_runs(program):
    for ids, position, steps in (([4, -1, 0], 2, 3), ([1], 0, 0), ([], 6, 1)):
        arguments = np.array(ids, np.int64), position, steps, np.ones((6, 8), "f")
        wanted = expected(*arguments)
        rows, state = program(*arguments)
        assert state is arguments[-1]
        np.testing.assert_array_equal(rows, wanted[0], strict=True)
        np.testing.assert_array_equal(state, wanted[1], strict=True)
