"""Derivatives at ties, kinks, zeros and extremes, as docs/reference/ops.md states them."""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith_dialect.backward import filled
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.pullback import pull_back, pull_back_along
from tensmith_dialect.types import F32, TensorType
from tests.ops.gradients import Traced, assert_matches_differences
from tests.support.bits import as_tuple

inf, nan = np.inf, np.nan
_NAMES = {"float32": "f32", "float64": "f64", "int64": "i64", "complex64": "complex<f32>"}


def _traced(body, **inputs):
    """The statements are apart by `;`, and the last gives the result."""
    ports = (
        f"%{name}: tensor<{''.join(f'{n}x' for n in x.shape)}{_NAMES[x.dtype.name]}>"
        for name, x in inputs.items()
    )
    lines = body.replace(";", "\n")
    module = tensmith.parse(f"func.func @main({', '.join(ports)}) {{\n{lines}\nreturn\n}}")
    traced = Traced.of(module)
    return replace(traced, results=traced.ops[-1].results[:1])


def _of_sum(traced):
    """The gradient of the sum of the first result."""
    b, y = Builder(), traced.results[0]
    sums = pull_back_along(b, traced.ops, traced.sources, [(y, filled(b, y.tensor, 1))], False)
    shares = tuple(sums.get(x) or filled(b, x.tensor) for x in traced.sources)
    return Traced(traced.arguments, (*traced.ops, *b.ops), shares)


def _assert_gives(traced, inputs, expected):
    compiled = as_tuple(tensmith.compile(traced.module).run(inputs))
    for results in traced(inputs), compiled:
        for got, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=0)


_POOL = "{kernel_shape = [2], pads = [1, 0]}"
# fmt: off
# The op, its operands, and the gradients of the sum of its result.
CONVENTIONS = [
    ("relu %a", [[-1, 0, 1]], [[0, 0, 1]]),
    ("abs %a", [[-1, 0, 1]], [[-1, 0, 1]]),
    ("max %a, %b", [[1, 2, 3], [2, 2, 2]], [[0, 0.5, 1], [1, 0.5, 0]]),
    ("min %a, %a, %b", [[1, 2], [2, 2]], [[1, 2 / 3], [0, 1 / 3]]),
    ("clamp %a, %b, %c", [[0, 1, 2, 3, 0, 2], [1, 1, 1, 1, 3, 3], [2, 2, 2, 2, 2, 2]],
     [[0, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0], [0, 0, 0, 1, 1, 1]]),
    ("pow %a, %b", [[0, 0, 0, 0], [0, 1, 2, 0.5]], [[0, 1, 0, inf], [0, 0, 0, 0]]),
    ("pow %a, 3.0", [[-2, 0]], [[12, 0]]),
    ("sqrt %a", [[0, 4]], [[inf, 0.25]]),
    ("rem %a, %b", [[1, -7], [0.1, 2]], [[1, 1], [-9, 3]]),
    ("atan2 %a, %b", [[0, 1e30, 1e-30], [0, 1e30, 0]], [[0, 5e-31, 0], [0, -5e-31, -1e30]]),
    ("asinh %a", [[0, -1e30]], [[1, 1e-30]]),
    ("acosh %a", [[1, 1e30]], [[inf, 1e-30]]),
    ("tanh %a", [[-inf, -1e30, 0, inf]], [[0, 0, 1, 0]]),
    ("sigmoid %a", [[-inf, -40, 0, inf]], [[0, np.exp(-40), 0.25, 0]]),
    ("softplus %a", [[-inf, -40, 0, 200, inf]], [[0, np.exp(-40), 0.5, 1, 1]]),
    ("silu %a", [[-inf, 0, 1e30, inf]], [[0, 0.5, 1, 1]]),
    ("gelu %a", [[-inf, 0, 1e30, inf]], [[0, 0.5, 1, 1]]),
    ('gelu %a {approximate = "tanh"}', [[-inf, 0, 1e30, inf]], [[0, 0.5, 1, 1]]),
    ("expm1 %a", [[-40]], [[np.exp(-40)]]),
    ("log_softmax %a", [[-inf, 0, 0]], [[1, -0.5, -0.5]]),
    ("softmax %a", [[-inf, 1e30, 0]], [[0, 0, 0]]),
    ("reduce_max %a", [[3, 1, 3]], [[0.5, 0, 0.5]]),
    ("reduce_min %a", [[3, nan, 1]], [[0, 1, 0]]),
    ("stop_gradient %a", [[1, nan]], [[0, 0]]),
    ('reduce %a {kind = "fmax"}', [[nan, 1, 3]], [[0, 0, 1]]),
    ("reduce_l2 %a", [[0, 0]], [[0, 0]]),
    ("reduce_prod %a", [[2, 0, 3]], [[0, 6, 0]]),
    ('scan %a {kind = "max"}', [[1, 3, 3, 2]], [[1, 1, 2, 0]]),
    (f"max_pool %a {_POOL}", [[[[-inf, -inf, 2, 2]]]], [[[[2, 0, 2, 0]]]]),
    ("top_k %a {k = 1}", [[1, 3, 3]], [[0, 1, 0]]),
    ("neighbor %a, %b {k = 3}", [[[0, 0], [3, 4]], [[0, 0]]],
     [[[0, 0], [0.6, 0.8]], [[-0.6, -0.8]]]),
]
# fmt: on


@pytest.mark.parametrize(
    ("op", "operands", "expected"), CONVENTIONS, ids=[x[0] for x in CONVENTIONS]
)
def test_conventions(op, operands, expected):
    inputs = dict(zip("abc", map(np.float32, operands), strict=False))
    results = "%y, %at" if op.startswith(("top_k", "neighbor")) else "%y"
    _assert_gives(_of_sum(_traced(f"{results} = graph.{op}", **inputs)), inputs, expected)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("replace", [[0, 1], [0, 0, 1]]), ("max", [[1 / 3, 1], [1 / 3, 0, 1 / 3]])],
)
def test_updates_that_meet(kind, expected):
    inputs = {"x": np.float32([2, 5]), "at": np.zeros(3, np.int64), "new": np.float32([2, 1, 2])}
    traced = _traced(f'%y = graph.scatter %x, %at, %new {{kind = "{kind}"}}', **inputs)
    _assert_gives(_of_sum(traced), inputs, expected)


def test_a_step_against_a_complex_gradient_descends():
    inputs = {"z": np.complex64([3 + 4j, 0])}
    _assert_gives(_of_sum(_traced("%y = graph.abs %z", **inputs)), inputs, [[0.6 + 0.8j, 0]])


@pytest.mark.parametrize(
    "op",
    [
        "reduce_prod %x {axes = [1]}",
        "cumprod %x {axis = 1}",
        "cumprod %x {axis = 1, exclusive = true, reverse = true}",
        'scatter %x, %at, %new {kind = "mul", axis = 1}',
        "mul_no_nan %x, %new",
    ],
)
def test_products_with_zeros_have_first_and_second_derivatives(op):
    """Each row has another choice of four factors as 0."""
    zeros = np.arange(16)[:, None] >> np.arange(4) & 1
    x, new = np.random.default_rng(0).uniform(0.5, 2, (2, 16, 4))
    inputs = {"x": x * zeros, "new": new * zeros[:, ::-1], "at": np.int64([1, 0, 1, 1])}
    traced = _traced(f"%y = graph.{op}", **inputs)
    gradient = traced.gradient()
    assert_matches_differences(traced, gradient, inputs)
    assert_matches_differences(gradient, gradient.gradient(), inputs)


@pytest.mark.parametrize(
    ("branch", "first", "second"),
    [
        ("%t = graph.sqrt %x", 1 / 4, -1 / 32),
        ("%t = graph.log %x", 1 / 4, -1 / 16),
        ("%t = graph.div 1.0, %x", -1 / 16, 1 / 32),
        ("%t = graph.pow %x, 1.5", 3, 3 / 8),
        ("%r = graph.sqrt %x; %t = graph.mul %r, %r", 1, 0),
        ("%r = graph.log %x; %s = graph.mul %r, 0.5; %t = graph.exp %s", 1 / 4, -1 / 32),
    ],
)
def test_a_branch_that_is_not_taken_sends_back_no_nan(branch, first, second):
    inputs = {"x": np.float32([-1, 0, 4])}
    chosen = "%c = graph.greater %x, 0.0; %y = graph.select %c, %t, 0.0"
    gradient = _of_sum(_traced(f"{branch}; {chosen}", **inputs))
    _assert_gives(gradient, inputs, [[0, 0, first]])
    _assert_gives(_of_sum(gradient), inputs, [[0, 0, second]])


@pytest.mark.parametrize(
    "op", ["softmax %x", "log_softmax %x", "layer_norm %x, %w", "cumprod %x {axis = 1}"]
)
def test_nor_does_a_row_that_is_not_taken(op):
    inputs = {"x": np.float32([[1, 2], [-inf, -inf]]), "w": np.float32([1, 3])}
    chosen = "%c = graph.greater %x, 0.0; %y = graph.select %c, %t, 0.0"
    of_x, of_w = _of_sum(_traced(f"%t = graph.{op}; {chosen}", **inputs))(inputs)
    assert np.isfinite([*of_x[0], *of_w]).all() and not of_x[1].any()


def test_an_op_without_a_derivative_is_named():
    x = Value(TensorType((2,), F32))
    op = Op("foreign.aten", [x], {}, [x.type])
    with pytest.raises(tensmith.CompileError, match=r"foreign\.aten has no derivative: only PyT"):
        pull_back(Builder(), op, [x], op.results, [x], [True])
    assert pull_back(Builder(), op, [x], op.results, [x], [False]) == [None]
    inputs = {"x": np.float32([1])}
    body = "%h = graph.cast %x {to = f16}; %y = graph.bitcast %h {to = bf16}"
    with pytest.raises(tensmith.CompileError, match=r"graph\.bitcast has no derivative: it reads"):
        _of_sum(_traced(body, **inputs))
