"""Value bounds against the interpreter, and the guards that they remove."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensmith
from tensmith.analysis.bounds import Bounds
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Function, Module, Port, Value, default_outputs
from tensmith_dialect.types import F16, F32, I8, I64, UI8, TensorType
from tests.ops.case import edge_values
from tests.support.bits import assert_same_bits
from tests.support.graphs import Graph
from tests.support.programs import assert_computes, launches, module_of

N = sizes.symbol("N")
ELEMENTS = (I8, UI8, I64, F32, F16)
UNARY = ["neg", "abs", "relu", "floor", "round"]
BINARY = ["add", "sub", "mul", "div", "rem", "mod", "min", "max"]


@st.composite
def programs(draw):
    """A few ops over an argument, an iota and literals. Every value is a result."""
    element, b = draw(st.sampled_from(ELEMENTS)), Builder()
    type = TensorType((draw(st.sampled_from([N, 40, 200])),), element)
    x = Value(type, "x")
    values = [x, b.graph("iota", type=type)]
    numbers = st.sampled_from([*edge_values(element).tolist(), 1, 2, 5, 100])

    def operand():
        if draw(st.booleans()):
            return b.scalar(draw(numbers), element)
        return draw(st.sampled_from(values[::-1]))

    own = ["exp", "tanh", "sin"] if element.is_float else ["and", "right_shift"]
    for name in draw(
        st.lists(st.sampled_from([*UNARY, *BINARY, *own, "clamp", "select", "cast"]), min_size=4)
    ):
        last = draw(st.sampled_from(values[::-1]))
        if name == "cast":
            values.append(b.graph("cast", last, to=draw(st.sampled_from(ELEMENTS))))
            made = b.graph("cast", values.pop(), to=element)
        elif name == "select":
            made = b.graph(name, b.graph("compare", x, operand(), kind="lt"), last, operand())
        else:
            more = 0 if name in (*UNARY, "exp", "tanh", "sin") else 1 + (name == "clamp")
            made = b.graph(name, last, *(operand() for _ in range(more)))
        values.append(made)
    values.append(b.graph("pad", values[-1], pads=[1, 0]))
    values += [b.graph("reduce", values[-2], kind=kind) for kind in ("min", "max")]
    b.create("func.return", values)
    return Module.of(
        Function("main", Block([x], b.ops), (Port("x"),), default_outputs(len(values)))
    )


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # edge values in f16
@settings(max_examples=200)
@given(programs(), st.sampled_from([0, 1, 40, 300]))
def test_every_element_lies_within_its_bounds(module, n):
    type, bounds = module.entry.arguments[0].tensor, Bounds()
    x = np.resize(edge_values(type.element), type.concrete_shape({"N": n}))
    for value, array in zip(
        module.entry.results, tensmith.interpret(module, {"x": x}), strict=True
    ):
        found, numbers = bounds[value], array[array == array].tolist()
        low, high = (
            end if isinstance(end, float) else sizes.evaluate(end, {"N": n})
            for end in (found.low, found.high)
        )
        assert all(low <= number <= high for number in numbers), value.op
        assert found.nan or len(numbers) == array.size, value.op


IOTA = "%a = graph.iota : tensor<[N]xi64>"
LAST = '%n = graph.size {of = "N-1"}'
INPUTS = {"x": np.arange(5, dtype="f"), "k": np.array([-(2**31), -7, 0, 3, 2**31 - 1], np.int32)}


def gather(index):
    body = f"{index}; %y = graph.gather %x, %i; return %y"
    return module_of(body, "?xf32", x="[N]xf32", k="[N]xi32")


def is_checked(module):
    return "check_index" in str(tensmith.run_passes(module, "inline,decompose,fuse"))


@pytest.mark.parametrize(
    ("index", "count"),
    [
        (f"{IOTA}; {LAST}; %i = graph.sub %n, %a", 1),
        (f"{IOTA}; %i = graph.div %a, 2", 1),
        (f"{IOTA}; %i = graph.sub -1, %a", 1),
        (f"{LAST}; %w = graph.cast %k {{to = i64}}; %i = graph.clamp %w, 0, %n", 1),
        ('%n = graph.size {of = "N"}; %w = graph.cast %k {to = i64}; %i = graph.rem %w, %n', 1),
        ("%i = graph.constant dense<[0, -1]> : tensor<2xi32>", 1),
        ('%i = graph.reduce %k {kind = "argmax"}', None),
    ],
    ids=["reversed", "halved", "negative", "clamp", "rem", "literal", "argmax"],
)
def test_an_index_in_range_is_not_checked(index, count, device):
    module = gather(index)
    fused = tensmith.parse(str(tensmith.run_passes(module, "inline,decompose")))
    for source in (module, fused):
        program = tensmith.compile(source, device=device)
        assert count in (None, launches(program)) and not is_checked(source)
        assert_same_bits(program.run(INPUTS), tensmith.interpret(module, INPUTS))


@pytest.mark.parametrize(
    "index",
    [
        f"{IOTA}; %i = graph.add %a, 1",
        "%m = graph.abs %k; %i = graph.min %m, 0",  # the least integer stays negative
        "%m = graph.relu %k; %s = graph.add %m, 1; %i = graph.min %s, 0",  # the greatest wraps
        "%i = graph.constant dense<[0, 5]> : tensor<2xi32>",
    ],
    ids=["shifted", "abs", "wrapped", "literal"],
)
def test_an_index_that_can_be_out_of_range_still_fails_the_call(index):
    with pytest.raises(tensmith.InputError, match="out of range"):
        tensmith.compile(gather(index)).run(INPUTS)


@pytest.mark.parametrize(
    "consumer",
    [
        "graph.pad %g {pads = [9, 1, 9, 2]}",
        "graph.matmul %g, %x",
        "graph.matmul %x, %g",
        'graph.reduce %g {kind = "sum", axes = [0]}',
    ],
    ids=["pad", "left", "right", "reduce"],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_an_unchecked_index_fuses_and_stays_inside_its_tensor(consumer, axis):
    body = f"""{IOTA}; {LAST}; %i = graph.sub %n, %a; %e = graph.neg %x
        %g = graph.gather %e, %i {{axis = {axis}}}; %y = {consumer}; return %y"""
    module = module_of(body, "?x?xi32", x="[N]x[N]xi32")
    program = tensmith.compile(module)
    for n, at_end in ((19, True), (19, False), (1, True), (0, True)):
        assert_computes(program, Graph(module, {}, 0), {"N": n}, at_end)


def test_a_narrow_iota_is_trusted_only_where_it_cannot_wrap():
    index = "%i = graph.iota : tensor<[N]xi8>"
    assert not is_checked(
        gather(f'graph.require {{left = 128, relation = "ge", right = "N"}}; {index}')
    )
    assert "check_index" in str(tensmith.run_passes(gather(index), "inline,decompose"))


def test_exp_of_what_is_at_most_zero_is_shorter_and_keeps_its_bits():
    def exp_of(argument):
        return module_of(f"{argument}; %y = graph.exp %t; return %y", "?xf32", x="[N]xf32")

    known = exp_of("%m = graph.abs %x; %t = graph.neg %m")
    unknown = exp_of("%m = graph.abs %x; %t = graph.div %m, -1.0")
    x = np.concatenate([edge_values(F32), np.linspace(0, 110, 5000, dtype="f")])
    assert_same_bits(tensmith.compile(known)(x), tensmith.compile(unknown)(x))
    short, long = (str(tensmith.run_passes(m, "fuse,lower")) for m in (known, unknown))
    assert short.count("\n") < long.count("\n") - 4
