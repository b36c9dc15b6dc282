"""Scans keep the bits of their fixed order, however they are fused, split and scheduled."""

import numpy as np
import pytest

import tensmith
from tests.support.bits import assert_same_bits
from tests.support.programs import checked_program, launches, module_of


def scan_of(type, attributes):
    return module_of(f"%y = graph.scan %x {{{attributes}}}; return %y", type, x=type)


@pytest.mark.parametrize(
    ("type", "attributes", "count"),
    [
        ("[M]x[N]xf32", 'kind = "sum", axis = 1, block = 64', 1),
        ("[N]x[M]xf32", 'kind = "sum", exclusive = true, block = 64', 1),
        ("[M]x[N]xf64", 'kind = "prod", axis = 1, reverse = true, block = 40', 1),
        ("[N]xf32", 'kind = "sum", block = 64', 3),
        ("2x[N]xf32", 'kind = "sum", axis = 1, exclusive = true, reverse = true, block = 64', 3),
        ("[N]x3x4xf32", 'kind = "sum", reverse = true, block = 40', 3),
        ("[N]xi32", 'kind = "min", exclusive = true, block = 64', 3),
        ("[M]x3xf32", 'kind = "sum", axis = 1', 1),
        ("[M]x1xf32", 'kind = "max", axis = 1, exclusive = true', 1),
        ("1xf32", 'kind = "sum"', 1),
    ],
)
def test_whole_and_split_rows_have_the_fixed_order(type, attributes, count, device):
    module = scan_of(type, attributes)
    program = checked_program(module, {"M": 5, "N": 461}, device=device)
    assert launches(program) == (count if device == "cpu" else 1)  # a GPU asks the call


def test_a_prefix_has_the_same_bits_at_every_length():
    program = tensmith.compile(scan_of("[N]xf32", 'kind = "sum"'))
    x = np.random.default_rng(0).standard_normal(70001, np.float32)
    whole = program(x)
    for length in (0, 1, 31, 33, 4096, 4097, 65536):
        assert_same_bits(program(x[:length]), whole[:length])
    in_one_launch = tensmith.compile(scan_of("[M]x[N]xf32", 'kind = "sum", axis = 1'))
    assert_same_bits(in_one_launch(x[None])[0], whole)


def test_a_long_sum_does_not_drift():
    program = tensmith.compile(scan_of("[N]xf32", 'kind = "sum"'))
    assert program(np.full(5_000_000, 0.0005, np.float32))[-1] == pytest.approx(2500, rel=1e-4)


@pytest.mark.parametrize(
    ("attributes", "x", "expected"),
    [
        ('kind = "sum", exclusive = true', [[1, 1e8], [1, np.inf]], [[0, 1], [0, 1]]),
        ('kind = "max"', [[-0.0, 0, -0.0, np.nan, 1]], [[-0.0, 0, 0, np.nan, np.nan]]),
        ('kind = "min"', [[0, -0.0, 0, np.nan, -1]], [[0, -0.0, -0.0, np.nan, np.nan]]),
        ('kind = "max", exclusive = true, reverse = true', [[3, 1, 2]], [[2, 2, -np.inf]]),
    ],
)
def test_special_values(attributes, x, expected, device):
    module = scan_of("[M]x[N]xf32", f"axis = 1, {attributes}")
    x, expected = np.array(x, np.float32), np.array(expected, np.float32)
    assert_same_bits(tensmith.interpret(module, {"x": x}), expected)
    assert_same_bits(tensmith.compile(module, device=device)(x), expected)


@pytest.mark.parametrize(
    ("body", "result", "count"),
    [
        ("%e = graph.exp %x; %s = graph.cumsum %e {axis = 1}; %y = graph.div %e, %s", "MxN", 1),
        ("%t = graph.transpose %x; %s = graph.cumprod %t; %y = graph.relu %s", "NxM", 1),
        ("%s = graph.cumsum %x {axis = 1}; %y = graph.transpose %s", "NxM", 1),
        ("%s = graph.cumsum %x; %y = graph.cumsum %s {axis = 1}", "MxN", 2),
        ("%s = graph.cumsum %x; %t = graph.cumprod %x; %y = graph.add %s, %t", "MxN", 2),
        ("%p = graph.softmax %x {axis = 1}; %y = graph.cumsum %p {axis = 1}", "MxN", 2),
        ("%s = graph.cumsum %x {axis = 1}; %y = graph.reduce_max %s {axes = [1]}", "Mx1", 2),
        (
            "%t = graph.reduce_sum %x {axes = [1]}; %s = graph.cumsum %x {axis = 1};"
            "%y = graph.div %s, %t",
            "MxN",
            2,
        ),
    ],
)
def test_fusion(body, result, count, device):
    result = result.replace("M", "[M]").replace("N", "[N]")
    module = module_of(f"{body}; return %y", f"{result}xf32", x="[M]x[N]xf32")
    assert launches(checked_program(module, {"M": 35, "N": 70}, device=device)) == count


@pytest.mark.parametrize("passes", ["fuse", "split-scans,fuse"])
def test_the_interpreter_runs_the_printed_kernels(passes):
    module = scan_of("2x[N]xi32", 'kind = "sum", axis = 1, reverse = true, block = 8')
    fused = tensmith.parse(str(tensmith.run_passes(module, passes)))
    assert "kernel.scan" in str(fused)
    x = np.arange(60, dtype=np.int32).reshape(2, 30)
    assert_same_bits(tensmith.interpret(fused, {"x": x}), x[:, ::-1].cumsum(1, x.dtype)[:, ::-1])


@pytest.mark.parametrize(
    ("type", "attributes", "cause"),
    [("4xf32", 'kind = "sum", axis = 1', "axis"), ("4xi1", 'kind = "sum"', "i1")],
)
def test_mistakes_are_refused(type, attributes, cause):
    with pytest.raises(tensmith.CompileError, match=f"graph.scan.*{cause}"):
        scan_of(type, attributes)
