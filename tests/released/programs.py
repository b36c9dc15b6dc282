"""The programs behind the stored files, and their inputs. Like those files, they never change."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import tensmith

FILES = Path(__file__).with_name("files")
X86 = "x86-64-v2"


def numbers(name, *shape, dtype="f4"):
    """In [-2, 2), with 24 bits each. A hash gives the same ones under every version of NumPy."""
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * math.prod(shape)), "<i4")
    return ((words >> 8) / 2**22).astype(dtype).reshape(shape)


def q8_0(name, rows):
    """One block in each row: an f16 scale and 32 codes."""
    scales = (numbers(name, rows, 1) / 64).astype("<f2")
    return np.hstack([scales.view("u1"), (63 * numbers(name, rows, 32)).astype("i1").view("u1")])


@dataclass(frozen=True)
class Example:
    source: str
    inputs: dict
    constants: dict = field(default_factory=dict)
    profile: str = "reproducible"

    def options(self, target):
        return {"constants": self.constants, "profile": self.profile, "target": target}

    def compile(self, target, module=None):
        module = module or tensmith.parse(self.source)
        return tensmith.compile(module, device=device_of(target), **self.options(target))

    def run(self, program):
        results = program.run({name: x.copy() for name, x in self.inputs.items()})
        return results if isinstance(results, tuple) else (results,)


def device_of(target):
    return "cuda-sim" if target == "sm_80" else "cpu"


EXAMPLES = {
    # Nested loops, with a call, index checks and an update in place of a donated tensor.
    "loops": Example(
        """
func.func @damp(%v: tensor<1x8xf32>) -> tensor<1x8xf32> {
  %half = graph.mul %v, 0.5
  return %half
}
func.func @main(%state: tensor<[C]x8xf32> {graph.donate = 0}, %table: tensor<5x8xf32>,
                %ids: tensor<1xi64>, %steps: tensor<i64>)
    -> (tensor<[C]x8xf32>, tensor<1x8xf32> {graph.name = "before"}) {
  %first = graph.gather %table, %ids
  %last, %sum = graph.for %i to %steps iter_args(%s = %state, %total = %first) {
    %row = graph.dynamic_slice %table, %i {axis = 0, size = 1}
    %new, %old = graph.for %j to 3 iter_args(%u = %row, %previous = %total) {
      %damped = func.call @damp(%u)
      %next = graph.sub %damped, %previous
      graph.yield %next, %u
    }
    %updated = graph.dynamic_update %s, %new, %i {axis = 0}
    graph.yield %updated, %old
  }
  return %last, %sum
}""",
        {
            "state": numbers("state", 6, 8),
            "table": numbers("table", 5, 8),
            "ids": np.array([-2]),
            "steps": np.array(4),
        },
    ),
    # A product with packed weights, work on constants, and reductions.
    "layer": Example(
        """
func.func @main(%x: tensor<[T]x12xf32>) -> (tensor<[T]x20xf32>, tensor<[T]x1xf32>) {
  %w = graph.parameter {name = "w"} : tensor<12x20xf32>
  %two = graph.constant {value = dense<2.0> : tensor<f32>}
  %four = graph.mul %two, %two
  %unused = graph.neg %x
  %same = graph.transpose %x {perm = [0, 1]}
  %scaled = graph.div %w, %four
  %h = graph.matmul %same, %scaled
  %y = graph.softmax %h
  %sums = graph.reduce_sum %h {axes = [1]}
  return %y, %sums
}""",
        {"x": numbers("x", 7, 12)},
        {"w": numbers("w", 12, 20)},
    ),
    # A transform of a symbolic length.
    "spectrum": Example(
        """
func.func @main(%x: tensor<2x[N]xf32>) -> tensor<2x?xcomplex<f32>> {
  %y = graph.rfft %x
  return %y
}""",
        {"x": numbers("x", 2, 22)},
    ),
    "routines": Example(
        """
func.func @main(%x: tensor<[B]x12xf32>, %at: tensor<[B]x2xi64>)
    -> (tensor<[B]x2xf32>, tensor<[B]x2xi64>, tensor<[B]x12xf32>, tensor<[B]x12xcomplex<f32>>) {
  %best, %where = graph.top_k %x {k = 2}
  %sums = graph.cumsum %x {axis = 1}
  %put = graph.scatter_elements %sums, %at, %best {axis = 1}
  %z = graph.complex %x, %sums
  %y = graph.fft %z
  return %best, %where, %put, %y
}""",
        {"x": numbers("x", 3, 12), "at": np.array([[0, 5], [-1, 2], [7, 3]])},
    ),
    # The ops that rewrites make.
    "rewrites": Example(
        """
func.func @main(%x: tensor<1x2x6x6xf32>, %q: tensor<[T]x32xf32>)
    -> (tensor<1x3x6x6xf32>, tensor<[T]x32xf32>, tensor<[T]x4xf32>) {
  %filters = graph.parameter {name = "filters"} : tensor<3x2x3x3xf32>
  %blocks = graph.parameter {name = "blocks"} : tensor<4x32x!graph.q8_0>
  %image = graph.conv %x, %filters {pads = [1, 1, 1, 1]}
  %keys = graph.transpose %q
  %scores = graph.matmul %q, %keys
  %scaled = graph.div %scores, 24.0
  %weights = graph.softmax %scaled
  %mixed = graph.matmul %weights, %q
  %values = graph.dequantize %blocks
  %w = graph.transpose %values
  %y = graph.matmul %q, %w
  return %image, %mixed, %y
}""",
        {"x": numbers("x", 1, 2, 6, 6), "q": numbers("q", 5, 32)},
        {"filters": numbers("filters", 3, 2, 3, 3), "blocks": q8_0("blocks", 4)},
        "approximate",
    ),
    # Layouts and windows, and ops that passes expand.
    "images": Example(
        """
func.func @main(%x: tensor<1x4x5x5xf32>, %points: tensor<[P]x2xf32>)
    -> (tensor<1x4x2x2xf32>, tensor<?x[P]xf32>, tensor<1x2xcomplex<f32>>) {
  %filters = graph.parameter {name = "filters"} : tensor<4x4x3x3xf32>
  %image = graph.conv %x, %filters {pads = [1, 1, 1, 1]}
  %pooled = graph.max_pool %image {kernel_shape = [3, 3], strides = [2, 2]}
  %products = graph.einsum %points, %points {equation = "ik,jk->ij"}
  %first = graph.slice %products {axes = [0], starts = [0], ends = [1]}
  %z = graph.complex %points, %points
  %total = graph.reduce_sum %z {axes = [0]}
  return %pooled, %first, %total
}""",
        {"x": numbers("x", 1, 4, 5, 5), "points": numbers("points", 9, 2)},
        {"filters": numbers("filters", 4, 4, 3, 3)},
    ),
    # On a GPU, tensor cores.
    "half": Example(
        """
func.func @main(%x: tensor<[T]x32xf16>) -> tensor<[T]x16xf16> {
  %w = graph.parameter {name = "w"} : tensor<32x16xf16>
  %h = graph.matmul %x, %w
  %y = graph.relu %h
  return %y
}""",
        {"x": numbers("x", 5, 32, dtype="f2")},
        {"w": numbers("w", 32, 16, dtype="f2")},
        "default",
    ),
}

# What is stored of which example, and for which target.
STAGED = [(name, X86) for name in EXAMPLES] + [(x, "sm_80") for x in ("loops", "layer", "half")]
SAVED = [("loops", X86), ("loops", "sm_80"), ("spectrum", X86), ("spectrum", "sm_80")]
PICKLED = [("layer", X86), ("layer", "sm_80")]
