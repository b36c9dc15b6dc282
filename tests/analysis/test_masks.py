"""A mask's conditions against its value, and the tiles that attention skips by them."""

import functools
import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensmith
from tensmith.analysis.kernel import Kernel
from tensmith.analysis.masks import diagonals_of, support_of
from tensmith_dialect import sizes
from tests.support.bits import assert_same_bits
from tests.support.programs import module_of


def iotas(type):
    return f"%r = graph.iota {{axis = 0}} : {type}; %c = graph.iota {{axis = 1}} : {type}"


@st.composite
def masks(draw):
    """Statements that make %m from narrow iotas, which wrap or round within a few steps."""
    element, count = draw(st.sampled_from(["i8", "ui8", "f16"])), itertools.count()
    lines = [iotas(f"tensor<7x9x{element}>")]

    def new(text):
        lines.append(f"%v{(number := next(count))} = graph.{text}")
        return f"%v{number}"

    def side(name, widened):
        for op in draw(st.lists(st.sampled_from(["add", "sub", "mul"]), max_size=2)):
            name = new(f"{op} {name}, {draw(st.sampled_from([1, 2, 3, 20, 123, '%r']))}")
        return new(f"cast {name} {{to = i32}}") if widened else name

    def mask(depth):
        operands = {"not": 1, "and": 2, "or": 2, "xor": 2, "select": 3}
        if (op := draw(st.sampled_from(["compare", *operands][: 6 if depth else 1]))) in operands:
            return new(f"{op} {', '.join(mask(depth - 1) for _ in range(operands[op]))}")
        kind, wide = (
            draw(st.sampled_from(["lt", "le", "gt", "ge", "eq", "ne"])),
            draw(st.booleans()),
        )
        return new(f'compare {side("%c", wide)}, {side("%r", wide)} {{kind = "{kind}"}}')

    lines.append(f"return {mask(2)}")
    return module_of(";".join(lines), "7x9xi1")


@settings(max_examples=80)
@given(masks())
def test_the_conditions_hold_wherever_the_mask_does(module):
    kernel = Kernel.of(tensmith.run_passes(module, "fuse").entry.results[0].op)
    support = support_of(kernel, kernel.root, "$i1")
    diagonals = diagonals_of(module.entry.results[0])
    for (row, column), admitted in np.ndenumerate(tensmith.interpret(module, {})):
        if diagonals:
            values = [value for start, value in diagonals.runs(-2, 8) if start <= row - column]
            assert values[-1] == admitted

        def hold(conditions, point={"$i0": row, "$i1": column}):  # noqa: B006
            return all(sizes.evaluate(size, point) >= 0 for size in conditions)

        if hold(support.provided) and (admitted or support.exact):
            assert any(map(hold, support.alternatives)) == admitted


def attention(mask, element="i32"):
    body = f"""{iotas(f"tensor<[M]x[K]x{element}>")}; {mask}
        %s = graph.matmul %q, %k; %y = graph.attend %s, %v, %m; return %y"""
    ports = {"q": "[M]x4xf32", "k": "4x[K]xf32", "v": "[K]x8xf32", "d": "[M]x[K]xi1"}
    return module_of(body, "[M]x8xf32", **ports)


CAUSAL = 'graph.compare %c, %r {kind = "le"}'
WINDOW = f"""%a = {CAUSAL}; %f = graph.add %c, 40; %b = graph.compare %f, %r {{kind = "le"}}
    %n = graph.not %b; %m = graph.and %a, %n"""
BIASED = f"""%a = {CAUSAL}; %z = graph.constant dense<0.0> : tensor<f32>
    %b = graph.select %a, %z, -inf; %m = graph.greater %b, -1.0"""
NOT_AHEAD = f"%a = {CAUSAL}; %t = graph.constant dense<true> : tensor<i1>; %n = graph.xor %a, %t;"
NOT_AHEAD += "%m = graph.not %n"


@pytest.mark.parametrize(
    ("mask", "element"),
    [(f"%m = {CAUSAL}", "f64"), (BIASED, "i32"), (NOT_AHEAD, "i64")],
    ids=["floats", "bias", "xor"],
)
def test_a_spelling_gives_the_same_triangle_in_the_graph_and_in_a_kernel(mask, element):
    module = module_of(f"{iotas(f'tensor<9x9x{element}>')}; {mask}; return %m", "9x9xi1")
    assert diagonals_of(module.entry.results[0]).runs(-2, 8) == [(-8, False), (0, True)]
    kernel = Kernel.of(tensmith.run_passes(module, "fuse").entry.results[0].op)
    support = support_of(kernel, kernel.root, "$i1")
    assert support.exact and support.alternatives == ((sizes.symbol("$i0") - sizes.symbol("$i1"),),)


@pytest.mark.parametrize(
    ("mask", "element"),
    [
        (f"%m = {CAUSAL}", "i32"),
        (f"%m = {CAUSAL}", "i8"),
        (WINDOW, "i64"),
        (f"%a = {CAUSAL}; %m = graph.and %a, %d", "i32"),
        (f'%f = graph.add %c, {2**31 - 300}; %m = graph.compare %f, %r {{kind = "le"}}', "i32"),
        (f"%m = {CAUSAL}", "f32"),
        (
            "%f = graph.add %c, 1900.0; %g = graph.add %r, 1900.0; %m = graph.less_equal %f, %g",
            "f16",
        ),
        (BIASED, "i32"),
    ],
    ids=[
        "causal",
        "wrapped-i8",
        "window",
        "causal-and-data",
        "wrapped-i32",
        "floats",
        "rounded",
        "bias",
    ],
)
def test_skipping_by_conditions_keeps_the_bits_of_a_mask_that_is_data(mask, element):
    rng, rows, keys = np.random.default_rng(0), 330, 530
    shapes = {"q": (rows, 4), "k": (4, keys), "v": (keys, 8)}
    inputs = {name: rng.standard_normal(shape, "f") for name, shape in shapes.items()}
    inputs["d"] = rng.random((rows, keys)) < 0.9
    body = f"{iotas(f'tensor<[M]x[K]x{element}>')}; {mask}; return %m"
    data = tensmith.interpret(module_of(body, "[M]x[K]xi1", d="[M]x[K]xi1"), {"d": inputs["d"]})
    expected = _by_data().run(inputs | {"d": data})
    assert_same_bits(tensmith.compile(attention(mask, element)).run(inputs), expected)


@functools.cache
def _by_data():
    return tensmith.compile(attention("%m = graph.and %d, %d"))


def test_a_causal_mask_is_not_evaluated_to_find_the_live_keys():
    def evaluations(mask):
        text = str(tensmith.run_passes(attention(mask), "fuse,lower"))
        return len(re.findall(r'loop.compare .*"le".*x?i1>', text))

    assert 0 < evaluations(f"%m = {CAUSAL}") < evaluations(f"%a = {CAUSAL}; %m = graph.or %a, %d")


def test_a_literal_with_zeros_of_both_signs_on_one_diagonal_is_no_band():
    def diagonals(zero):
        rows = f"[[1.0, 0.0, 0.0], [1.0, 1.0, {zero}], [1.0, 1.0, 1.0]]"
        body = f"""%z = graph.constant dense<{rows}> : tensor<3x3xf32>
            %r = graph.div 1.0, %z; %m = graph.greater %r, 0.0; return %m"""
        return diagonals_of(module_of(body, "3x3xi1").entry.results[0])

    assert diagonals("0.0") is not None and diagonals("-0.0") is None
