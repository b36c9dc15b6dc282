"""A small program, and forked children, for the tests of threads, forks and faults."""

import os
import signal

import numpy as np

import tensmith


def succeeds_in_a_child(action):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(0 if action() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


# Two launches that are large enough for the pool, with workspace between them.
TEXT = """
func.func @main(%x: tensor<[N]x512xf32>) -> tensor<[N]x512xf32> {
  %tiny = graph.constant dense<1e-40> : tensor<f32>
  %folded = graph.mul %tiny, 2.0
  %0 = graph.add %x, %folded
  %1 = graph.materialize %0
  %y = graph.add %1, %x
  return %y
}"""
X = np.random.default_rng(0).standard_normal((512, 512), np.float32)


def build(**options):
    return tensmith.compile(tensmith.parse(TEXT), **options)
