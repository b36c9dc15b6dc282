"""Compile time follows the number of ops in a kernel, so recipes make none that they can spare."""

import numpy as np
import pytest

import tensmith
from tensmith.driver import lower_module
from tensmith.options import Options

PRODUCT = """
func.func @main(%a: tensor<96x512xf32>, %b: tensor<512x128xf32>) -> tensor<96x128xf32> {
  %c = graph.matmul %a, %b
  return %c
}"""
SOFTMAX = """
func.func @main(%x: tensor<[M]x[N]xf32>) -> tensor<[M]x[N]xf32> {
  %y = graph.softmax %x
  return %y
}"""


def ops_of(text, machine):
    functions = lower_module(tensmith.parse(text), Options(machine=machine)).functions.values()
    return [op for function in functions if function.is_kernel for op in function.body.walk()]


@pytest.mark.parametrize(("machine", "columns"), [("haswell", 16), ("x86-64-v4", 64)])
def test_a_register_tile_has_one_fma_for_each_row(machine, columns):
    fmas = [op for op in ops_of(PRODUCT, machine) if op.name == "loop.fma"]
    assert {op.result.type.lanes for op in fmas} == {columns}


def test_short_rows_have_no_code_for_long_ones():
    stops = [str(op["stop"]) for op in ops_of(SOFTMAX, "x86-64-v4") if op.name == "loop.for"]
    assert any("$columns" in stop for stop in stops) and "(N floordiv 8)" not in stops
    program = tensmith.compile(tensmith.parse(SOFTMAX))
    for length in range(10):
        powers = np.exp(x := np.random.default_rng(length).random((37, length), "f"))
        assert np.allclose(program(x), powers / powers.sum(axis=1, keepdims=True))
