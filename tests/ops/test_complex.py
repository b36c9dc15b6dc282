"""Complex numbers beyond the op table: the ends of the range, fusion, and the instructions."""

import numpy as np
import pytest

import tensmith
from tensmith.backends.registry import source_of
from tensmith.driver import lower_module
from tensmith.options import Options
from tensmith_dialect.types import C64, C128
from tests.ops.agreement import assert_agrees
from tests.ops.complex_cases import random_complex
from tests.ops.rows import at, constant, index, row, use
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.programs import launches, module_of

inf, nan = np.inf, np.nan
VECTOR = "[N]xcomplex<f32>"


def test_the_ends_of_the_range(device):
    body = "%a = graph.abs %x; %r = graph.sqrt %x; %q = graph.div %x, %y; return %a, %r, %q"
    module = module_of(body, f"[N]xf32, {VECTOR}, {VECTOR}", x=VECTOR, y=VECTOR)
    big, small = 2.0**120, 2.0**-148
    z = 3 + 4j
    rows = [  # x, y, abs(x), sqrt(x), x / y
        (z * big, z * big, 5 * big, (2 + 1j) * 2.0**60, 1),
        (z * small, 2 * small, 5 * small, (2 + 1j) * 2.0**-74, z / 2),
        (complex(-4, -0.0), 2j, 4, complex(0, -2), complex(-0.0, 2)),
        (complex(nan, inf), 1, inf, complex(inf, inf), complex(nan, nan)),
        (-z, 0, 5, 1 - 2j, complex(-inf, -inf)),
        (0, 0, 0, 0, complex(nan, nan)),
    ]
    x, y, size, root, quotient = np.array(rows, np.complex64).T
    assert_same_bits(tensmith.compile(module, device=device)(x, y), (size.real, root, quotient))


def test_a_chain_is_one_launch_that_stays_inside_its_tensors():
    body = """%r = graph.slice %x {starts = [-1], ends = [-9223372036854775807], steps = [-1]}
        %c = graph.conj %r; %twice = graph.mul %c, 2.0
        %p = graph.pad %twice {pads = [3, 0]}; return %p"""
    program = tensmith.compile(module_of(body, "[N+3]xcomplex<f32>", x=VECTOR))
    assert launches(program) == 1
    for n, at_end in (1, False), (5, True), (37, False), (37, True):
        x = random_complex(n)
        expected = np.pad(2 * x[::-1].conj(), (3, 0))
        np.testing.assert_array_equal(
            run_guarded(program, {"x": x}, [expected], at_end)[0], expected
        )


def test_pairs_of_floats_become_complex_numbers_and_back():
    """As ONNX has them."""
    body = """%a = graph.slice %x {axes = [1], starts = [0], ends = [1]}
        %b = graph.slice %x {axes = [1], starts = [1], ends = [2]}
        %z = graph.complex %a, %b; %c = graph.conj %z; %r = graph.real %c; %i = graph.imag %c
        %y = graph.concat %i, %r {axis = 1}; return %y"""
    program = tensmith.compile(module_of(body, "[N]x2xf32", x="[N]x2xf32"))
    for n, at_end in (1, False), (32, True), (4133, True):
        x = random_complex(n, 1).view(np.float32)
        expected = x[:, ::-1] * np.float32([-1, 1])
        assert_same_bits(run_guarded(program, {"x": x}, [expected], at_end)[0], expected)
    options = Options("default", "x86-64-v3", {"N": 64})
    code = source_of(
        lower_module(module_of(body, "[N]x2xf32", x="[N]x2xf32"), options), options.target
    )
    assert "gather" not in code and "scatter" not in code


def test_parts_are_shuffled_and_not_gathered():
    body = "%y = graph.mul %x, %x; %t = graph.transpose %y; return %t"
    module = module_of(body, "64x128xcomplex<f32>", x="128x64xcomplex<f32>")
    options = Options("default", "x86-64-v3")
    code = source_of(lower_module(module, options), options.target)
    assert "load <16 x float>" in code and "store <16 x float>" in code
    assert "gather" not in code and "scatter" not in code


def test_views_sums_and_products(device):
    """Outside the op table, which would compile these kernels for every target."""
    case = row(
        "complex",
        (C64,),
        at("MN", (0, 3), (1, 1), (9, 33)),
        use("transpose", "M, N"),
        lambda _: use("pad", "M, N", pads=[1, 3, 0, 2])(C128),
        use("gather", "M, N", index("N", "N"), axis=1),
        use("reduce", "M, N", kind="sum", axes=[1]),
        use("matmul", "M, 5", constant("5, 3")),
    )
    program = case.compile(device=device)
    for inputs in case.calls():
        assert_agrees(case, program, inputs)


def test_running_sums_means_and_products_with_a_vector():
    body = """%s = graph.cumsum %x {axis = 1}
        %m = graph.reduce_mean %x {axes = [0], keepdims = false}
        %p = graph.matmul %x, %m; return %s, %p"""
    matrix = "5x40xcomplex<f64>"
    module = module_of(body, f"{matrix}, 5xcomplex<f64>", x=matrix)
    x = random_complex(5, 40, dtype=np.complex128)
    for got, expected in zip(
        tensmith.compile(module)(x), (x.cumsum(1), x @ x.mean(0)), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-13)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("graph.less %x, %x", "complex numbers have no order"),
        ("graph.cast %x {to = f32}", "it would drop the imaginary part"),
        ("graph.max %x, %x", "not complex<f32>"),
        ("graph.complex %h, %h", "it takes f32 or f64, not f16"),
        ("graph.real %h", "it takes complex numbers, not f16"),
    ],
)
def test_mistakes(statement, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        module_of(f"%y = {statement}; return %x", VECTOR, x=VECTOR, h="2xf16")
