"""`check` on planted faults in loops, branches and loop IR, `check --finite` and `run --save`."""

import re
from pathlib import Path

import numpy as np
import pytest

from tensmith.backends.legalize.accesses import Accesses
from tensmith.backends.llvm import function
from tensmith.kernel import point
from tests.support.command import tensmith_

SWAP = '''
import tensmith

@tensmith.define_pass("swap")
def swap(module, options):
    """It is wrong for negative numbers."""
    def rule(builder, op, operands):
        return builder.graph("abs", *operands) if op.name == "graph.relu" else None
    return tensmith.rewrite_graphs(module, rule)
'''
# %low is negative from step 6 on, and the ops before it then get wrong operands too.
STEP = "%low = graph.sub %a, 1.0; %kept = graph.relu %low; %next = graph.add %low, %kept;"
STEP += "%half = graph.mul %next, 0.5;"
COUNTED = f"%y = graph.for %i to 9 iter_args(%a = %x) {{; {STEP} graph.yield %half; }}"
LOOPS = {
    "for": (COUNTED, "in step 6"),
    "nested": (
        "%y = graph.for %j to 3 iter_args(%b = %x) {;"
        + COUNTED.replace("%y", "%z").replace("%x", "%b").replace("to 9", "to 4")
        + "; graph.yield %z; }",
        "in step 2 of step 1",
    ),
    "while": (
        "%y, %n = graph.while iter_args(%a = %x, %k = %zero) {;"
        '%c = graph.compare %k, 9 {kind = "lt"}; graph.condition %c; } do {;'
        f"%l = graph.add %k, 1; {STEP} graph.yield %half, %l; }}",
        "in step 6",
    ),
    "if": (
        "%y = graph.for %i to 9 iter_args(%a = %x) {;"
        '%c = graph.compare %i, 2 {kind = "ge"}; %r = graph.if %c {;'
        f"{STEP} graph.yield %half; }} else {{; graph.yield %a; }}; graph.yield %r; }}",
        "in step 8",
    ),
    "sizes from data": (
        "%y = graph.for %i to 9 iter_args(%a = %x) {;"
        '%m = graph.reduce %a {kind = "max", keepdims = false}; %n = graph.cast %m {to = i64};'
        'graph.bind_size %n {name = "K"}; %t = graph.iota : tensor<[K]xf32>;'
        f'{STEP} %s = graph.reduce %t {{kind = "sum"}}; %h = graph.min %s, 0.0;'
        "%o = graph.add %half, %h; graph.yield %o; }",
        "in step 6",
    ),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("swap.py").write_text(SWAP)
    np.save("x.npy", np.float32([9, 8, 6.5]))


def write(body, more=""):
    """Gives the line of each value."""
    head = "func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {"
    zero = "%zero = graph.constant dense<0> : tensor<i64>"
    lines = f"{head}; {zero}; {body}; return %y; }}; {more}".split(";")
    Path("p.mlir").write_text("\n".join(lines))
    return {line.split()[0]: at for at, line in enumerate(lines, 1) if line.strip()}


def check(flags="", status=1):
    return tensmith_(f"check p.mlir --input x=x.npy {flags}", status).output


def spoil(monkeypatch, name, change):
    """Makes `lower` give a pointwise op other code."""
    right = point.pointwise

    def wrong(op, operands, attributes):
        return change(*operands) if op == name else right(op, operands, attributes)

    monkeypatch.setattr(point, "pointwise", wrong)


@pytest.mark.parametrize(("body", "step"), LOOPS.values(), ids=LOOPS)
def test_a_fault_in_a_loop_is_named_with_its_step(body, step, monkeypatch):
    line = write(body)["%kept"]
    assert "note: " not in check(status=0)
    pattern = rf"p.mlir:{line}:\d+: error: node \d+ \(graph.relu\) "
    said = check("--load swap.py --passes swap")
    assert re.search(f"{pattern}diverges {step} after the pass 'swap': at \\[2\\]", said), said
    spoil(monkeypatch, "relu", lambda x: x.b.apply("abs", x))
    assert re.search(f"{pattern}is outside .* {step} after the pass 'lower'", said := check()), said


def test_a_fault_that_no_op_shows_alone_is_narrowed_to_its_step(monkeypatch):
    """The product is wrong for negative numbers, once its operand comes from the same kernel."""
    write(COUNTED)
    right = point.pointwise

    def wrong(op, operands, attributes):
        source = operands[0].value.op
        is_fused = op == "mul" and source is not None and source.name == "loop.add"
        return right(
            op,
            [right("abs", operands[:1], {}), *operands[1:]] if is_fused else operands,
            attributes,
        )

    monkeypatch.setattr(point, "pointwise", wrong)
    assert re.search(r"diverges.* step 6\b", said := check(), re.DOTALL), said
    assert "after the pass 'lower'" in said


@pytest.mark.parametrize("loop", ["for", "while"])
def test_long_loops_are_ended_early(loop, monkeypatch):
    monkeypatch.setattr("tensmith.audit.short_loops._WORK", 100)
    write(LOOPS[loop][0].replace(" 9", " 1000000000000"))
    assert re.search(r"loops were ended after \d\d steps", check(status=0))
    spoil(monkeypatch, "relu", lambda x: x.b.apply("abs", x))
    assert "ended after 6 steps" in check("--steps 6", status=0)
    assert "in step 6 " in check("--steps 7")


def test_faults_of_legalize_and_llvm_are_told_apart(monkeypatch, device):
    write("%y = graph.sub %x, 1.0")
    write_, instruction = Accesses.write, function.instruction
    with monkeypatch.context() as patch:
        patch.setattr(Accesses, "write", lambda s, op, x, *more: write_(s, op, -x, *more))
        assert "after the pass 'legalize'" in check(f"--device {device}")
    monkeypatch.setattr(function, "instruction", lambda *x: instruction(*x).replace("fsub", "fadd"))
    assert "after LLVM's code generation: at [0] it gives 10.0" in check(f"--device {device}")


def test_a_kernel_written_by_hand_is_interpreted_before_it_runs():
    kernel = """func.func @k(%in: !loop.buffer<3xf32>, %out: !loop.buffer<3xf32>)
      attributes {loop.tasks = 3} {;
      %v = loop.load %in {at = "$task"} : f32; %n = loop.convert %v : i64;
      loop.let %n {name = "$n"}; %w = loop.load %in {at = "$n"} : f32;
      loop.store %out, %w {at = "$task"}; return; }""".replace("\n", " ")
    line = write("%y = loop.launch %x {kernel = @k} : tensor<3xf32>", kernel)["%w"]
    assert re.search(rf"p.mlir:{line}:\d+: error: loop.load: it reads element 9 of %in", check())
    np.save("x.npy", np.float32([2, 0, 1]))
    assert "ok: " in check(status=0)


def test_a_long_kernel_is_interpreted_in_part(monkeypatch):
    monkeypatch.setattr("tensmith.audit.check._WORK", 1)
    write("%y = graph.exp %x")
    assert "the loop IR of 1 of 1 kernel ran in part" in check(status=0)
    assert "note" not in check("--thorough", status=0)


MASK = "%m = graph.constant dense<[0.0, 0xFF800000, 0.0]> : tensor<3xf32>; %s = graph.add %x, %m;"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            "%y = graph.for %i to 9 iter_args(%a = %x) {; %b = graph.sub %a, 1.0;"
            "%bad = graph.log %b; graph.yield %b; }",
            ["(graph.log) makes nan at [2] in step 6", "note: %b is -0.5 there"],
        ),
        (
            f"{MASK} %d = graph.sub %x, 6.5; %bad = graph.div %s, %d; %y = graph.exp %bad",
            ["makes inf at [2]", "%s is 6.5 there", "%d is 0.0 there"],
        ),
        (f"{MASK} %bad = graph.sub %s, %m; %y = graph.neg %bad", ["nan at [1]", "%m is -inf"]),
        (
            "%b = graph.mul %x, 3e37; %bad = graph.cumsum %b {axis = 0}; %y = graph.tanh %bad",
            ["makes inf at [1]", "%b ranges from 1.9500001e+38 to 2.7e+38"],
        ),
        (f"{MASK} %y = graph.softmax %s", []),
        (f"{MASK} %y = graph.cumsum %s {{axis = 0}}", []),
    ],
)
def test_finite_names_the_op_that_makes_a_nan_or_an_infinity(body, words):
    lines = write(body)
    said = check("--finite", status=bool(words))
    assert all(each in said for each in words), said
    assert f"p.mlir:{lines['%bad']}:" in said if words else "ok: " in said


TWICE = """func.func @f(%a: tensor<[N]xf32>) -> tensor<[N]xf32> {;
  %h = graph.add %a, 1.0; %y = graph.mul %h, 2.0; return %y; }"""


def test_run_saves_intermediates():
    write("%first = graph.neg %x; %p = func.call @f(%first); %y = func.call @f(%p)", TWICE)
    tensmith_("run p.mlir --input x=x.npy -o o.npz --save %first --save h --save @f%y --save x")
    saved = {name: array[0] for name, array in np.load("o.npz").items()}
    inside = {"h.0": -8, "h.1": -15, "@f%y.0": -16, "@f%y.1": -30}
    assert saved == {"output0": -30, "first": -9, "x": 9, **inside}


@pytest.mark.parametrize("first", ["main", "other"])
def test_run_saves_from_the_chosen_entry(first):
    write("%h = graph.neg %x; %y = graph.abs %h", TWICE)
    Path("p.mlir").write_text(Path("p.mlir").read_text().replace("@main", f"@{first}"))
    tensmith_("run p.mlir --entry @f --input a=x.npy -o o.npz --save h")
    assert {name: x[0] for name, x in np.load("o.npz").items()} == {"output0": 20, "h": 10}


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        (COUNTED, "kept", "%kept is inside a loop, so it has no one value to save"),
        (COUNTED, "a", "%a is inside a loop"),
        (LOOPS["if"][0], "kept", "%kept is inside a branch"),
        (COUNTED, "halv", "there is no value %halv to save; did you mean 'half'?"),
        ("%y = func.call @f(%x)", "a", "%a is an argument of @f"),
        ("%y = func.call @f(%x)", "@ff%h", "the program runs no @ff; did you mean 'f'?"),
        (COUNTED.replace("graph.relu %low", "func.call @f(%low)"), "h", "%h is inside a loop"),
    ],
)
def test_what_cannot_be_saved(body, name, message):
    write(body, TWICE)
    assert message in tensmith_(f"run p.mlir --save {name}", status=1).stderr


def test_run_saves_a_models_tensors():
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 9, opset_import: ["" : 18]> g (float[3] x) => (float[3] y) {
      negated = Neg(x)
      y = Abs(negated) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    tensmith_("run m.onnx --input x=x.npy --save negated --save y -o o.npz")
    assert {name: x[0] for name, x in np.load("o.npz").items()} == {"y": 9, "negated": -9}
    assert "did you mean 'negated'?" in tensmith_("run m.onnx --save negate", status=1).stderr
