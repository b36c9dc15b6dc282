"""What WGSL leaves open, and the back end has to pin down."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith.audit.certify import admitted, certify
from tensmith.audit.subnormals import is_subnormal, without_subnormals
from tensmith.capsules.operations import OPERATIONS
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith_dialect.types import C64, F32, I32, UI64
from tensmith_runtime import load
from tests.support.bits import assert_same_bits
from tests.support.programs import module_of
from tools.sweep_math import CASES, flushable, random_inputs, ulp_errors

_EDGES = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 3.4028235e38, 2e38, 1.1754944e-38, 3, 1 / 3]
_ROUNDED_ONCE = module_of(
    "%q = graph.div %x, %y; %r = graph.sqrt %x; %f = graph.fma %x, %y, %z; return %q, %r, %f",
    "[N]xf32, [N]xf32, [N]xf32",
    **dict.fromkeys("xyz", "[N]xf32"),
)


def assert_rounds_once(program):
    """On any bits, on edges, and where the FMA cancels."""
    random = np.random.default_rng(0)
    anything = np.frombuffer(random.bytes(12 * 20_000), np.float32).reshape(3, -1)
    edges = np.reshape(np.meshgrid(*[np.float32(_EDGES)] * 3), (3, -1))
    x, y = (random.integers(1, 2 ** random.integers(2, 25, 20_000)).astype("f") for _ in "xy")
    near = np.stack([x, y, -x * y * np.exp2(random.choice([0, 0, -30, 1, 24], x.size), dtype="f")])
    with np.errstate(all="ignore"):
        inputs = dict(
            zip("xyz", without_subnormals(np.hstack([anything, edges, near])), strict=True)
        )
        for got, wanted in zip(
            program.run(inputs), tensmith.interpret(_ROUNDED_ONCE, inputs), strict=True
        ):
            # Rounding may have made the least normal number of a subnormal one.
            is_kept = ~is_subnormal(wanted) & (abs(wanted) != np.finfo("f").smallest_normal)
            assert_same_bits(got[is_kept], wanted[is_kept])


def test_division_square_root_and_fma_round_once(compile):
    assert_rounds_once(compile(_ROUNDED_ONCE))


@pytest.mark.parametrize("factor", ["1.0000003f", "0.9999997f"])
def test_they_do_so_where_the_device_divides_as_loosely_as_it_may(webgpu, factor):
    executable = tensmith.compile(_ROUNDED_ONCE, device="webgpu").executable
    code, count = re.subn(r"let guess = u32\(", rf"\g<0>{factor} * ", executable.code.decode())
    assert count == 2
    assert_rounds_once(load(replace(executable, code=code.encode()), "webgpu"))


@pytest.mark.parametrize("element", ["i64", "ui64"])
def test_pairs_of_words_are_exact(compile, element):
    ops = ["add", "sub", "mul", "div", "rem", "max"]
    steps = [f"%{op} = graph.{op} %x, %y" for op in ops]
    steps += ["%float = graph.cast %x {to = f32}", f"%back = graph.cast %float {{to = {element}}}"]
    results = ", ".join(f"%{name}" for name in (*ops, "back", "float"))
    types = ", ".join([f"[N]x{element}"] * 7 + ["[N]xf32"])
    module = module_of(
        f"{';'.join(steps)}; return {results}", types, x=f"[N]x{element}", y=f"[N]x{element}"
    )
    random, dtype = np.random.default_rng(0), np.dtype(element[0] + "8")
    bits = np.frombuffer(random.bytes(16 * 3000), dtype).reshape(2, -1)
    inputs = dict(zip("xy", bits >> random.integers(0, 64, bits.shape).astype(dtype), strict=True))
    assert_same_bits(compile(module).run(inputs), tensmith.interpret(module, inputs))


def test_nothing_is_simplified_as_if_it_were_finite(compile):
    body = """%zero = graph.sub %x, %x; %large = graph.add %x, 1e30; %lost = graph.sub %large, 1e30
        %none = graph.mul %x, 0.0; %same = graph.compare %x, %x {kind = "eq"}
        return %zero, %lost, %none, %same"""
    module, x = module_of(body, "12xf32, 12xf32, 12xf32, 12xi1", x="12xf32"), np.float32(_EDGES)
    assert_same_bits(compile(module).run({"x": x}), tensmith.interpret(module, {"x": x}))


@pytest.mark.sampled(6, always=True)
@pytest.mark.parametrize("name", CASES)
def test_functions_keep_the_bounds_of_their_capsules(compile, name):
    case = CASES[name]
    program, operands = compile(case.module("f32")), random_inputs(case, np.float32, 20_000)
    got, exact = program.run(dict(zip("xy", operands, strict=False))), case.exact(*operands)
    (capsule,) = program.plan["capsules"].values()
    errors = ulp_errors(got, exact)[~flushable(operands, got, exact)]
    assert errors.size > 5000 and errors.max() <= capsule["numerics"]["ulps"]


@pytest.mark.sampled(30, always=True)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_capsules_keep_their_bounds(webgpu, operation):
    options = Options(machine="webgpu")
    (subject,) = [each for each in admitted(options) if each.operation == operation]
    entries = (certify(subject, [element], options, "webgpu") for element in (F32, I32, C64, UI64))
    entry = next(entry for entry in entries if entry["elements"])
    assert entry["holds"], entry["elements"]


def test_reproducible_and_f64_are_refused():
    def plan(element, **options):
        module = module_of("%y = graph.exp %x; return %y", f"4x{element}", x=f"4x{element}")
        tensmith.compile(module, device="webgpu", **options)

    with pytest.raises(tensmith.CompileError, match="reproducible"):
        plan("f32", profile="reproducible")
    with pytest.raises(tensmith.CompileError, match="f64"):
        plan("f64")


def test_rope_is_accurate_at_any_position_without_a_sine_in_f64(compile):
    module = module_of(
        "%y = graph.rope %x, %p; return %y", "[N]x16xf32", x="[N]x16xf32", p="[N]xi64"
    )
    # Checked first, since a browser would never finish compiling the emulated sine.
    code = compile_module(module, Options(machine="webgpu")).code.decode()
    assert code.count("fma_f64(") < 21  # which one sine has
    random = np.random.default_rng(0)
    positions = random.integers(-(2**58), 2**58, 500) >> random.integers(0, 58, 500)
    # These pairs turn into the cosines and the sines themselves.
    inputs = {"x": np.repeat(np.float32([[1, 0]] * 500), 8, axis=1), "p": positions}
    errors = compile(module).run(inputs) - tensmith.interpret(module, inputs)
    assert np.abs(errors).max() <= 2**-23


def test_an_fft_of_a_symbolic_length_finds_its_roots_without_f64(compile):
    module = module_of("%y = graph.fft %x; return %y", "[N]xcomplex<f32>", x="[N]xcomplex<f32>")
    assert b"f64" not in compile_module(module, Options(machine="webgpu")).code
    programs = compile(module), tensmith.compile(module)
    for length in 2, 60, 211, 1024:
        x = np.eye(1, length, 1, np.complex64)[0]  # whose transform is the roots themselves
        exact = np.fft.fft(x.astype(complex))
        ours, with_f64 = (np.linalg.norm(each.run({"x": x}) - exact) for each in programs)
        assert ours <= 1.5 * with_f64
