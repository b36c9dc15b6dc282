"""The instructions between launches."""

import numpy as np
import pytest

import tensmith
from tensmith_dialect import sizes
from tensmith_runtime import instructions as host
from tests.support.state import assert_like_interpreter

# As in a vocoder, each step gives a longer tensor than the last, at a length that the data gives.
UPSAMPLING = """func.func @main(%x: tensor<f32>, %n: tensor<i64>) -> tensor<f32> {
  graph.bind_size %n {name = "K"}
  %a = graph.broadcast %x {shape = ["K"]}
  %b = graph.cumsum %a
  %b2 = graph.concat %b, %b {axis = 0}
  %c = graph.cumsum %b2
  graph.require {left = 100, relation = "ge", right = "K", reason = "it is too long"}
  %c2 = graph.concat %c, %c {axis = 0}
  %d = graph.cumsum %c2
  %d2 = graph.concat %d, %d {axis = 0}
  %e = graph.cumsum %d2
  %m = graph.materialize %e
  %y = graph.reduce_sum %m {keepdims = false}
  return %y
}"""


def test_a_slot_on_the_heap_grows_once():
    module = tensmith.parse(UPSAMPLING)
    program, lengths = tensmith.compile(module), {}
    for each in program.executable.instructions:
        if isinstance(each, host.Allocate):
            lengths.setdefault(each.buffer, []).append(sizes.evaluate(each.bytes, {"K": 50}))
    assert any(len({*own}) > 1 for own in lengths.values())
    assert all(own[0] == max(own) for own in lengths.values())
    for count in (0, 1, 7):
        assert_like_interpreter(module, program, np.float32(1), np.int64(count))
    with pytest.raises(tensmith.InputError, match="it is too long"):
        program(np.float32(1), np.int64(2**50))
