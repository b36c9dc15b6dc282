"""An interpreter that gives generated code's very bits, one op at a time and with nothing fused.

Exact ops are the dialect's references and sums follow the NumPy model of the fixed orders. Any
other op is compiled alone, and held to its limits against the reference there and then.
"""

import contextlib
import math
from functools import cache

import numpy as np

import tensmith
from tensmith.audit.single import SingleOps
from tensmith.options import Options
from tensmith.passes.discardable import CAPSULE, is_node
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.interpreter import Interpreter
from tensmith_dialect.ir import Op
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.ops.reductions.reduction import reduced_axes
from tensmith_dialect.types import F64, NARROW
from tests.support.bits import assert_none
from tests.support.limits import assert_within_limits, is_exact, roundoff
from tests.support.orders import matmul_in_order, reduce_in_order, scan_in_order

_HOST = Options()
# The ops whose roundings a rewrite may move.
_ROUNDING = {"add", "sub", "mul", "div", "fma", "pow", "exp", "softmax", "reduce"}
_ROUNDING |= {"matmul", "conv", "batch_norm", "average_pool"}
# The noise, in units of roundoff. f16 and bf16 have no digits to spare, and sum in f32.
_NOISE, _NARROW_NOISE = 16, 2
# An error may be this many times the furthest of the samples, which end once it is.
_MARGIN, _SAMPLES = 2, 64


@cache
def _elementwise(name, approximate, elements, result):
    """One program serves every shape."""
    ports = ", ".join(f"%x{at}: tensor<[N]x{element}>" for at, element in enumerate(elements))
    operands = ", ".join(f"%x{at}" for at in range(len(elements)))
    attributes = f'{{approximate = "{approximate}"}}' if approximate else ""
    body = f"%y = {name} {operands} {attributes}\nreturn %y"
    text = f"func.func @main({ports}) -> tensor<[N]x{result}> {{\n{body}\n}}"
    return tensmith.compile(tensmith.parse(text), threads=1)


def _pointwise(op, operands):
    elements = tuple(x.tensor.element for x in op.operands)
    approximate = op.attributes.get("approximate")
    program = _elementwise(op.name, approximate, elements, op.result.tensor.element)
    operands = np.broadcast_arrays(*operands)
    return program(*(x.ravel() for x in operands)).reshape(operands[0].shape)


def _reduce(op, x):
    axes = reduced_axes(op.attributes, x.ndim)
    join = np.multiply if op["kind"] == "prod" else np.add
    total = reduce_in_order(x * x if op["kind"] == "l2" else x, axes, join, op["block"])
    if op["kind"] == "mean":
        total = total / x.dtype.type(math.prod(x.shape[axis] for axis in axes))
    return np.sqrt(total) if op["kind"] == "l2" else total


def _scan(op, x):
    order = np.s_[..., :: -1 if op["reverse"] else 1]
    join = np.multiply if op["kind"] == "prod" else np.add
    y = scan_in_order(np.moveaxis(x, op["axis"], -1)[order], join, op["exclusive"], op["block"])
    return np.moveaxis(y[order], -1, op["axis"])


def _model_of(op, operands):
    """A NumPy model of the op's fixed order, where there is one and it is quick."""
    element, kind = op.results[0].tensor.element, op.attributes.get("kind")
    if not element.is_float or kind == "fmax":
        return None
    if op.name == "graph.matmul":  # an f64 FMA comes from exact fractions
        is_slow = element is F64 and operands[0].size * operands[1].size > 2000
        return None if is_slow else lambda op, a, b: matmul_in_order(a, b)
    if op.name == "graph.scan":
        return None if op["restart"] or operands[0].size > 100 * op["block"] else _scan
    return _reduce if op.name == "graph.reduce" else None


def _evaluator(gpu):
    on_host, on_gpu = SingleOps(_HOST, "cpu"), gpu and SingleOps(gpu, f"{gpu.target.device}-sim")

    def run(op, operands, sizes):
        if not is_node(op) or is_exact(op):
            return evaluate(op, operands, sizes)
        type = op.results[0].tensor.substitute(sizes)
        capsule = gpu and gpu.registry.capsules.get(op.attributes.get(CAPSULE))
        if instruction := capsule.numerics.instruction if capsule else "":
            got = on_gpu(op, operands, sizes)
        elif model := _model_of(op, operands):
            wide = [x.astype(np.float32) if type.element in NARROW else x for x in operands]
            return [np.asarray(model(op, *wide)).astype(type.element.dtype).reshape(type.shape)]
        elif definition_of(op.name).pointwise:
            got = [_pointwise(op, operands)]
        else:
            bare = Op(op.name, op.operands, op.meaning, [x.type for x in op.results])
            got = on_host(bare, operands, sizes)
        for at, pair in enumerate(zip(got, evaluate(op, operands, sizes), strict=True)):
            assert_within_limits(op, operands, sizes, *pair, instruction, result=at)
        return got

    return run


def expected_bits(module, inputs, constants=None, gpu=None):
    """With the options of a `gpu`, the nodes of a planned module may be on its tensor cores."""
    with np.errstate(all="ignore"):
        return tuple(Interpreter(module, constants or {}, _evaluator(gpu))(**inputs))


def _with_noise(rng, has_winograd):
    """An evaluator that moves the operands and results of arithmetic by a few roundings."""

    def shaken(x, element, size=None):
        if not element.part.is_float:
            return x
        unit, tiny = roundoff(element)
        size = np.abs(widen(x)) if size is None else size
        reach = (_NARROW_NOISE if element in NARROW else _NOISE) * unit * size + tiny * (size > 0)
        noise = np.where(np.isfinite(x), reach, 0) * rng.uniform(-1, 1, x.shape)
        return np.where(noise == 0, x, widen(x) + noise).astype(x.dtype)  # -0 stays

    def run(op, operands, sizes):
        name = op.name.removeprefix("graph.")
        if name not in _ROUNDING or op.attributes.get("kind", "sum") not in ("sum", "prod"):
            return evaluate(op, operands, sizes)
        if name != "pow":  # whose exponent has to stay whole
            pairs = zip(operands, op.operands, strict=True)
            operands = [shaken(x, value.tensor.element) for x, value in pairs]
        (y,), size = evaluate(op, operands, sizes), None
        if name == "conv" and has_winograd:  # it mixes a tile's errors, and its infinities into NaN
            size = np.abs(y).max((-2, -1), keepdims=True, initial=0)
            y = np.where(np.isfinite(size), y, np.nan).astype(y.dtype)
        return [shaken(y, op.result.tensor.element, size)]

    return run


def _joined(arrays):
    return np.concatenate([widen(x).ravel() for x in arrays])


def _distance(a, b):
    distance = np.where(a == b, 0, np.abs(a - b))
    return np.where(np.isnan(distance), np.inf, distance)


@np.errstate(all="ignore")
def assert_near(rewritten, original, inputs, constants):
    """A rewrite moves roundings, so it may move a result only as far as other roundings could.

    Both graphs run in the interpreter, which computes each op in f64. How far other roundings move
    an element is sampled, by running the original with noise (Monte Carlo arithmetic). That follows
    cancellation and thresholds, element by element. What was not finite may become anything.
    """

    def run(module, evaluator=evaluate):
        taken = (inputs[port.name] for port in module.entry.inputs)
        return list(Interpreter(module, constants, evaluator)(*taken))

    try:
        expected = run(original)
    except tensmith.InputError:
        return
    got = run(rewritten)
    assert [x.dtype for x in got] == [x.dtype for x in expected]
    shapes, got_shapes = ([x.shape for x in xs] for xs in (expected, got))
    got, expected = _joined(got), _joined(expected)
    error = np.full(expected.shape, np.inf)
    if got_shapes == shapes:
        error = np.where(np.isfinite(expected), _distance(got, expected), 0)
    ops = (op for function in rewritten.functions.values() for op in function.body.walk())
    noisy = _with_noise(np.random.default_rng(0), any(x.name == "graph.winograd" for x in ops))
    allowed = np.zeros(error.shape)
    for _ in range(_SAMPLES):
        if got_shapes == shapes and (error <= allowed).all():
            return
        with contextlib.suppress(tensmith.InputError):  # the noise may reach an index
            sample = run(original, noisy)
            if [x.shape for x in sample] != shapes:  # a size hangs on a rounding
                return
            allowed = np.maximum(allowed, _MARGIN * _distance(_joined(sample), expected))
    assert got_shapes == shapes
    assert_none(error > allowed, got, expected, "a rewrite errs by more than roundings can")
