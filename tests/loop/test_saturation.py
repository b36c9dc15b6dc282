"""Quantization rounds by an addition, with the results of rounding and then saturating."""

import numpy as np
import pytest

import tensmith
from tests.support.bits import assert_same_bits
from tests.support.machine_code import assembly
from tests.support.oracle import expected_bits
from tests.support.programs import module_of

EDGES = [0, 128, 256, 32768, 65536, 2.0**22, 2.0**24, 2.0**31, 1e30, np.inf, np.nan]
NEAR = np.add.outer(EDGES, np.arange(-6, 7) / 2).astype(np.float32).ravel()
X = np.concatenate([NEAR, -NEAR, np.nextafter(NEAR, 0), np.float32([-0.0, 1e-40])])


@pytest.mark.parametrize("element", ["ui8", "i8", "ui16", "i16"])
def test_every_tie_and_limit_with_any_zero_point(element):
    body = """%q = graph.quantize_linear %x, 1.0, %z; %r = graph.quantize_linear %x, 0.5, %z
      %y = graph.dequantize_linear %r, 0.5, %z; return %q, %y"""
    module = module_of(body, f"[N]x{element}, [N]xf32", x="[N]xf32", z=element)
    assert "round" not in assembly(str(module), "haswell")
    program, limits = tensmith.compile(module), np.iinfo(element.replace("i", "int"))
    for zero in limits.min, 0, 1, 2, limits.max:
        inputs = {"x": X, "z": np.array(zero, limits.dtype)}
        assert_same_bits(program.run(inputs), expected_bits(module, inputs))


@pytest.mark.parametrize(("before", "after"), [(3, 3), (3, 4), (0.5, 3), (300, 3), (3, 1e-3)])
def test_spelled_out_with_any_numbers(before, after):
    body = f"""%r = graph.round %x; %s = graph.add %r, {before}; %q = graph.cast %s {{to = ui8}}
      %f = graph.cast %q {{to = f32}}; %y = graph.sub %f, {after}; return %y"""
    module = module_of(body, "[N]xf32", x="[N]xf32")
    assert_same_bits(tensmith.compile(module)(X), expected_bits(module, {"x": X})[0])
