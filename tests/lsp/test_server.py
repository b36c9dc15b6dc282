"""What an editor sees. ‸ marks the cursor."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tensmith.cli import main
from tensmith_dialect.text.printer import print_module
from tests.dialect.samples import function, sample, text_of

ROOT = Path(__file__).parents[2]
X, T = "%x: tensor<2x3xf32>", "tensor<2x3xf32>"


def opened(editor, marked):
    """The cursor's line and column."""
    editor.open(marked.replace("‸", ""))
    before = marked.partition("‸")[0].split("\n")
    return len(before) - 1, len(before[-1])


def among_errors(line):
    """The line in a function whose other lines have errors of each kind."""
    before = "%bad = graph.add %x,, %x", "%sum = graph.reduce_sum %x", "%worse = graph.nothing %x"
    return function(X, *before, line, "%later = graph.matmul %x, %x")


def span(found):
    assert found.range.start.line == found.range.end.line
    return found.range.start.line, found.range.start.character, found.range.end.character


def test_errors_come_and_go_as_the_text_changes(editor):
    editor.open(function(X, "%a = graph.sofmax %x", "%b = graph.neg %a : tensor<2xf33>"))
    unknown_op, unknown_type = editor.diagnostics()
    assert unknown_op.message == "unknown op 'graph.sofmax'; did you mean 'graph.softmax'?"
    assert (span(unknown_op), span(unknown_type)) == ((1, 7, 19), (2, 22, 35))
    editor.change(function(X, "%a = graph.add %x,"))
    assert [*map(span, editor.diagnostics())] == [(1, 19, 20)]
    editor.change(function(X, "%a = graph.softmax %x"))
    assert editor.diagnostics() == []
    editor.change("?")
    assert len(editor.diagnostics()) == 1
    editor.close()
    assert editor.diagnostics(closed=True) == []


@pytest.mark.parametrize("op", ["graph.add %x", 'graph.size {of = "M"}'])
def test_an_op_from_another_file_has_its_error_in_this_one(editor, op):
    editor.open(function(X, f'%y = {op} loc("model.py":70:1)'))
    (error,) = editor.diagnostics()
    assert span(error)[:2] == (1, 7) and error.message.endswith("(from model.py:70:1)")


def test_hints_stand_where_the_text_has_no_type(editor):
    lines = (
        f"%stated = graph.neg %x : {T}",
        "%bad = graph.add %x,",
        "%unknown = graph.neg %bad",
        "%h:2 = graph.split %x {num_outputs = 2}",
        "%a, %b = graph.for %i to 3 iter_args(%u = %x, %w: tensor<?x3xf32> = %h#0) {",
        "  graph.yield %u, %w",
        "}",
    )
    editor.open(function(X, *lines))
    assert editor.hints() == [
        (4, 6, ": (tensor<1x3xf32>, tensor<1x3xf32>)"),
        (5, 4, f": {T}"),
        (5, 8, ": tensor<[d0]x3xf32>"),
        (5, 23, ": tensor<i64>"),
        (5, 41, f": {T}"),
    ]
    assert len(editor.hints(4, 5)) == 1


def test_hints_outlast_an_error_in_a_callee(editor):
    text = (ROOT / "examples/minilm/encoder.mlir").read_text()
    editor.open(text)
    whole = editor.hints()
    assert editor.diagnostics() == [] and len(whole) == len(re.findall(r"%\w+ = [^:\n]*\n", text))
    editor.change(text.replace("graph.matmul %x, %transposed", "graph.matmul %x, %"))
    assert len(editor.diagnostics()) == 1
    assert [line for line, _, _ in sorted({*whole} - {*editor.hints()})] == [8, 9]


@pytest.mark.parametrize(
    ("name", "hint"), [("kernel", (3, 6, ": tensor<f32>")), ("loop", (10, 9, ": vector<4xf32>"))]
)
def test_the_lower_dialects(editor, name, hint):
    editor.open(text_of(name))
    assert editor.diagnostics() == [] and hint in editor.hints()
    assert f"\n{name}." in editor.hover(hint[0], 14).contents.value


HOVERS = [
    ("%y = graph.sof‸tmax %x", "graph.softmax x\n.*over its sum.*Inexact.*`axis = -1`"),
    ("%y = ‸graph.reduce_max %x {", 'Short for `graph.reduce {kind = "max"}`.*keepdims'),
    (f'%y = "graph.n‸eg"(%x) : ({T}) -> {T}', "graph.neg x"),
    ("%y = graph.reduce_max %x {keep‸dims =", "true or false.*Whether a reduced axis stays"),
    ("%y = graph.scan %x {\n  rest‸art = true}", "false\n\nWith `restart`, each block"),
    ('%y = graph.gelu %x {approximate = "ta‸nh"}', '"none", "tanh".*tanh approximation'),
    ("%y = graph.neg %x {sche‸dule = {}}", "kernel's schedule"),
    ("%y = graph.add %s‸um,", "%sum: tensor<1x1xf32>"),
    ("%y‸ = graph.transpose %x", "%y: tensor<3x2xf32>"),
    ("%y = graph.for %i to 3 iter_args(%u = %x) {\n%v = graph.add %x, %‸i ?\n}", "%i: tensor<i64>"),
    ("%y = graph.neg %b‸ad", None),
    ("%y = graph.neg %la‸ter", None),
    ("%y = graph.neg %x  // graph.n‸eg", None),
    ('%y = graph.parameter {name = "%x"} ‸: tensor<f32>', None),
]


@pytest.mark.parametrize(("line", "shown"), HOVERS)
def test_hover(editor, line, shown):
    found = editor.hover(*opened(editor, among_errors(line)))
    assert re.search(shown, found.contents.value, re.DOTALL) if shown else found is None


def test_hover_outside_of_an_ops_first_line(editor):
    text = 'func.func @f(%n: tensor<i64> {graph.si‸ze = "N"}) { return }'
    assert "the size of this name" in editor.hover(*opened(editor, text)).contents.value
    assert "%n: tensor<i64>" in editor.hover(0, 14).contents.value
    text = print_module(sample("kernel"), generic=True).replace("extents", "ext‸ents")
    assert "The length of each" in editor.hover(*opened(editor, text)).contents.value


# The line, all labels or some after `...`, and the line once the first of them is chosen.
COMPLETIONS = [
    ("%y = graph.sof‸", "... graph.softmax graph.reduce_sum", "%y = graph.softmax"),
    ("%y = ‸", "... graph.add kernel.compute loop.for", "%y = graph.add"),
    ("‸", "... return", "return"),
    ('%y = "graph.ne‸"(%x)', "... graph.neg", '%y = "graph.neg"(%x)'),
    ("%y = graph.add %x, %‸", "%worse %sum %bad %x", "%y = graph.add %x, %worse"),
    ("%y = graph.add ‸", "%worse %sum %bad %x", "%y = graph.add %worse"),
    ("%y = graph.add %s‸, %x", "... %sum", "%y = graph.add %sum, %x"),
    ("%y = graph.layer_norm %x {‸", "axis epsilon", "%y = graph.layer_norm %x {axis = "),
    ("%y = graph.layer_norm %x {‸, axis = 0}", "epsilon", None),
    ("%y = graph.layer_norm %bad {axis = 0,\n e‸}", "epsilon", None),
    ("%y = graph.argmax %x {ax‸ = 0}", "... axis", "%y = graph.argmax %x {axis = 0}"),
    ("%y = func.call @main(%x) {‸}", "prefix once sizes binds", None),
    ("%y = graph.gelu %x {approximate = ‸", "none tanh",
     '%y = graph.gelu %x {approximate = "none"'),
    ('%y = graph.reduce %x {kind = "s‸"}', "... sum", '%y = graph.reduce %x {kind = "sum"}'),
    ('%y = graph.reduce %x {kind = "s‸}', "... sum", '%y = graph.reduce %x {kind = "sum"}'),
    ("%y = graph.reduce_sum %x {keepdims = ‸}", "true false", None),
    ("%y = graph.cast %x {to = b‸", "... bf16", "%y = graph.cast %x {to = bf16"),
    ("%y = func.call @‸", "@main", None),
    ("%y = graph.if %x {\n    %in = graph.neg %x\n  } else {\n    %z = graph.neg %‸\n  }",
     "%worse %sum %bad %x", None),
    ("%y = graph.for %i to 3 iter_args(%u = %x) {\n    graph.yield ‸\n  }",
     "%u %i %worse %sum %bad %x", None),
    ("%y = graph.transpose %x {perm = [1, ‸]}", "", None),
    ("%y = graph.if %x {‸", "", None),
    ("%y = graph.neg %x : ‸", "", None),
    ("%‸", "", None),
    ("// graph.‸", "", None),
]  # fmt: skip


@pytest.mark.parametrize(("line", "labels", "completed"), COMPLETIONS)
def test_completion(editor, line, labels, completed):
    items = editor.completions(*opened(editor, among_errors(line)))
    found = {item.label: item.text_edit for item in sorted(items, key=lambda x: x.sort_text)}
    wanted = labels.removeprefix("...").split()
    assert found.keys() >= {*wanted} if labels.startswith("...") else [*found] == wanted
    if completed:
        edit, text = found[wanted[0]], f"  {line.replace('‸', '')}"
        _, start, end = span(edit)
        assert text[:start] + edit.new_text + text[end:] == f"  {completed}"


def check_positions(editor, encoding, newline, bom):
    lines = [
        f'{bom}func.func @main(%é: {T} {{graph.name = "😀"}}) {{ %一 = graph.neg %é',
        "\t// 😀 \u2028 and \f end no line",
        '\t%𝑦 = graph.neg %一 loc("😀") %z = graph.add %𝑦, %nowhere',  # noqa: RUF001
        "\treturn }",
    ]

    def at(line, before):
        text = lines[line][: lines[line].index(before)]
        return line, len(text.encode(encoding)) // len(" ".encode(encoding))

    editor.open(newline.join(lines))
    line, start = at(2, "%nowhere")
    assert [*map(span, editor.diagnostics())] == [(line, start, start + 8)]
    assert [hint[:2] for hint in editor.hints()] == [at(0, " = graph"), at(2, " = graph")]
    assert span(editor.hover(*at(0, "graph.neg"))) == (*at(0, "graph.neg"), at(0, "neg")[1] + 3)
    assert editor.hover(2, at(2, "graph.add")[1] - 1) is None
    assert {span(x.text_edit) for x in editor.completions(2, 1000)} == {(line, start, start + 8)}


@pytest.mark.parametrize(("newline", "bom"), [("\n", ""), ("\r\n", "\ufeff"), ("\r", "")])
def test_positions_count_utf16_code_units(editor, newline, bom):
    check_positions(editor, "utf-16-le", newline, bom)


def test_positions_count_bytes_if_the_editor_asks(utf8_editor):
    check_positions(utf8_editor, "utf-8", "\r\n", "\ufeff")


@pytest.mark.parametrize("name", ["state", "loop"])
def test_a_file_is_typed_from_start_to_end(editor, name):
    """A request fails if its handler does, and `Editor.quit` sees to the rest."""
    editor.open("")
    for token in re.finditer(r"\w+|\S", text := text_of(name)):
        editor.change(typed := text[: token.end()])
        assert all(line <= typed.count("\n") for line, _, _ in editor.hints())
        editor.hover(typed.count("\n"), 1000)
    assert editor.diagnostics() == []


@pytest.mark.parametrize(
    "op",
    [
        f"%y = stablehlo.add %x, %x : {T}",
        f"%y = linalg.exp ins(%x : {T}) outs(%x : {T}) -> {T}",
        f'%y = "stablehlo.negate"(%x) : ({T}) -> {T}',
    ],
)
def test_upstream_mlir_is_left_alone(editor, op):
    editor.open(function(X, op, f"return %y : {T}", results=T))
    assert (editor.diagnostics(), editor.hints(), editor.completions(1, 7)) == ([], [], [])
    editor.change(function(X, op, "%z = graph.neg %y"))  # a compilation refuses this too
    assert "unknown op" in editor.diagnostics()[0].message


def test_only_the_protocol_goes_to_standard_output():
    pytest.importorskip("pygls", reason="needs pygls: pip install pygls")
    script = """
from tensmith.lsp import server
server.Server.shutdown = lambda self: print("stray")
server.serve()
"""
    request = b'{"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"capabilities": {}}}'
    framed = b"Content-Length: %d\r\n\r\n%s" % (len(request), request)
    done = subprocess.run([sys.executable, "-c", script], input=framed, capture_output=True)
    header, body = done.stdout.split(b"\r\n\r\n")
    assert header.startswith(b"Content-Length: %d\r\n" % len(body)) and done.stderr == b"stray\n"


def test_a_missing_pygls_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygls", None)
    result = CliRunner().invoke(main, ["lsp"])
    assert (result.exit_code, result.stdout) == (1, "") and "pip install pygls" in result.stderr
