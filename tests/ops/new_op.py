"""All that a new composite op takes: one declaration, and one row.

It is a pytest plugin, so that both are in place before the compiler derives its tables.
test_records.py runs the table's own tests with it, and those at the end of this file.
"""

import numpy as np
import pytest

from tensmith_dialect.attributes import FLOAT, INTEGER
from tensmith_dialect.backward import THROUGH_PARTS
from tensmith_dialect.definition import Definition
from tensmith_dialect.numerics import ROWS, Probe, Promise, finite_magnitude
from tensmith_dialect.ops import DEFINITIONS
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.site import normal_axis
from tensmith_dialect.types import BF16, F16, F32, F64, FLOATS


def _infer(site):
    site.element(site.tensors, FLOATS)
    normal_axis(site["axis"], site.tensors[0].rank)
    return site.tensors[0]


def _reference(op, x):
    norm = np.sqrt(np.sum(widen(x) ** 2, op["axis"], keepdims=True))
    return convert(widen(x) / np.maximum(norm, op["epsilon"]), op.element)


def _bound(e):
    (x,), axis = e.inputs, e.attributes["axis"]
    allowed = (e.summing(x.shape[axis]) + 4) * e.spacing(e.expected)
    return e.unless_overflow(allowed, np.sum(finite_magnitude(x) ** 2, axis, keepdims=True))


def _decompose(b, op, x):
    norm = b.graph("reduce", x, kind="l2", axes=[op["axis"]])  # which is a composite itself
    return b.graph("div", x, b.graph("max", norm, op["epsilon"]))


DEFINITIONS["graph.l2_normalize"] = Definition(
    "graph.l2_normalize",
    "x over its Euclidean norm along an axis, or over `epsilon` if that is greater.",
    ("x",),
    _infer,
    _reference,
    {"axis": INTEGER.optional(-1), "epsilon": FLOAT.optional(2.0**-20)},
    form="composite",
    promises=[Promise("reduction", "lanes", 0)],
    bound=_bound,
    probes=[Probe(["M N"], {"axis": axis}, ROWS) for axis in (0, 1)],
    decompose=_decompose,
    derivative=THROUGH_PARTS,
)

import tensmith  # noqa: E402
from tensmith.mlir.export import export  # noqa: E402
from tensmith.options import Options  # noqa: E402
from tests.ops import cases  # noqa: E402
from tests.ops.rows import at, row, use, within  # noqa: E402

ROW = row(
    "l2_normalize",
    (F32, F64),
    at("MN", (0, 3), (3, 0), (1, 1), (19, 33)),
    use("l2_normalize", "M, N"),
    use("l2_normalize", "M, N", axis=0, epsilon=0.5),
    limits=within("l2_normalize", "lanes"),
)
cases.CASES += (ROW,)

TEXT = """func.func @main(%x: tensor<[N]x40xf32>) -> tensor<[N]x40xf32> {
  %a = graph.neg %x
  %b = graph.l2_normalize %a {epsilon = 0.5}
  %c = graph.relu %b
  return %c
}"""


def test_it_parses_prints_and_exports():
    module = tensmith.parse(TEXT)
    assert "graph.l2_normalize %a {epsilon = 0.5}" in str(module)
    assert str(tensmith.parse(str(module))) == str(module)
    assert "math.sqrt" in export(module, Options()).text


@pytest.mark.parametrize("element", [F32, F16, BF16], ids=str)
def test_it_has_a_capsule_and_fuses_with_its_neighbours(element):
    module = tensmith.parse(TEXT.replace("f32", element.name))
    program, x = tensmith.compile(module), np.full((1, 40), -3, element.dtype)
    assert "generated/cpu/l2_normalize/reduction" in program.plan["capsules"]
    assert len(program.executable.launches) == 1
    assert program(x)[0, 0] == pytest.approx(40**-0.5, rel=2.0**-8)
