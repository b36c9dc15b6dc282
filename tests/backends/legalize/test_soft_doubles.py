"""f64 in integers has the bits of the machine's own. The loop interpreter runs both."""

import itertools

import numpy as np
import pytest

from tensmith.backends.legalize.soft_doubles import NAMES, in_integers
from tensmith.loop.builder import LoopBuilder
from tensmith.targets import TARGETS
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.loop_interpreter.registers import compute
from tensmith_dialect.loop_interpreter.tasks import Allowance, Reads, Tasks
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.elementwise.pointwise import COMPARISONS
from tensmith_dialect.types import ELEMENTS, F32, F64, I1, UI64
from tests.ops.case import edge_values
from tests.support.bits import assert_same_bits

OTHERS = [F32, I1, *(x for x in ELEMENTS.values() if x.is_integer)]
COUNT = 20000


def numbers(random, element):
    """Any bits, short significands that make ties, and neighbours of 1 and of the range's ends."""
    if element is I1:
        return random.random(COUNT) < 0.5
    bits = random.integers(0, 2**64, COUNT, np.uint64)
    bits &= ~np.uint64(0) << random.integers(0, 64, COUNT, np.uint64) * (bits % np.uint64(2))
    if element is not F64:
        bits >>= random.integers(0, 64, COUNT, np.uint64) * (random.random(COUNT) < 0.5)
        return bits.astype(f"u{element.bytes}").view(element.dtype)
    centres = random.choice([0, 0, 0, 0, 50, -140, 127, -530, 512, -1050, 1022], COUNT)
    near = np.ldexp(np.frexp(bits.view(float))[0], centres + random.integers(-3, 15, COUNT))
    return np.where(random.random(COUNT) < 0.2, bits.view(float), near)


@np.errstate(all="ignore")
def assert_as_the_machine(name, types, result, **attributes):
    random = np.random.default_rng(0)
    edges = zip(*itertools.product(*map(edge_values, types)), strict=True)
    given = [
        np.array([*x, *numbers(random, t)], t.dtype) for x, t in zip(edges, types, strict=True)
    ]
    if name in ("add", "fma"):  # sums that cancel
        rest = given[0] * given[1] if name == "fma" else given[0]
        given[-1][-COUNT::4] = (-rest * (1 + random.integers(-2, 3, len(rest)) / 2**52))[-COUNT::4]
    op, b = (
        Op(f"loop.{name}", map(Value, types), attributes, [result]),
        LoopBuilder(TARGETS["apple7"]),
    )
    stand_ins = [Value(UI64 if x is F64 else x) for x in types]
    got = in_integers(op, [*map(b.here, stand_ins)])
    kernel, columns = b.finish(name, 1), [x[:, None] for x in given]
    tasks = Tasks(kernel, range(len(given[0])), [], {}, Allowance(), Reads(kernel))
    tasks.values |= {v: x.view(v.type.dtype) for v, x in zip(stand_ins, columns, strict=True)}
    tasks.run(kernel.body)
    assert_same_bits(tasks.values[got.value].view(result.dtype), compute(op, *columns))


@pytest.mark.parametrize("name", NAMES)
def test_arithmetic(name):
    assert_as_the_machine(name, [F64] * len(definition_of(f"loop.{name}").operands), F64)


@pytest.mark.parametrize("kind", COMPARISONS)
def test_comparisons(kind):
    assert_as_the_machine("compare", [F64, F64], I1, kind=kind)


@pytest.mark.parametrize("other", OTHERS, ids=str)
def test_conversions(other):
    assert_as_the_machine("convert", [F64], other)
    assert_as_the_machine("convert", [other], F64)
