"""A front end of a few dozen lines gets all that the front ends share."""

import subprocess
import sys

import numpy as np
import pytest

import tensmith
import tensmith_dialect
from tensmith.frontend import table
from tensmith.frontend.graph import Graph
from tensmith.frontend.source import Source
from tensmith.weights.named import merged
from tensmith_dialect.sizes import symbol
from tensmith_dialect.types import F32, I64, TensorType
from tests.support.command import tensmith_

W = np.arange(48, dtype="f").reshape(8, 6) / 48
X = np.linspace(-1, 1, 32, dtype="f").reshape(4, 8)
INPUTS = {
    "x": TensorType((symbol("N"), 8), F32),
    "z": TensorType((symbol("M"), 6), F32),
    "to": TensorType((2,), I64),
}
imports = []


class Formula(Source):
    """Words in postfix order: inputs, the weight `w`, and ops."""

    def __init__(self, text, w=W):
        self.identity = self.words = tuple(text.split())
        inputs = {name: type for name, type in INPUTS.items() if name in self.words}
        super().__init__("the formula", merged([{"w": w}]), inputs)

    def module(self, facts):
        imports.append(facts)
        g, stack = Graph(facts), []
        values = {name: g.argument(name) for name in facts.inputs}
        values["w"] = g.stored("w", TensorType(W.shape, F32))
        for word in self.words:
            if word in values:
                stack.append(values[word])
            elif word == "sigmoid":
                stack.append(g.sigmoid(stack[-1]))  # it leaves its operand on the stack
            elif word == "reshape":
                shape = g.shape_in(stack.pop())
                stack.append(g.reshape(stack.pop(), shape=shape))
            else:
                stack[-2:] = [g.graph(word, *stack[-2:])]
        return g.module({"y": stack.pop()})


def read(given, name):
    if isinstance(given, Formula):
        return Formula(" ".join(given.words), given.weights["w"])
    with open(name) as file:
        return Formula(file.read())


@pytest.fixture(autouse=True)
def formulas(monkeypatch):
    entry = table.FrontEnd(__name__, ("Formula",), (".formula",))
    monkeypatch.setattr(table, "FRONT_ENDS", [entry, *table.FRONT_ENDS])
    imports.clear()


def assert_close(y, expected):
    np.testing.assert_allclose(y, expected, atol=1e-5, strict=True)


def test_a_call_that_breaks_a_guard_gets_a_variant():
    program = tensmith.compile(Formula("x w matmul z add"))
    for rows, variants in (4, 1), (1, 2), (1, 2):
        assert_close(program(X, np.ones((rows, 6), "f")), X @ W + 1)
        assert len(program.variants) == variants


def test_a_value_that_decides_a_shape_gets_a_variant():
    program = tensmith.compile(Formula("x to reshape"))
    for rows in 2, 16, 2:
        assert_close(program(X, np.array([rows, -1])), X.reshape(rows, -1))
    assert len(program.variants) == 2
    with pytest.raises(tensmith.CompileError, match="the formula depends on the value of 'to'"):
        tensmith.load(Formula("x to reshape"))


def test_what_is_spelled_out_is_recognized():
    ops = [op.name for op in tensmith.load(Formula("x sigmoid mul")).entry.ops]
    assert ops == ["graph.silu", "func.return"]


def test_programs_and_modules_keep_the_weights():
    @tensmith.define_pass("anew")
    def anew(module, options):
        return tensmith.Module.of(module.entry)

    formula = Formula("x w matmul z add", w := W.copy())
    program, loaded = tensmith.compile(formula), tensmith.load(formula)
    passed = tensmith.run_passes(formula, "inline,anew", passes=[anew])
    w[:] = 0
    for call in program, tensmith.compile(loaded):
        assert_close(call(X, np.zeros((1, 6), "f")), X @ W)
    assert_close(tensmith.compile(passed)(X, np.zeros((4, 6), "f")), X @ W)


def test_a_warm_cache_spares_the_import(cache, monkeypatch):
    monkeypatch.setattr(tensmith_dialect, "IMPORTED_AT", 2**63)
    for w in W, 2 * W:
        assert_close(tensmith.compile(Formula("x w matmul", w))(X), X @ w)
    assert len(imports) == 1


def test_its_files_serve_the_commands_and_as_constants(tmp_path):
    (path := tmp_path / "f.formula").write_text("x w matmul")
    text = tensmith.parse(tensmith_(f"opt {path}").stdout)
    assert_close(tensmith.interpret(text, {"x": X}, constants=path), X @ W)


@pytest.mark.parametrize(("suffix", "unused"), [("onnx", "lark"), ("mlir", "onnx")])
def test_a_front_end_is_imported_only_for_its_own_sources(tmp_path, suffix, unused):
    path = tmp_path / f"f.{suffix}"
    if suffix == "onnx":
        from tests.frontend.onnx.texts import model, onnx

        onnx.save(model("(float[2] x) => (float[2] y) { y = Neg(x) }"), path)
    else:
        path.write_text(str(tensmith.load(Formula("x x add"))))
    script = f"import sys, tensmith.cli.job\ntensmith.load({str(path)!r})\nprint(*sys.modules)"
    assert unused not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
