"""The pass `grad`, gradients of modules and models, and what their backward passes keep."""

import numpy as np
import pytest

import tensmith
from tensmith import CompileError, grad, value_and_grad
from tests.support.command import tensmith_
from tests.support.gradients import assert_close, differences

TEXT = """
func.func @layer(%x: tensor<[N]x3xf64>) -> tensor<[N]x3xf64> {
  %w = graph.parameter {name = "w, all"} : tensor<3x3xf64>
  %y = graph.matmul %x, %w
  %z = graph.tanh %y
  return %z
}
func.func @main(%x: tensor<[N]x3xf64>, %b: tensor<3xf64>, %k: tensor<i64>) -> tensor<f64> {
  %h = func.call @layer(%x) {prefix = "a/0."}
  %shifted = graph.add %h, %b
  %y = func.call @layer(%shifted) {prefix = "a/0."}
  %loss = graph.reduce_sum %y {keepdims = false}
  return %loss
}"""
X, W, V = np.random.default_rng(0).normal(size=(3, 3, 3))
GIVEN, SHARED = {"x": X[:2], "b": V[0], "k": 1}, "a/0.w, all"


def layers(w=W, b=V[0]):
    return np.tanh((np.tanh(X[:2] @ w) + b) @ w).sum()


@pytest.mark.parametrize(
    "made",
    [
        lambda module: value_and_grad(module, wrt=[SHARED, "b"]),
        lambda module: tensmith.run_passes(module, f'grad{{wrt="{SHARED}",b value}},cse'),
        lambda module: tensmith.run_passes(module, f'grad{{value, wrt = "{SHARED}", b}}'),
    ],
)
def test_for_arguments_and_for_parameters_that_calls_share(made):
    module = tensmith.parse(str(made(tensmith.parse(TEXT))))
    assert [port.name for port in module.entry.outputs] == ["output0", f"grad_{SHARED}", "grad_b"]
    value, dw, db = tensmith.interpret(module, GIVEN, constants={SHARED: W})
    assert_close(value, layers())
    assert_close(dw, differences(layers, W))
    assert_close(db, differences(lambda b: layers(b=b), V[0]))


def test_further_results_follow_and_keep_their_donors():
    module = tensmith.parse("""
    func.func @main(%w: tensor<3xf64> {graph.donate = 1}) -> (tensor<1xf64>, tensor<3xf64>) {
      %square = graph.mul %w, %w
      %loss = graph.reduce_sum %square
      return %loss, %square
    }""")
    with pytest.raises(CompileError, match="has 2 results: with has_aux"):
        grad(module)
    value, slope, square = tensmith.compile(value_and_grad(module, has_aux=True))(w := X[0].copy())
    assert square is w and value == pytest.approx(w.sum())
    assert_close(slope, 2 * X[0])


def test_a_call_that_runs_once_hides_no_parameter():
    module = tensmith.parse("""
    func.func @scale() -> tensor<f64> {
      %w = graph.parameter {name = "w"} : tensor<f64>
      %y = graph.exp %w
      return %y
    }
    func.func @main() -> tensor<f64> {
      %w = graph.parameter {name = "w"} : tensor<f64>
      %y = func.call @scale() {once = true}
      %z = graph.add %w, %y
      return %z
    }""")
    assert tensmith.interpret(grad(module, wrt="w"), {}, constants={"w": np.array(0.0)}) == 2


def test_the_audit_passes_a_gradient(tmp_path):
    np.savez(tmp_path / "w.npz", **{SHARED: W})
    (tmp_path / "f.mlir").write_text(TEXT)
    flags = f"--constants {tmp_path / 'w.npz'} --dim N=2"
    slope = tensmith_(f"opt {tmp_path / 'f.mlir'} --passes grad{{wrt=x,b}}").stdout
    assert slope.count("graph.matmul") == 4
    tensmith_(f"check - {flags}", stdin=slope)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ("grad", "needs a name in 'wrt'"),
        ("grad{wrt=bb}", "no argument or parameter 'bb'.*'b'"),
        ("grad{wrt=k}", "'k' is a tensor<i64>, and only floats"),
        ("grad{wrt=b,b}", "'b' stands twice"),
        ("grad{wrt=b},grad{wrt=b}", "gives a tensor<3xf64>: reduce it"),
        ("inline,rewrite,grad{wrt=b}", "ahead of number-nodes, the rewrites"),
        ("inline,decompose,fuse,grad{wrt=b}", "kernel.compute has no derivative"),
    ],
)
def test_a_wrong_request_names_its_cause(pipeline, message):
    with pytest.raises(CompileError, match=message):
        tensmith.run_passes(tensmith.parse(TEXT), pipeline)


def test_an_op_with_no_derivative_is_an_error_only_between_a_variable_and_the_result():
    module = tensmith.parse("""
    func.func @main(%x: tensor<3xf32>, %y: tensor<3xf16>) -> tensor<1xf32> {
      %odd = graph.bitcast %y {to = bf16}
      %wide = graph.cast %odd {to = f32}
      %z = graph.mul %wide, %x
      %loss = graph.reduce_sum %z
      return %loss
    }""")
    with pytest.raises(CompileError, match=r"(?s):3:.*graph.bitcast has no derivative"):
        grad(module, wrt="y")
    given = {"x": np.ones(3, "f"), "y": np.full(3, 2, "e")}  # 2 has the same bits in both types
    assert tensmith.interpret(grad(module), given).tolist() == [2, 2, 2]


def test_a_cheap_value_is_computed_again_and_a_product_is_not():
    def loss(weights, h):
        for w in weights:
            h = (z := h @ w) * np.maximum(z, 0) + 1
        return (h * h).sum()

    h, weights = (
        tensmith.tensor_type([4096, 16], "f32"),
        [tensmith.tensor_type([16, 16], "f32")] * 8,
    )
    module = tensmith.trace(grad(loss), weights, h)
    assert str(module).count("graph.matmul") == 3 * 8 - 1
    # One tensor for each layer, of the three that its derivatives read.
    assert tensmith.compile(module).executable.workspace_bytes < (8 + 4) * h.bytes


def onnx_model(text):
    return pytest.importorskip("onnx.parser").parse_model(
        f'<ir_version: 10, opset_import: ["": 21]>\n{text}'
    )


SMALL = """
g (double[N, 2] x) => (double loss)
<double[2, 2] w = {1, 2, 3, 4}, double s = {1}, double p = {2}> {
  scaled = Mul(w, s)
  y = MatMul(x, scaled)
  z = Pow(y, p)
  loss = ReduceMean<keepdims = 0>(z)
}"""


def test_small_initializers_are_not_folded(tmp_path, cache):
    (path := tmp_path / "small.onnx").write_bytes(onnx_model(SMALL).SerializeToString())
    w = np.array([[1.0, 2], [3, 4]])
    program = tensmith.compile(grad(path, wrt=["w", "s", "p"]))
    for x in abs(X[:, :2]), abs(X[:1, :2]):
        dw, ds, dp = program(x)
        assert_close(dw, x.T @ (x @ w) / len(x))
        assert_close(ds, 2 * ((x @ w) ** 2).mean())
        assert_close(dp, ((x @ w) ** 2 * np.log(x @ w)).mean())
    slope = grad(tensmith.load(path), wrt="w")
    assert_close(tensmith.compile(slope)(x), dw)
    assert_close(tensmith.compile(slope, constants={"w": 2 * w})(x), 2 * dw)
    assert_close(tensmith.interpret(tensmith.run_passes(path, "grad{wrt=s}"), {"x": x}), ds)
    assert 'name = "s"' in tensmith_(f"opt {path} --passes grad{{wrt=s}}").stdout


@pytest.mark.sampled(1, 1000)
def test_of_an_exported_pytorch_module():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.gelu(super().forward(x)).square().mean()

    net, x = Net(3, 2).double(), torch.tensor(X)
    net(x).backward()
    slopes = tensmith.interpret(
        grad(torch.export.export(net, (x,)), wrt=["weight", "bias"]), {"x": X}
    )
    for got, parameter in zip(slopes, net.parameters(), strict=True):
        assert_close(got, parameter.grad.numpy(), 1e-12)


def test_each_variant_of_a_model_is_differentiated():
    model = onnx_model("""
    g (double[N] x, double[M] y) => (double loss) {
      z = Mul(x, y)
      loss = ReduceSum<keepdims = 0>(z)
    }""")
    program = tensmith.compile(grad(model, 1))
    assert_close(program(X[0], W[0]), X[0])
    assert_close(program(X[0], W[0, :1]), X[0].sum(keepdims=True))
    assert len(program.variants) == 2


def test_an_onnx_loop_whose_data_decides_how_many_rows_it_gives():
    model = onnx_model("""
    g (double x) => (double loss) <bool yes = {1}, double limit = {50}> {
      last, rows = Loop("", yes, x) <body = step (int64 i, bool go, double u)
                                            => (bool more, double v, double row) {
        v = Mul(u, x)
        more = Less(v, limit)
        row = Identity(v)
      }>
      loss = ReduceSum<keepdims = 0>(rows)
    }""")
    expected = sum(n * 2.0 ** (n - 1) for n in range(2, 7))
    assert tensmith.interpret(grad(model), {"x": 2.0}) == expected
