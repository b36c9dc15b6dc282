"""Programs for the tests of the GPU's recipes."""

import re
from pathlib import Path

import numpy as np

import tensmith
from tensmith_runtime.cuda.sim.counters import Counters

WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "workloads"


def workload(name, *replacements):
    """A workload's text, with pairs of old and new strings for its sizes and types."""
    text = (WORKLOADS / f"{name}.mlir").read_text()
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def matmul(m, k, n, element="f32", transposed=False):
    """With `transposed`, both operands lie in memory the other way round."""
    a, b = (f"{k}x{m}", f"{n}x{k}") if transposed else (f"{m}x{k}", f"{k}x{n}")
    perm = [1, 0] if transposed else [0, 1]
    return f"""
    func.func @main(%a: tensor<{a}x{element}>, %b: tensor<{b}x{element}>)
        -> tensor<{m}x{n}x{element}> {{
      %x = graph.transpose %a {{perm = {perm}}}
      %w = graph.transpose %b {{perm = {perm}}}
      %y = graph.matmul %x, %w
      return %y
    }}"""


def attention(element="f32", depth=64, heads=1):
    changes = ("1x12x", f"1x{heads}x", "x64x", f"x{depth}x", "0xFF800000", "-inf", "f32", element)
    return workload("attention", *changes)


def scheduled(text, **settings):
    """States a schedule on the last matmul."""
    before, _, rest = text.rpartition("graph.matmul")
    line, _, after = rest.partition("\n")
    stated = ", ".join(f"{name} = {str(value).lower()}" for name, value in settings.items())
    return f"{before}graph.matmul{line} {{schedule = {{{stated}}}}}\n{after}"


def simulated(text, **options):
    return tensmith.compile(tensmith.parse(text), device="cuda-sim", **options)


def main_loops(program, launch):
    """The counters of all that comes before the last product: what follows is the epilogue."""
    lines = program.executable.code.decode().splitlines()
    product = "mma.sync" if b"mma.sync" in program.executable.code else "fma.rn|dp4a"
    last = max(at for at, line in enumerate(lines, 1) if re.search(product, line))
    return Counters.sum(counters for at, counters in launch.by_line.items() if at <= last)


def inputs_of(program, **dims):
    rng = np.random.default_rng(0)
    shapes = ((x, x.type.concrete_shape(dims)) for x in program.inputs)
    return {x.name: rng.standard_normal(shape).astype(x.dtype) for x, shape in shapes}
