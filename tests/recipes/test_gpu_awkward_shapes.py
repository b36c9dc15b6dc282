"""Shapes whose rows fit neither sectors nor banks: the lint is clean, and the bits are right."""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith.audit.lint.remarks import lint
from tensmith.targets import TARGETS
from tests.recipes.gpu_programs import inputs_of
from tests.support.bits import assert_same_bits
from tests.support.programs import module_of


def conv(stride, pad):
    return f"%y = graph.conv %x, %w {{strides = [{stride}, {stride}], pads = {[pad] * 4}}}"


def reduce(kind, axis):
    return f'%y = graph.reduce %x {{kind = "{kind}", axes = [{axis}]}}'


PRODUCT, SCAN = "%y = graph.matmul %x, %w", "%y = graph.cumsum %x"
IMAGE, C64 = "?x?x?x?xf32", "complex<f32>"
# The body, the result, the arguments, and the sizes of a large call and of a small one.
CASES = {
    "stem": (conv(2, 3), IMAGE, {"x": "1x3x[N]x64xf32", "w": "32x3x7x7xf32"}, 900, 3),
    "small_stem": (conv(2, 1), IMAGE, {"x": "1x3x[N]x64xf32", "w": "16x3x3x3xf32"}, 900, 5),
    "thin": (PRODUCT, "?x?xf32", {"x": "[N]x3xf32", "w": "3x3xf32"}, 10**6, 70),
    "ragged": (PRODUCT, "?x?xf32", {"x": "[N]x50xf32", "w": "50x10xf32"}, 10**6, 70),
    "columns": (reduce("max", 0), "?x?xf32", {"x": "[N]x20xf32"}, 10**6, 70),
    "half_columns": (reduce("mean", 0), "?x?xf16", {"x": "[N]x100xf16"}, 10**6, 70),
    "classes": (reduce("argmax", 1), "?x?xi64", {"x": "[N]x10xf32"}, 10**6, 200),
    "half_rows": ("%y = graph.softmax %x {axis = 1}", "?x?xf16", {"x": "[N]x768xf16"}, 10**4, 3),
    "half_turned": ("%y = graph.transpose %x", "?x?xf16", {"x": "[N]x48xf16"}, 10**5, 40),
    "column_scans": (SCAN, "?x?xf32", {"x": "[N]x20xf32"}, 10**6, 70),
    **{
        f"fft_{n}": ("%y = graph.fft %x", f"?x?x{C64}", {"x": f"[N]x{n}x{C64}"}, 1024, 5)
        for n in (243, 256, 257, 1000)
    },
    "rfft": ("%y = graph.rfft %x", f"?x?x{C64}", {"x": "[N]x400xf32"}, 1024, 5),
    "irfft": ("%y = graph.irfft %x", "?x?xf32", {"x": f"[N]x257x{C64}"}, 1024, 5),
}


def remarks(executable, **call):
    return [x.message for x in lint(executable, TARGETS["sm_80"], call).remarks]


def assert_has_the_cpus_bits(program, module, constants=None, **call):
    inputs = inputs_of(program, **call)
    expected = tensmith.compile(module, constants=constants).run(inputs)
    assert_same_bits(program.run(inputs), expected)


@pytest.fixture(autouse=True)
def without_ptxas(monkeypatch):
    monkeypatch.setattr("tensmith.backends.cuda.lint.find_ptxas", lambda: None)


@pytest.mark.parametrize("case", CASES)
def test_the_lint_is_clean_and_the_bits_are_the_cpus(case):
    body, result, arguments, large, small = CASES[case]
    module = module_of(f"{body}; return %y", result, **arguments)
    program = tensmith.compile(module, device="cuda-sim", target="sm_80")
    assert remarks(program.executable, N=large) == []
    assert_has_the_cpus_bits(program, module, N=small)


def test_a_strip_of_columns_is_as_wide_as_the_call_needs(monkeypatch):
    """With one multiprocessor, a few columns fill the device."""
    monkeypatch.setitem(TARGETS, "sm_80", replace(TARGETS["sm_80"], multiprocessors=1))
    module = module_of("%y = graph.softmax %x {axis = 1}; return %y", "?x?x?xf32", x="3x40x[C]xf32")
    program = tensmith.compile(module, device="cuda-sim", target="sm_80")
    for columns, blocks in (3, 2), (21, 3), (24, 9), (45, 5):
        assert_has_the_cpus_bits(program, module, C=columns)
        assert program.driver.launches[-1].grid[0] == blocks


@pytest.mark.parametrize("is_turned", [False, True])
def test_the_rows_of_a_classifiers_weights_start_at_sectors(is_turned):
    body = f"%t = graph.transpose %w {{perm = {[1, 0] if is_turned else [0, 1]}}}"
    shape = (100, 1280) if is_turned else (1280, 100)
    body += "; %y = graph.matmul %x, %t; return %y"
    module = module_of(body, "?x?xf32", x="1x1280xf32", w="{}x{}xf32".format(*shape))
    constants = {"w": np.random.default_rng(0).standard_normal(shape, np.float32)}
    program = tensmith.compile(module, constants=constants, device="cuda-sim", target="sm_80")
    assert_has_the_cpus_bits(program, module, constants)
    assert remarks(program.executable) == []
