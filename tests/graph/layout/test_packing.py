"""How large weights are stored."""

import numpy as np

import tensmith
from tests.support.bits import assert_same_bits
from tests.support.programs import module_of


def test_a_tied_embedding_is_stored_once():
    body = """%x = graph.gather %table, %ids; %t = graph.transpose %table
      %y = graph.matmul %x, %t; return %x, %y"""
    module = module_of(body, "[N]x128xf32, [N]x8200xf32", ids="[N]xi64", table="8200x128xf32")
    table, ids = np.random.default_rng(0).random((8200, 128), "f"), np.array([8199, 0, -77])
    program = tensmith.compile(module, constants={"table": table})
    assert sum(array.nbytes for array in program.executable.constants) < 1.1 * table.nbytes
    rows, products = program(ids)
    assert_same_bits(rows, table[ids])
    np.testing.assert_allclose(products, table[ids] @ table.T, rtol=1e-5)
