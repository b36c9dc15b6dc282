"""The CPU's reductions and scans keep their bits, and gather nothing, whichever way rows lie."""

import re

import numpy as np
import pytest

import tensmith
from tests.support.bits import assert_same_bits
from tests.support.graphs import Graph
from tests.support.machine_code import llvm_of
from tests.support.oracle import expected_bits
from tests.support.programs import assert_computes, checked_program, module_of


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


def checked(body, argument, result, *runs):
    module = module_of(f"{body}; return %y", result, x=argument)
    program = tensmith.compile(module)
    for at, dims in enumerate(runs):
        assert_computes(program, Graph(module, {}, at), dims, at_end=at % 2)
    return module


@pytest.mark.parametrize(
    ("body", "argument", "result"),
    [
        ("%t = graph.transpose %x; %y = graph.softmax %t", "50x[N]xf32", "[N]x50xf32"),
        ("%t = graph.softmax %x; %y = graph.transpose %t", "[N]x50xf32", "50x[N]xf32"),
        (
            "%t = graph.transpose %x {perm = [2, 0, 1]}; %y = graph.softmax %t",
            "3x16x[N]xf32",
            "[N]x3x16xf32",
        ),
    ],
)
def test_rows_beside_a_transpose_are_turned_in_tiles(body, argument, result):
    code = llvm_of(checked(body, argument, result, {"N": 1}, {"N": 77}))
    assert "masked.gather" not in code and "masked.scatter" not in code


def test_a_strip_joins_only_the_chains_that_the_call_fills():
    lengths = ({"M": m, "N": 37} for m in (0, 1, 3, 17, 32, 33, 41, 75))
    body = '%y = graph.reduce %x {kind = "sum", axes = [0], block = 40}'
    module = checked(body, "[M]x[N]xf32", "1x[N]xf32", *lengths)
    assert re.search(
        r'"\$chain\d*", stop = "min', str(tensmith.run_passes(module, "decompose,fuse,lower"))
    )


def test_tiny_rows_that_are_written_lie_side_by_side():
    lengths = ({"M": m, "N": 37} for m in (1, 3, 6, 7))
    module = checked("%y = graph.softmax %x", "[N]x[M]xf32", "[N]x[M]xf32", *lengths)
    assert "%kept" in str(tensmith.run_passes(module, "decompose,fuse,lower"))
    assert "masked.scatter" in llvm_of(module)


def test_a_rows_logarithm_stands_outside_its_loops():
    module = module_of("%y = graph.log_softmax %x; return %y", "[N]x512xf32", x="[N]x512xf32")
    lowered = tensmith.run_passes(module, "decompose,fuse,lower")
    ops = [op for function in lowered.functions.values() for op in function.body.walk()]
    inner = [op for op in ops if op.name == "loop.for" and op["index"].startswith("$v")]
    assert inner and all(x.name != "loop.div" for op in inner for x in op.regions[0].walk())


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("element", ["f32", "f64"])
def test_extremes_are_found_among_integers(kind, element):
    body = f'%y = graph.reduce %x {{kind = "{kind}", axes = [1]}}; return %y'
    module = module_of(body, f"[N]x1x{element}", x=f"[N]x45x{element}")
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40, -1.5]
    x = np.empty((len(special), len(special), 45), f"float{element[1:]}")
    x[:], x[..., 40] = np.reshape(special, (-1, 1, 1)), special
    inputs = {"x": x.reshape(-1, 45)}
    assert_same_bits(tensmith.compile(module).run(inputs), expected_bits(module, inputs))
    assert f"llvm.s{kind}.v32" in llvm_of(module)


@pytest.mark.parametrize("special", [False, True])
def test_a_norm_finds_the_range_for_a_dynamic_quantization(special):
    body = """%n = graph.layer_norm %x, %g; %y = graph.mul %n, %g
      %q, %scale, %zero = graph.dynamic_quantize_linear %y; return %q, %scale, %zero"""
    module = module_of(body, "[M]x96xui8, f32, ui8", x="[M]x96xf32", g="96xf32")
    kernels = str(
        tensmith.run_passes(module, "number-nodes,expand-layers,decompose,fuse,fuse-siblings")
    )
    (norm,) = (text for text in kernels.split("kernel.compute") if '"sum"' in text)
    assert norm.count('"max"') == 2
    program = tensmith.compile(module)
    for rows in 0, 1, 37:
        inputs = Graph(module, {}, 0).inputs({"M": rows}, special)
        assert_same_bits(program.run(inputs), expected_bits(module, inputs))
