"""The vector math against its limits. tools/sweep_math.py makes the same comparison at length."""

import itertools
import math
import re
from fractions import Fraction
from functools import cache

import numpy as np
import pytest

import tensmith
from tensmith.loop.math import coefficients
from tensmith_dialect.types import F32
from tests.support.bits import assert_same_bits
from tests.support.limits import ULPS
from tools.fit_math import approximate, fits
from tools.sweep_math import CASES, DTYPES, random_inputs, ulp_errors

every_function = pytest.mark.parametrize("name", CASES)
both_elements = pytest.mark.parametrize("element", DTYPES)


@cache
def program(name, element):
    return tensmith.compile(CASES[name].module(element))


def evaluate(name, *operands, element="f32"):
    return program(name, element)(*(np.array(x, DTYPES[element], ndmin=1) for x in operands))


def assert_within_bound(name, element, *operands):
    if element == "f64" and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is no wider than f64 here")
    got, exact = evaluate(name, *operands, element=element), CASES[name].exact(*operands)
    errors = ulp_errors(got, exact)
    at = errors.argmax()
    assert errors[at] <= ULPS.get(CASES[name].op, 0), (
        f"{name}{tuple(x[at] for x in operands)} is {got[at]}, not {exact[at]}"
    )


def edges(element, arity):
    """Where a format ends or a function changes its method, with the floats on either side."""
    dtype = DTYPES[element]
    info = np.finfo(dtype)
    ends = [info.smallest_subnormal, info.smallest_normal, info.max]
    points = [0, 0.5, 1, 2, 3, 2.0**info.nmant, 2.0 ** (info.nmant + 1), np.inf, np.nan, *ends]
    if arity == 1:
        logs = [abs(math.log(x)) + k * math.log(2) for x in (*ends, info.eps) for k in range(5)]
        points += [*logs, *np.sqrt(2 * np.array(logs)), info.eps, 2**17, 2**30, math.sqrt(0.5)]
    x = np.array(points, dtype)
    with np.errstate(over="ignore"):
        x = np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, np.inf)])
    return list(np.array(list(itertools.product([*x, *-x], repeat=arity)), dtype).T)


def inputs(name, element, count):
    case = CASES[name]
    drawn = random_inputs(case, DTYPES[element], count)
    return [np.concatenate(pair) for pair in zip(edges(element, case.arity), drawn, strict=True)]


@both_elements
@every_function
def test_within_its_bound(name, element):
    slow_oracle = element == "f64" and name in ("erf", "gelu")
    assert_within_bound(name, element, *inputs(name, element, 3_000 if slow_oracle else 60_000))


@both_elements
@every_function
def test_a_lane_ignores_its_neighbours(name, element):
    """Sorted, most vectors take one branch as a whole. Shuffled, most are mixed."""
    operands = inputs(name, element, 5_000)
    order = np.argsort(operands[0])
    in_order = evaluate(name, *(x[order] for x in operands), element=element)
    assert_same_bits(in_order, evaluate(name, *operands, element=element)[order])


def together(names, element):
    """One module, since each compilation for the simulator takes a while."""
    type, lines = f"tensor<[N]x{element}>", []
    for case in map(CASES.get, names):
        operands = ", ".join(["%x", "%y"][: case.arity])
        lines.append(f"%{case.name} = graph.{case.op} {operands} {case.attributes}")
    return tensmith.parse(
        f"func.func @main(%x: {type}, %y: {type}) -> ({', '.join([type] * len(names))}) {{\n"
        + "\n".join(lines)
        + f"\nreturn {', '.join(f'%{name}' for name in names)}\n}}"
    )


def assert_gives_the_usual_bits(module, names, element, device="cpu"):
    operands = inputs("pow", element, 1_000)
    results = tensmith.compile(module, device=device)(*operands)
    for name, got in zip(names, results, strict=True):
        usual = evaluate(name, *operands[: CASES[name].arity], element=element)
        assert_same_bits(np.asarray(got), usual, name)


@both_elements
def test_every_device_gives_the_same_bits(element, device):
    assert_gives_the_usual_bits(together(CASES, element), CASES, element, device)


@both_elements
@pytest.mark.parametrize("lanes", [2, 64])
def test_branches_and_loops_work_at_every_width(element, lanes):
    names = ("log", "sin", "rem")
    text = str(tensmith.run_passes(together(names, element), "fuse,schedule"))
    text, count = re.subn(r"lanes = \d+", f"lanes = {lanes}", text)
    assert count == len(names)
    assert_gives_the_usual_bits(tensmith.parse(text), names, element)


def near_quarter_turns(element):
    """In each binade, floats that come very close to a multiple of pi/2, by continued fractions."""
    info = np.finfo(DTYPES[element])
    for exponent in range(-info.nmant, info.maxexp - info.nmant - 1):
        turns = coefficients.TWO_OVER_PI * Fraction(2) ** exponent % 1
        yield math.ldexp(turns.limit_denominator(2 ** (info.nmant + 1)).denominator, exponent)


@both_elements
def test_reduction_survives_the_worst_cancellation(element):
    x = np.array(list(near_quarter_turns(element)), DTYPES[element])
    assert np.minimum(abs(np.sin(x)), abs(np.cos(x))).min() < np.finfo(x.dtype).eps / 50
    for name in ("sin", "cos", "tan"):
        assert_within_bound(name, element, x)


@both_elements
@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        *((name, -1, 1) for name in ("tanh", "erf", "sin", "cos")),
        ("sigmoid", 0, 1),
        ("cosh", 1, np.inf),
        ("expm1", -1, np.inf),
        ("exp", 0, np.inf),
        ("softplus", 0, np.inf),
    ],
)
def test_stays_in_its_range(name, low, high, element):
    x = np.concatenate([np.linspace(-40, 40, 400_001), np.geomspace(1e-20, 1, 10_000)])
    y = evaluate(name, x, element=element)
    assert low <= y.min() and y.max() <= high


LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("exp", [0], 1),
        ("exp", [89], np.inf),
        ("exp", [-np.inf], 0),
        ("log", [1], 0),
        ("cos", [0], 1),
        ("tanh", [50], 1),
        ("tanh", [-0.0], -0.0),
        ("erf", [np.inf], 1),
        ("sigmoid", [0], 0.5),
        ("sigmoid", [np.inf], 1),
        *((name, [x], x) for name in ("silu", "gelu", "gelu_tanh") for x in (np.inf, LARGEST)),
        *((name, [-np.inf], -0.0) for name in ("silu", "gelu", "gelu_tanh")),
        ("pow", [-2, 3], -8),
        ("pow", [np.nan, 0], 1),
        ("pow", [-0.0, -3], -np.inf),
        ("rem", [-6, 3], -0.0),
    ],
)
def test_exact_values(name, operands, expected):
    assert_same_bits(evaluate(name, *operands), np.array([expected], np.float32))


@both_elements
def test_a_power_that_is_a_float_comes_out_exactly(element):
    top = 2 ** (np.finfo(DTYPES[element]).nmant + 1)
    x, y, z = zip(
        *((x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= top),
        strict=True,
    )
    assert evaluate("pow", x, y, element=element).tolist() == list(z)


def test_the_measure_sees_errors():
    got = np.array([1 + 2**-22, 2**-149, 0.0, np.inf, np.nan, 1], np.float32)
    exact = np.array([1, 0, -0.0, 3e38, 1, np.nan])
    assert ulp_errors(got, exact).tolist() == [2, 1, np.inf, np.inf, np.inf, np.inf]


@pytest.mark.parametrize("fit", [f for f in fits(single=True) if not f.poles], ids=lambda f: f.name)
def test_the_fits_give_the_f32_polynomials(fit):
    assert tuple(approximate(fit, 24)[0]) == getattr(coefficients, fit.name)[F32]
