"""A costly function from bytes to bytes is looked up, and has the bits of its own ops."""

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith.driver import compile_module, lower_module
from tensmith.lower.legalize import legalize
from tensmith.options import Options
from tensmith.targets import TARGETS, host_cpu
from tensmith_dialect.interpreter import Interpreter
from tests.plan.foreign import ARCHITECTURE, Emulator
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.machine_code import assembly
from tests.support.oracle import expected_bits
from tests.support.programs import module_of

GELU = """%a = graph.dequantize_linear %x, %s, %z; %e = graph.gelu %a
  %y = graph.quantize_linear %e, 0.02, %z; return %y"""
SILU = """%a = graph.dequantize_linear %q, 0.05; %s = graph.sigmoid %a
  %r = graph.quantize_linear %s, 0.004; %t = graph.dequantize_linear %r, 0.004
  %e = graph.mul %a, %t; %y = graph.quantize_linear %e, 0.04; return %y"""
FUSING = "expand-layers,decompose,fuse,tabulate-bytes"


def gelu(element="ui8", length="[N]"):
    return module_of(GELU, f"{length}x{element}", x=f"{length}x{element}", s="f32", z=element)


def every_byte(dtype, length=256 + 71):
    codes = np.random.default_rng(0).permutation(length).astype(dtype)
    return {"x": codes, "s": np.array(0.03, np.float32), "z": np.array(101, dtype)}


@pytest.mark.parametrize(
    ("target", "element", "instruction"),
    [
        ("znver4", "i8", "vpermb"),
        ("skylake-avx512", "ui8", "vpshufb"),
        ("haswell", "ui8", "vpshufb"),
        ("x86-64-v2", "i8", "pshufb"),
        ("neoverse-n1", "ui8", "tbl"),
    ],
)
def test_each_target_shuffles_the_table(target, element, instruction, tmp_path):
    module, cpu = gelu(element), TARGETS[target]
    assert instruction in assembly(str(module), target)
    inputs = every_byte(element.replace("i", "int"))
    executable, expected = (
        compile_module(module, Options(machine=target)),
        expected_bits(module, inputs),
    )
    if cpu.architecture == ARCHITECTURE:
        assert_same_bits(Emulator(tmp_path).load(executable)(**inputs), expected[0])
    elif {*cpu.requires} <= {*host_cpu().requires}:
        got = run_guarded(tensmith_runtime.load(executable), inputs, expected, at_end=True)
        assert_same_bits(got, expected)


def test_the_legal_loops_mean_the_same():
    module, options = gelu(), Options(machine="haswell")
    legal = tensmith.parse(str(legalize.run(lower_module(module, options), options)))
    assert "loop.pick" in str(legal)
    inputs = every_byte(np.uint8)
    assert_same_bits(tuple(Interpreter(legal, {})(**inputs)), expected_bits(module, inputs))


def test_a_products_epilogue_looks_up_its_activation():
    body = f"%p = graph.matmul %x, %w; %q = graph.quantize_linear %p, 0.05; {SILU}"
    module, rng = (
        module_of(body, "[M]x70xui8", x="[M]x9xf32", w="9x70xf32"),
        np.random.default_rng(0),
    )
    fused = tensmith.run_passes(module, f"{FUSING},verify-legality{{strict}}")
    table, product = str(fused).split("kernel.compute")[1:]
    assert "sigmoid" in table and "sigmoid" not in product and "kernel.contract" in product
    inputs = {n: rng.standard_normal(x, np.float32) for n, x in (("x", (67, 9)), ("w", (9, 70)))}
    program = tensmith.compile(module, profile="reproducible")
    assert_same_bits(program.run(inputs), expected_bits(module, inputs))


def test_a_gather_ahead_of_a_table_still_checks_its_indices():
    module = module_of(f"%q = graph.gather %x, %i; {SILU}", "[N]x40xui8", x="9x40xui8", i="[N]xi64")
    assert "$code" in str(tensmith.run_passes(module, FUSING))
    inputs = {"x": np.arange(360).astype(np.uint8).reshape(9, 40), "i": np.array([1, -2, 6])}
    program = tensmith.compile(module, profile="reproducible")
    assert_same_bits(program.run(inputs), expected_bits(module, inputs))
    with pytest.raises(tensmith.InputError, match="index 9 is out of range"):
        program(inputs["x"], np.array([1, 9]))


@pytest.mark.parametrize(
    "module",
    [
        gelu(length=100),
        module_of(
            GELU.replace("graph.gelu", "graph.neg"), "[N]xui8", x="[N]xui8", s="f32", z="ui8"
        ),
        module_of(GELU, "[N]x8xui8", x="[N]x8xui8", s="8xf32", z="ui8"),
        gelu("i16"),
    ],
    ids=["few elements", "a cheap function", "a scale for each column", "16 bits"],
)
def test_what_gets_no_table(module):
    assert str(tensmith.run_passes(module, FUSING)).count("kernel.compute") == 1
