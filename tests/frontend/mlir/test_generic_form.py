"""The generic form needs nothing of upstream's, and nothing has verified it."""

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from tensmith.cli import main
from tensmith.frontend.mlir import upstream


def function(arguments, body, name="main"):
    """A module of one function. The body's last line lists the results and their types."""
    *lines, last = body.strip().split("\n")
    values, types = last.split(" : ")
    inside = "\n".join([*lines, f'"func.return"({values}) : ({types}) -> ()'])
    head = f'"func.func"() <{{sym_name = "{name}"}}> ({{\n^bb0({arguments}):'
    return f"{head}\n{inside}\n}}) : () -> ()\n"


def constant(literal, type):
    line = f'%c = "stablehlo.constant"() <{{value = {literal} : {type}}}> : () -> {type}'
    return function("", f"{line}\n%c : {type}")


F4, I = "tensor<4xf32>", "tensor<i32>"  # noqa: E741
NEGATE = function(f"%x: {F4}", f'%y = "stablehlo.negate"(%x) : ({F4}) -> {F4}\n%y : {F4}')


@pytest.fixture(autouse=True)
def without_upstream(monkeypatch):
    monkeypatch.setattr(upstream, "find_spec", lambda name: None)


@pytest.mark.parametrize(
    ("literal", "type", "expected"),
    [
        ("dense<[1.5, 0xFF800000, -0.0]>", "3xf32", np.float32([1.5, -np.inf, -0.0])),
        ('dense<"0x0100FFFF">', "2xi16", np.int16([1, -1])),
        ('dense<"0x0100">', "3xi16", np.int16([1, 1, 1])),
        ("dense<[[255], [-128]]>", "2x1xi8", np.int8([[-1], [-128]])),
        ("dense<18446744073709551615>", "ui64", np.array(2**64 - 1, "u8")),
        ("dense<[true, false]>", "2xi1", np.array([True, False])),
        ('dense<"0x0501">', "9xi1", np.array([1, 0, 1, 0, 0, 0, 0, 0, 1], bool)),
        ("dense<[(1.0, -2.0), (0.0, 3.0e+00)]>", "2xcomplex<f32>", np.complex64([1 - 2j, 3j])),
        ("dense<>", "0x2xf64", np.zeros((0, 2))),
        ("dense_resource<w>", "2xf16", np.float16([1, 2])),
    ],
)
def test_a_literal_keeps_its_bits(literal, type, expected):
    resources = '{-# dialect_resources: { builtin: { w: "0x02000000003C0040" } } #-}'
    got = tensmith.interpret(tensmith.parse(constant(literal, f"tensor<{type}>") + resources), {})
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


def test_a_large_literal_is_a_weight():
    array = np.arange(5000, dtype="f")
    module = tensmith.parse(constant(f'dense<"0x{array.tobytes().hex()}">', "tensor<5000xf32>"))
    assert "graph.parameter" in str(module)
    np.testing.assert_array_equal(tensmith.compile(module)(), array)


def test_commands_take_it_from_a_file_or_a_pipe(tmp_path):
    (path := tmp_path / "f.mlir").write_text(NEGATE)
    for arguments, given in (["opt", str(path)], None), (["opt", "-"], NEGATE):
        assert "graph.neg %arg0" in CliRunner().invoke(main, arguments, given).stdout


def test_without_a_main_each_public_function_can_be_the_entry():
    text = NEGATE.replace("main", "minus") + NEGATE.replace("main", "size").replace("negate", "abs")
    x, module = np.float32([1, -2, 3, -4]), tensmith.parse(text)
    assert tensmith.interpret(module, {"arg0": x}, entry="minus").tolist() == [-1, 2, -3, 4]
    assert tensmith.interpret(module, {"arg0": x}, entry="size").tolist() == [1, 2, 3, 4]


def test_one_error_lists_all_that_is_unsupported():
    text = function(
        f"%x: {F4}",
        f"""%a = "stablehlo.custom_call"(%x) <{{call_target_name = "sgetrf"}}> : ({F4}) -> {F4}
%b = "stablehlo.all_reduce"(%a) : ({F4}) -> {F4} loc(#call)
%c = "stablehlo.all_reduce"(%b) : ({F4}) -> {F4}
%d = "stablehlo.convert"(%c) : ({F4}) -> tensor<4xf8E5M2>
%c : {F4}""",
    )
    aliases = '#here = loc("model.py":7:3 to :9)\n#call = loc("sum"(callsite(#here at "a.py":1:1)))'
    with pytest.raises(tensmith.CompileError) as caught:
        tensmith.parse(text + aliases)
    assert [(str(note.location), note.message) for note in caught.value.notes] == [
        ("<string>:3:1", "the custom call @sgetrf is used 1 time, first here"),
        ("model.py:7:3", "stablehlo.all_reduce is used 2 times, first here"),
        ("<string>:6:1", "the type tensor<4xf8E5M2> is used 1 time, first here"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(%x) :", "(%z) :", "3:25: expected a value that is defined before it, not '%z'"),
        ("(%x) :", "(%x#1) :", "expected a value that is defined before it"),
        (f"({F4}) -> {F4}", f"({I}) -> {F4}", "states other types than its operands have"),
        ("%y =", "%y:2 =", "stablehlo.negate states 1 result"),
        ("negate", "add", "3:1: stablehlo.add: graph.add: "),
        ("negate", "transpose", "stablehlo.transpose: it needs the attribute 'permutation'"),
        ("negate", "while", "stablehlo.while: its operands, attributes, regions and results do"),
        ("negate", "is_finite", f"it gives a tensor<4xi1>, not the {F4} that it states"),
        ('negate"(%x)', 'negate"(%x) [^bb1]', "jumps to another block"),
        ('negate"(%x)', f'negate"(%x) {{a = {"[" * 99}', "nests more than 64 deep"),
        ('"stablehlo.negate"(%x)', '"func.call"(%x) {callee = @main, jax.x}', "regions recur"),
        ('"stablehlo.negate"(%x)', '"func.call"(%x) {callee = @f, jax.x}', "does not define @f"),
        ("\n}) : () -> ()\n", "", "not the end of the text"),
    ],
)
def test_a_mistake_is_named(old, new, message):
    with pytest.raises(tensmith.CompileError) as caught:
        tensmith.parse(NEGATE.replace(old, new, 1))
    assert message in str(caught.value)


@pytest.mark.parametrize("literal", ["dense<[1, 2]>", "dense<[a, b, c]>", "dense_resource<gone>"])
def test_a_wrong_literal_is_refused(literal):
    with pytest.raises(tensmith.CompileError, match=r"literal|resource gone"):
        tensmith.parse(constant(literal, "tensor<3xi32>"))


def test_custom_syntax_says_what_to_install(monkeypatch, tmp_path):
    text = "func.func @main(%x: T) -> T {\n  %y = OP %x : T\n  return %y : T\n}".replace("T", F4)
    with pytest.raises(tensmith.ResourceError, match="pip install jaxlib"):
        tensmith.parse(text.replace("OP", "stablehlo.abs"))
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho \"No module named 'mlir'\" >&2\nexit 1\n")
    python.chmod(0o755)
    monkeypatch.setenv("TENSMITH_MLIR_PYTHON", str(python))
    with pytest.raises(tensmith.ResourceError, match="conda-forge mlir-python-bindings"):
        tensmith.parse(text.replace("OP", "math.absf"))


def test_an_upstream_op_among_ours_is_our_syntax_error():
    body = "%a = graph.exp %x\n%b = math.exp %a : T\nreturn %b : T"
    with pytest.raises(tensmith.CompileError, match=r"unknown op 'math\.exp'"):
        tensmith.parse(f"func.func @main(%x: T) -> T {{\n{body}\n}}".replace("T", F4))


@pytest.mark.parametrize("length", [2, 13, 32])
def test_any_comparator_sorts_stably(length):
    """a - b < 0 has no key to be seen."""
    T = f"tensor<3x{length}xi32>"
    text = function(
        f"%x: {T}, %y: {T}",
        f"""%s:2 = "stablehlo.sort"(%x, %y) <{{dimension = 1 : i64}}> ({{
^bb0(%a: {I}, %b: {I}, %c: {I}, %d: {I}):
%gap = "stablehlo.subtract"(%a, %b) : ({I}, {I}) -> {I}
%zero = "stablehlo.constant"() <{{value = dense<0> : {I}}}> : () -> {I}
%less = "stablehlo.compare"(%gap, %zero) <{{comparison_direction = #stablehlo<comparison_direction LT>}}> : ({I}, {I}) -> tensor<i1>
"stablehlo.return"(%less) : (tensor<i1>) -> ()
}}) : ({T}, {T}) -> ({T}, {T})
%s#0, %s#1 : {T}, {T}""",  # noqa: E501
    )
    x, y = np.random.default_rng(length).integers(0, [[[5]], [[999]]], (2, 3, length), "i")
    order = np.argsort(x, 1, kind="stable")
    expected = [np.take_along_axis(each, order, 1) for each in (x, y)]
    np.testing.assert_array_equal(tensmith.compile(tensmith.parse(text))(x, y), expected)


@pytest.mark.parametrize(
    ("op", "attributes", "element", "meaning"),
    [
        ("subtract", "", "i32", lambda a, b: a - b),
        ("maximum", "broadcast_dimensions = array<i64: 0>", "i32", lambda a, b: np.maximum(a, b.T)),
        ("shift_right_logical", "", "i32", lambda a, b: a >> b),
        ("compare", "comparison_direction = #chlo<comparison_direction LT>", "i1", np.less),
    ],
)
def test_chlo_broadcasts_by_itself(op, attributes, element, meaning):
    A, B, Y = "tensor<?x1xi32>", "tensor<3xi32>", f"tensor<?x?x{element}>"
    line = f'%y = "chlo.broadcast_{op}"(%a, %b) {{{attributes}}} : ({A}, {B}) -> {Y}'
    module = tensmith.parse(function(f"%a: {A}, %b: {B}", f"{line}\n%y : {Y}"))
    a, b = np.int32([[9], [1], [40]]), np.int32([[0, 2, 3]])
    got = tensmith.interpret(module, {"arg0": a, "arg1": b[0]})
    np.testing.assert_array_equal(got, meaning(a, b), strict=True)


def test_a_constant_like_another_tensor():
    line = f'%y = "chlo.constant_like"(%x) <{{value = 2.5 : f32}}> : ({F4}) -> {F4}'
    module = tensmith.parse(function(f"%x: {F4}", f"{line}\n%y : {F4}"))
    assert tensmith.interpret(module, {"arg0": np.zeros(4, "f")}).tolist() == [2.5] * 4
