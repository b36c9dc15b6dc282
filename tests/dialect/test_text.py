"""What the text's constructs mean."""

import numpy as np
import pytest

import tensmith
from tests.dialect.samples import function, sample, structure, text_of


def ops_of(*lines):
    return tensmith.parse(function("%x: tensor<2x3xf32>", *lines)).entry.body.ops


def test_literals():
    a, b, c, d, e, f, g, h = tensmith.interpret(sample("literals"), {})
    assert a.tolist() == [[-128, 127], [-1, -56]]
    assert b.tolist() == [2**64 - 1] * 3
    assert c.shape == (2, 0)
    assert np.flatnonzero(d).tolist() == [0, 2, 8]
    assert e.view(np.uint16).tolist() == [0x3DCD, 0xFFC1]
    assert f.tolist() == [1 - 2j, complex(np.inf, np.float32(0.1))]
    assert g.view(np.uint64).tolist() == [1, 0x7FEFFFFFFFFFFFFF]
    assert h.tolist() == [11269506]


@pytest.mark.parametrize(
    ("number", "bits"),
    [
        ("0.125", 0x3E000000),
        ("2", 0x40000000),
        ("+2.", 0x40000000),
        ("1e-5", 0x3727C5AC),
        ("-0.0", 0x80000000),
        ("1.4e-45", 1),
        ("-inf", 0xFF800000),
        ("nan", 0x7FC00000),
        ("0x7F800001", 0x7F800001),
    ],
)
def test_a_number_takes_the_other_operands_type(number, bits):
    for operands in (f"%x, {number}", f"{number}, %x"):
        constant, _, _ = ops_of(f"%y = graph.mul {operands}")
        assert constant["value"].elements.view(np.uint32).tolist() == [bits]


@pytest.mark.parametrize(
    "spelling",
    [
        "graph.transpose %x {perm = [1, 0]} : tensor<3x2xf32>",
        "graph.transpose %x\n {perm = [1 : i64, 0 : index]} // a comment\n : tensor<?x2xf32>",
        "graph.transpose %x {perm = array<i64: 1, 0>} : (tensor<2x3xf32>) -> tensor<3 x 2 x f32>",
        '"graph.transpose"(%x) <{"perm" = [0x1, 0]}> : (tensor<2x3xf32>) -> (tensor<3x2xf32>)',
    ],
)
def test_spellings_of_one_op(spelling):
    op, _ = ops_of(f"%y = {spelling}")
    assert (op.name, op["perm"]) == ("graph.transpose", (1, 0))
    assert str(op.result.type) == "tensor<3x2xf32>"


def test_an_op_without_operands_does_not_take_the_next_line():
    iota, neg, _ = ops_of("%i = graph.iota : tensor<3xf32>", "%y = graph.neg %i")
    assert (iota.operands, neg.operands) == ((), iota.results)


def test_names_of_arguments_and_results():
    entry = sample("tour").entry
    assert [port.name for port in entry.inputs] == ['input ids: é"\n', "mask", "n"]
    assert [port.name for port in entry.outputs] == ["first rows", "output1", "output2", "output3"]


def test_each_question_mark_is_a_name_of_its_own():
    module = tensmith.parse(function("%x: tensor<?x0x?x[d0]xf32>"))
    assert str(module.entry.arguments[0].type) == "tensor<[d1]x0x[d2]x[d0]xf32>"


def test_the_entry_is_main_or_the_only_function_or_the_chosen_one():
    one, two = (f"func.func @{name}() {{ return }}" for name in ("one", "two"))
    assert tensmith.parse(one).entry.name == "one"
    assert tensmith.parse(one + function("")).entry.name == "main"
    assert tensmith.parse(str(tensmith.parse(one + two).with_entry("two"))).entry.name == "two"
    with pytest.raises(tensmith.CompileError, match=r"no @main.*@one, @two"):
        tensmith.compile(tensmith.parse(one + two))
    with pytest.raises(tensmith.CompileError, match="no function @twoo; did you mean 'two'"):
        tensmith.compile(tensmith.parse(one + two), entry="twoo")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    path = tmp_path / "tour.mlir"
    path.write_bytes(text_of("tour").replace("\n", newline).encode(encoding))
    assert structure(tensmith.load(path)) == structure(sample("tour"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read .*No such file"),
        (b"", "holds no function"),
        (b'// caf\xe9\n"// caf\xe9"', r"f.mlir:2:"),
        (b'func.func @main(%x: tensor<f32> {tensmith.name = "\xe9"}) { return }', "not UTF-8"),
        (b"func.func @caf\xe9() { return }", r"f.mlir:1:15: "),
        ("func.func".encode("utf-16")[:-1], "not whole utf-16"),
        (b"\0\0\0\0\xff", "binary"),
        (b"ML\0\0", "binary file"),
    ],
)
def test_files_that_are_not_programs(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "f.mlir").write_bytes(content)
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.load(tmp_path / "f.mlir")


def test_text_given_as_a_path():
    with pytest.raises(tensmith.CompileError, match=r"pass it to tensmith\.parse"):
        tensmith.compile(text_of("tour"))
