"""Compiles a small program, checks it against the interpreter, and times it beside NumPy."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

import tensmith

SOURCE = """\
func.func @main(%x: tensor<[T]x256xf32>, %residual: tensor<[T]x256xf32>,
                %weight: tensor<256x512xf32>, %bias: tensor<512xf32>) -> tensor<[T]x512xf32> {
  %sum = graph.add %x, %residual
  %normed = graph.layer_norm %sum {epsilon = 1e-5}
  %product = graph.matmul %normed, %weight
  %biased = graph.add %product, %bias
  %y = graph.silu %biased
  return %y
}
"""
ROWS = 2048
TOLERANCE = 1e-4

Array = NDArray[np.float32]


def with_numpy(x: Array, residual: Array, weight: Array, bias: Array) -> Array:
    h = x + residual
    h -= h.mean(-1, keepdims=True)
    h /= np.sqrt(np.mean(h * h, -1, keepdims=True) + 1e-5)
    y = h @ weight
    y += bias
    y /= 1 + np.exp(-y)
    return y


def median_seconds(call: Callable[[], object]) -> float:
    """Calls for half a second, which outlasts the spinning of the other side's threads."""
    samples, deadline = [], perf_counter() + 0.5
    while (start := perf_counter()) < deadline:
        call()
        samples.append(perf_counter() - start)
    return statistics.median(samples)


def main() -> None:
    random = np.random.default_rng(0)
    inputs = {name: random.standard_normal((ROWS, 256), np.float32) for name in ("x", "residual")}
    constants: dict[str, Array] = {
        "weight": random.standard_normal((256, 512), np.float32) / np.float32(16),
        "bias": random.standard_normal(512, np.float32),
    }
    print(SOURCE)

    start = perf_counter()
    module = tensmith.parse(SOURCE)
    program = tensmith.compile(module, constants=constants)
    elapsed = perf_counter() - start
    print(f"Compiled for {program.plan['target']} in {elapsed:.2f} s, for every T. Its launches:")
    for number, launch in enumerate(program.plan["launches"], 1):
        fused = ", ".join(module.entry.ops[node].name for node in launch["nodes"])
        print(f"  {number}. {fused} -> {launch['result']}")

    expected = tensmith.interpret(module, inputs, constants=constants)
    error = np.abs(program(**inputs) - expected).max()
    if not error <= TOLERANCE:
        sys.exit(f"The result differs from the interpreter's by {error:.1e}, over {TOLERANCE:.0e}.")
    print(f"\nAt T = {ROWS} it matches the interpreter: the greatest difference is {error:.1e}.\n")

    ours = median_seconds(lambda: program(**inputs))
    theirs = median_seconds(lambda: with_numpy(**inputs, **constants))
    print(f"  NumPy    {theirs * 1e3:7.2f} ms")
    print(f"  Tensmith {ours * 1e3:7.2f} ms, {theirs / ours:.2f} times NumPy's speed")


if __name__ == "__main__":
    main()
