"""Literal answers and refusals for the indexing ops, resize, einsum and linear quantization."""

import numpy as np
import pytest
from numpy import inf, nan

import tensmith
from tests.support.bits import assert_same_bits
from tests.support.machine_code import assembly
from tests.support.programs import module_of
from tests.support.statements import runner

f32, i8, u8, i32 = np.float32, np.int8, np.uint8, np.int32
RAMP = f32([0, 4, 8, 12])

# fmt: off
ANSWERS = [
    ('scatter %a, %b, %c {kind = "max"}', f32([0.0, -0.0, nan]),
     f32([-0.0, -1, 1]), np.array([0, 0, 1, 2, 2]), f32([0.0, -0.0, -0.0, nan, 5])),
    ('scatter %a, %b, %c {kind = "add"}', f32([0]), f32([1]), np.array([0, 0]), f32([1e9, -1e9])),
    ('scatter %a, %b, %c {kind = "mean"}', i8([-2, 127]), i8([0, 127]), i8([0, 1]), i8([-3, 127])),
    ("resize %a {sizes = [2]}", f32([0, 8]), RAMP),
    ('resize %a {sizes = [2], nearest_mode = "round_prefer_ceil"}', f32([4, 12]), RAMP),
    ('resize %a {scales = [2], mode = "linear"}', f32([0, 1, 3, 5, 7, 9, 11, 12]), RAMP),
    ('resize %a {scales = [0.5], mode = "linear", antialias = true}', f32([2.5, 9.5]), RAMP),
    ('resize %a {sizes = [3], mode = "linear", coordinate_transformation_mode = "align_corners"}',
     f32([1, -inf, -inf]), f32([1, -inf])),
    ('resize %a {scales = [2], mode = "cubic"}', u8([0, 58, 197, 255]), u8([0, 255])),
    ('einsum %a {equation = "ba"}', i32([[1, 3], [2, 4]]), i32([[1, 2], [3, 4]])),
    ('einsum %a, %a {equation = "ii,jj"}', np.array(25, i32), i32([[1, 2], [3, 4]])),
    ("quantize_linear %a, %b, %c", i8([1, 3, 3, 127, -128, 0]),
     f32([1, 3, 5, 1e9, -inf, nan]), np.array(2, f32), np.array(1, i8)),
    ("dequantize_linear %a, %b {axis = 0, block_size = 2}", f32([2, 4, 30]),
     u8([1, 2, 3]), f32([2, 10])),
    ("matmul_integer %a, %b, %c, %d", i32([[-(255**2) * 601] * 2]),
     np.zeros((1, 601), u8), np.full((601, 2), 127, i8), u8([255]), i8([-128])),
]
# fmt: on


@pytest.mark.parametrize("engine", ["interpreter", "cpu"])
@pytest.mark.parametrize("answer", ANSWERS, ids=lambda answer: answer[0])
def test_answers(answer, engine):
    op, expected, *operands = answer
    assert_same_bits(runner(engine)(f"graph.{op}", expected, *operands), expected)


def test_einsum_is_one_matrix_product():
    body = '%y = graph.einsum %q, %k {equation = "bqhd,bkhd->bhqk"}; return %y'
    module = module_of(body, "[B]x3x[S]x[S]xf32", q="[B]x[S]x3x16xf32", k="[B]x[S]x3x16xf32")
    assert [x["kernel"] for x in tensmith.compile(module).plan["launches"]] == ["tsm_contraction0"]


def test_einsum_takes_the_small_product_first():
    body = '%y = graph.einsum %a, %a, %v {equation = "ij,jk,k->i"}; return %y'
    module = module_of(body, "64xf32", a="64x64xf32", v="64xf32")
    assert tensmith.compile(module).plan["workspace_bytes"] < 64 * 64


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ('scatter %x, %i, %x {kind = "add"}', r"updates must have the shape \[2, 2, 3\]"),
        ("gather_elements %x, %x", "indices must be integers"),
        ("gather_nd %x, %i {batch_dims = 1}", "fixed size from 1 to 1, not 2"),
        ("resize %x {scales = [2, 2], sizes = [2, 2]}", "either 2 'scales' or 2 'sizes'"),
        ("resize %x {scales = [1, 0]}", "a scale must lie between"),
        ('resize %i {scales = [1, 2], mode = "linear"}', "integers of up to 32 bits"),
        ('einsum %x {equation = "ij,jk"}', "names 2 operands"),
        ('einsum %x {equation = "i.j"}', "must be letters"),
        ('einsum %x {equation = "ij->ik"}', "the result's 'k'"),
        ('einsum %x {equation = "ii"}', "a diagonal needs equal axes"),
        ('einsum %x, %x {equation = "ij,jk"}', "the axes 'j' must agree"),
        ("quantize_linear %x, %x", r"scale must be one number or have the shape \[3\]"),
        ("matmul_integer %i, %i", "each factor must be i8 or ui8"),
        ("matmul_integer %q, %q, %q", "one for each row"),
    ],
)
def test_mistakes(op, message):
    with pytest.raises(tensmith.CompileError, match=message):
        module_of(f"%y = graph.{op}; return %x", "2x3xf32", x="2x3xf32", i="2x2xi64", q="2x2xi8")


def test_x86_quantizes_in_vectors():
    module = module_of("%q = graph.quantize_linear %x, 0.5; return %q", "64x64xui8", x="64x64xf32")
    code = assembly(str(module), "x86-64-v3")
    assert "vpackuswb" in code and "vcvttss2si" not in code
