"""Small programs and capsules for the planner's tests."""

from pathlib import Path

import numpy as np

import tensmith
from tensmith.capsules import Capsule, Contract, Evidence, Numerics

ROOT = Path(__file__).parents[2]

DENSE = """
func.func @main(%x: tensor<[T]x8xf32>, %w: tensor<8x24xf32>) -> tensor<[T]x24xf32> {
  %scaled = graph.mul %x, 0.5
  %y = graph.matmul %scaled, %w
  %low = graph.max %y, -1.0
  %p = graph.softmax %low
  return %p
}
"""


def dense_inputs(rows=5):
    rng = np.random.default_rng(0)
    return {"x": rng.standard_normal((rows, 8), "f"), "w": rng.standard_normal((8, 24), "f")}


def chain(*ops, type="tensor<4xf32>"):
    """Each op applied to the result of the one before, where `{}` stands for that result."""
    lines = [f"%v{n + 1} = graph.{op.replace('{}', f'%v{n}')}" for n, op in enumerate(ops)]
    body = "\n".join(lines)
    return tensmith.parse(
        f"func.func @main(%v0: {type}) -> {type} {{\n{body}\nreturn %v{len(ops)} }}"
    )


def capsule(operation="relu", provider="mine", name="plain", **changes):
    def relu(inputs, outputs, attributes):
        outputs[0][...] = np.where(inputs[0] <= 0, 0, inputs[0])

    fields = {
        "device": "cpu",
        "elements": ("f32",),
        "trust": "checked",
        "numerics": Numerics(portable=True),
        "contracts": (Contract("value", "It is relu.", Evidence("boundary", "NumPy")),),
        "run": relu,
    }
    return Capsule(name, operation, provider, **fields | changes)


def capsules_in(program):
    return [group["capsule"] for group in program.plan["groups"]]
