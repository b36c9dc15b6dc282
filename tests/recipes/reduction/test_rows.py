"""The CPU's reductions and scans keep their bits, and gather nothing, whichever way rows lie."""

import re

import numpy as np
import pytest

import tensmith
from tensmith.backends.registry import source_of
from tensmith.driver import lower_module
from tensmith.options import Options
from tests.support.programs import checked_program, module_of


def llvm_of(module):
    options = Options("default", "x86-64-v3")
    return source_of(lower_module(module, options), options.target)


@pytest.mark.parametrize(
    ("op", "type", "result"),
    [
        ('reduce %x {kind = "sum", axes = [0, 2], block = 100}', "[M]x3x[N]xf32", "1x3x1xf32"),
        ('reduce %x {kind = "max", axes = [0], block = 40}', "[N]x1100xf32", "1x1100xf32"),
        ('reduce %x {kind = "sum", axes = [1]}', "[N]x3xf32", "[N]x1xf32"),
        ("transpose %x", "[N]x4xf32", "4x[N]xf32"),
        ("softmax %x {axis = 0}", "21x[N]xf32", "21x[N]xf32"),
        ("softmax %x {axis = 1}", "[N]x10xf32", "[N]x10xf32"),
        ('scan %x {kind = "sum", axis = 1, reverse = true}', "[N]x7xf32", "[N]x7xf32"),
    ],
)
def test_no_vector_is_gathered(op, type, result):
    module = module_of(f"%y = graph.{op}; return %y", result, x=type)
    checked_program(module, {"M": 5, "N": 77})
    code = llvm_of(module)
    assert "masked.gather" not in code and "masked.scatter" not in code


@pytest.mark.parametrize(("mode", "element"), [("reflect", "f32"), ("wrap", "complex<f32>")])
def test_frames_clear_of_the_padding_are_loaded_whole(mode, element):
    body = f'%p = graph.pad %x {{pads = [20, 20], mode = "{mode}"}}'
    body += "; %y = graph.frame %p {size = 40, step = 9}; return %y"
    module = module_of(body, f"?x40x{element}", x=f"[T]x{element}")
    for length in (3, 200):
        checked_program(module, {"T": length})
    assert re.search(r"= load <\d+ x float>", llvm_of(module))


@pytest.mark.parametrize("last", [False, True])
def test_a_nan_beats_every_number_in_a_long_row(last):
    x = np.zeros((4, 200), np.float32)
    x[0, [70, 150]], x[1, [3, 199]], x[1, [40, 90]], x[2], x[3] = (
        -1,
        -np.inf,
        np.nan,
        np.inf,
        np.nan,
    )
    attributes = f'kind = "argmin", axes = [1], select_last_index = {str(last).lower()}'
    module = module_of(f"%y = graph.reduce %x {{{attributes}}}; return %y", "4x1xi64", x="4x?xf32")
    expected = [150, 90, 199, 199] if last else [70, 40, 0, 0]
    assert tensmith.compile(module)(x).ravel().tolist() == expected
