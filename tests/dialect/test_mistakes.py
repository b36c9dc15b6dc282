"""A mistake gives its place, its line with a caret, and its cause. No text gives anything else."""

import random
import re

import pytest

import tensmith
from tensmith_dialect.text.printer import print_module
from tests.dialect.samples import WRITTEN, function, sample, structure, text_of

# The caret belongs under the character after the ‸.
IN_A_BODY = [
    ("%y = ‸graph.sofmax %x", "unknown op 'graph.sofmax'; did you mean 'graph.softmax'?"),
    ("%y = ‸add %x, %x", "did you mean 'graph.add'?"),
    ("%y = ‸arith.addf %x, %x", "did you mean 'graph.add'?"),
    ("%y = graph.softmax %x {‸axes = 0}", "no attribute 'axes'; did you mean 'axis'?"),
    ('%y = graph.less %x, %x {‸kind = "gt"}', "graph.less: it has no attribute 'kind'"),
    ('%y = graph.gelu %x {‸approximate = "tan"}', "did you mean 'tanh'?"),
    ("%y = graph.gelu %x {approximate = ‸tanh}", 'a word goes in quotes: write "tanh"'),
    ("%y = graph.gelu %x {approximate = ‸'tanh'}", "a string goes in double quotes"),
    ('%y = graph.gelu %x {approximate = ‸"tanh}', "this string is not closed"),
    ('%y = graph.reduce %x {kind = "sum", keepdims = ‸True}', "write true, not True"),
    ("%y = graph.cast %x {to = ‸float32}", "did you mean 'f32'?"),
    ("%y = graph.softmax %x {‸axis = 1.5}", "'axis' must be an integer, not 1.5"),
    ("%y = graph.softmax %x {axis = 0, ‸axis = 1}", "'axis' is given twice"),
    ("%y = ‸graph.softmax %x {axis = 2}", "axis 2 is out of range for a tensor of rank 2"),
    (f"%y = graph.softmax %x {{axis = ‸{'9' * 5000}}}", "does not fit in i64"),
    ("%y = ‸graph.concat %x, %x", "needs the attribute 'axis'"),
    ("%y = graph.neg ‸%idz", "%idz is not defined; did you mean '%ids'?"),
    ("‸%x = graph.neg %x", "%x is defined twice"),
    ("%y:30 = ‸graph.neg %x", "gives 1 result, not 30"),
    ("%y:‸0 = graph.neg %x", "'0' is not a number of results"),
    ("%y = ‸graph.add %x", "got 1 operand, but takes: a, b"),
    ("%y = graph.add %x ‸%x", "expected ',' between operands"),
    ("%y = graph.softmax %x {axis = 0‸", "but found 'return'"),
    ("%y = ‸graph.add %x, %ids", "f32 and i8, and nothing promotes"),
    ("%y = graph.add %ids, ‸0.5", "'0.5' is not a number of type i8"),
    ("%y = graph.add %ids, ‸128", "128 does not fit in i8"),
    ("%y = graph.add ‸1, 2", "nothing gives 1 a type"),
    ("%y = ‸graph.exp %ids", "it takes floats or complex numbers, not i8"),
    ("%y = ‸graph.matmul %x, %x", "the inner sizes of tensor<2x3xf32> and tensor<2x3xf32>"),
    ("%y = graph.neg %x : ‸tensor<3x2xf32>", "declared, but the value is tensor<2x3xf32>"),
    ("%y = graph.neg %x : ‸tensor<2x3xf16>", "declared, but the value is tensor<2x3xf32>"),
    ("%y = tensor.cast %x : tensor<2x3xf32> to ‸tensor<2x3xf16>", "but the value is"),
    ("%y = ‸graph.reshape %x {shape = [4, 2]}", "must have as many elements"),
    ('%y = graph.reshape %x {‸shape = ["N +"]}', "cannot read the size 'N +'"),
    ('%y = graph.size {‸of = "N mod 0"}', "mod needs a positive divisor"),
    ('%y = graph.size {‸of = "4294967296 * 4294967296"}', "does not fit in i64"),
    (f'%y = graph.size {{‸of = "{"(a+b+c+d+e)*" * 50}1"}}', "more than 16384 terms"),
    ('%y = ‸graph.size {of = "Nn"}', "the size Nn does not follow from the arguments"),
    ("%y = ‸graph.split %ids {num_outputs = 1000000000000}", "at most 65536 results"),
    ("%y = ‸graph.iota", "add ': type'"),
    ("%y = ‸graph.iota : tensor<?xi32>", "a '?' does not give"),
    ("%y = graph.constant ‸dense<[1, 2]> : tensor<3xi32>", "does not have the shape"),
    ('%y = graph.constant ‸dense<"0x0102"> : tensor<3xi32>', "2 bytes do not fill"),
    ("%y = graph.constant ‸dense<1> : tensor<complex<f32>>", "does not have the shape"),
    ("%y = graph.constant ‸dense<1_0> : tensor<f32>", "'1_0' is not a number"),
    ("%y = graph.parameter {‸name = @main} : tensor<f32>", "'name' must be a string"),
    ("%y = ‸func.call @mian(%x)", "no function @mian; did you mean 'main'?"),
    ("%y = ‸func.call @main(%x)", "cannot recurse: @main -> @main"),
    ("%y = graph.neg %x ‸# negate", "a comment starts with //"),
    ("%y = ‸graph.fft %x", "it takes complex numbers, not f32"),
    ("%y = ‸graph.dequantize %x {to = f32}", "it takes a quantized tensor"),
]
IN_ARGUMENTS = [
    ("%x: ‸tensor<Bx4xf32>", "a named size goes in brackets: write [B]"),
    ("%x: ‸tensor<-1x4xf32>", "write '?'"),
    ("%x: ‸tensor<*xf32>", "a tensor needs a rank"),
    ("%x: ‸tensr<4xf32>", "did you mean 'tensor'?"),
    ("%x: ‸tensor<4xfp32>", "did you mean 'f32'?"),
    (f"%x: ‸tensor<{'1x' * 13}f32>", "at most 12 axes"),
    ("%x: ‸tensor<[A floordiv B]xf32>", "only by a constant"),
    ("%x: ‸tensor<[$i]xf32>", "cannot start with '$'"),
    ('%x: ‸tensor<?x4xf32, ["B", 5]>', "encoding contradicts its shape"),
    ("%x: ‸tensor<33x!graph.q8_0>", "whose last axis has whole blocks of 32"),
    ("%x: tensor<f32> {‸graph.donate = true}", "must be an integer"),
    ('%x: tensor<f32> {‸graph.nmae = "x"}', "did you mean 'graph.name'?"),
]
IN_A_FILE = [
    ("func.func ‸@main(%x: tensor<[A*B]xf32>) { return }", "the size A does not follow"),
    ("func.func ‸@main(%x: f32) { return }", "must be tensors"),
    ('func.func ‸@f(%x: tensor<i32> {graph.size = "L"}) { return }', "must be a tensor<i64>"),
    ('func.func ‸@f(%x: tensor<i1>, %y: tensor<i1> {graph.name = "x"}) { return }', "used twice"),
    ("func.func ‸@main() {}", "must end in a return"),
    ("func.func @main() { return‸\n", "but the file ends"),
    ("func.func @main(%x: tensor<f32>) { ‸return %x }", "declares 0 results, but returns 1"),
    ("func.func @f() { return }\nfunc.func ‸@f() { return }", "@f is defined twice"),
    ("#a = [0]\n‸#a = [1]\nfunc.func @f() { return }", "#a is defined twice"),
    ("‸func @main() { return }", "did you mean 'func.func'?"),
    ("module attributes {new = 1, ‸tensmith.version = 2} {}", "version 2 of the format"),
    (
        "\n".join(
            f"func.func @f{n}() {{ {'‸' * (n == 65)}{f'call @f{n - 1}()' * (n > 0)}\n return }}"
            for n in range(70)
        ),
        "calls nest deeper than 64",
    ),
]
MISTAKES = [
    *((function("%x: tensor<2x3xf32>, %ids: tensor<[N]xi8>", a), b) for a, b in IN_A_BODY),
    *((function(arguments), cause) for arguments, cause in IN_ARGUMENTS),
    *IN_A_FILE,
]


@pytest.mark.parametrize(("marked", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_mistake(tmp_path, marked, cause):
    path, before = tmp_path / "f.mlir", marked.partition("‸")[0].split("\n")
    path.write_text(marked.replace("‸", ""))
    with pytest.raises(tensmith.CompileError) as refusal:
        tensmith.load(path)
    message, line, caret = str(refusal.value).split("\n")
    assert cause in message
    assert message.startswith(f"{path}:{len(before)}:{len(before[-1]) + 1}: ")
    assert line[: caret.index("^")] == before[-1][-80:]


@pytest.mark.parametrize(
    "line",
    [
        f"%y = graph.transpose %x {{perm = {'[' * 3000}{']' * 3000}}}",
        f'%y = graph.size {{of = "{"(" * 3000}1{")" * 3000}"}}',
        "loop.repeat do { " * 3000 + "}" * 3000,
    ],
    ids=["attributes", "sizes", "regions"],
)
def test_deep_nesting_is_refused(line):
    with pytest.raises(tensmith.CompileError, match="deeper than 64"):
        tensmith.parse(function("%x: tensor<f32>", line))


_TOKEN = re.compile(r"[\w.%@$#]+|\s+|.")
_STRANGERS = [
    '""',
    "-1",
    "0",
    "?",
    "9" * 19,
    "nan",
    "f32",
    "[]",
    "{}",
    "\0",
    "é",
    "\ud800",
    "@main",
]


def mutants(texts, count, seed):
    """Valid texts with a token or a line dropped, doubled or replaced."""
    chance = random.Random(seed)
    words = sorted({word for text in texts for word in _TOKEN.findall(text)})
    for _ in range(count):
        text = chance.choice(texts)
        pieces = text.splitlines(True) if chance.random() < 0.15 else _TOKEN.findall(text)
        for _ in range(chance.choice([1, 1, 2])):
            at = chance.choice([n for n, piece in enumerate(pieces) if piece.strip()])
            alike = [word for word in words if word[0] == pieces[at][0]] or words
            others = chance.choice([[""], [pieces[at] * 2], pieces, alike, alike, _STRANGERS])
            pieces[at] = chance.choice(others)
        yield "".join(pieces)


def test_a_mutated_file_is_refused_or_is_a_sound_module():
    texts = [*map(text_of, WRITTEN), *(print_module(sample(name), True) for name in WRITTEN)]
    accepted = 0
    for text in mutants(texts, 600, seed=0):
        try:
            module = tensmith.parse(text)
        except tensmith.CompileError:
            continue
        accepted += 1
        assert structure(tensmith.parse(str(module))) == structure(module), text
    assert 0 < accepted < 300
