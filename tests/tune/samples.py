"""A program and a machine's peaks that the tuner's tests share."""

import tensmith
from tensmith.tune.peaks import Peaks

PEAKS = Peaks(threads=2, flops=96e9, loads=6e9, bandwidths=((2**20, 1e11), (2**28, 2e10)))
NEGATION = tensmith.parse("""
func.func @main(%x: tensor<[T]x40xf32>) -> tensor<[T]x40xf32> {
  %y = graph.neg %x
  return %y
}""")
