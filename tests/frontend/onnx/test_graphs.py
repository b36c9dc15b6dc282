"""What ONNX's node tests leave out: older opsets, functions, loops, and refusals."""

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import assert_as_onnx_runtime, model, normal, onnx

F = np.float32
# The opset, and nodes from x of [2, 3, 4, 4] to y. Each op meant something else later.
OLDER = [
    (7, "y = Softmax(x)"),
    (11, "y = LogSoftmax<axis = 2>(x)"),
    (11, "y = Hardmax<axis = -2>(x)"),
    (7, "y = Clip<min = -0.5>(x)"),
    (9, "y = Slice<starts = [1, -3], ends = [9, -1], axes = [1, 3]>(x)"),
    (7, "y = Pad<pads = [0, 0, 1, 0, 0, 0, -1, 2], value = 7.0>(x)"),
    (11, "a = Unsqueeze<axes = [0, -1]>(x)  y = Squeeze<axes = [0]>(a)"),
    (11, "a, y = Split<axis = 1, split = [1, 2]>(x)"),
    (13, "a, y = Split<axis = 2>(x)"),
    (11, "y = ReduceSum<axes = [1, -1], keepdims = 0>(x)"),
    (13, "y = ReduceLogSumExp<axes = [2]>(x)"),
    (9, "a, y = TopK<k = 2, axis = 1>(x)"),
    (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
    (9, 's = Constant<value = float[4] {1, 1, 2, 3}>()  y = Upsample<mode = "linear">(x, s)'),
    (10, "s = Constant<value = float[4] {1, 1, 0.6, 0.8}>()  y = Resize(x, s)"),
    (10, "s = Constant<value = float[4] {1, 1, 0.6, 1.7}>()  y = Resize(x, s)"),
    (7, "a = LeakyRelu<alpha = 0.3>(x)  b = Selu(a)  y = PRelu(b, x)"),
    (7, "y, mask = Dropout<ratio = 0.9>(x)"),
    (7, "a = SpaceToDepth<blocksize = 2>(x)  b = Neg(a)  y = DepthToSpace<blocksize = 2>(b)"),
    (8, "a, y = MaxPool<kernel_shape = [2, 3], pads = [1, 0, 0, 2], storage_order = 1>(x)"),
    (
        7,
        "s = ReduceL1<axes = [0], keepdims = 0>(x)"
        "  y = BatchNormalization<spatial = 0>(x, s, s, s, s)",
    ),
]


def interpreted(source):
    return lambda **inputs: tensmith.interpret(source, inputs)


@pytest.mark.parametrize(("opset", "nodes"), OLDER, ids=lambda x: str(x)[-40:])
def test_an_op_means_what_it_did_in_its_opset(opset, nodes):
    source = model(f"(float[2, 3, 4, 4] x) => (y) {{ {nodes} }}", opset)
    assert_as_onnx_runtime(source, interpreted(source), x=normal(2, 3, 4, 4))


def test_local_functions_with_attributes_defaults_and_absent_inputs():
    functions = """
      <domain: "local", opset_import: ["": 23, "local": 1]>
      Twice <slope> (x) => (y) { h = local.Leak<slope: float = @slope>(x)  y = local.Leak(h, x) }
      <domain: "local", opset_import: ["": 23]>
      Leak <slope: float = 0.5> (x, unused, low) => (y) {
        h = LeakyRelu<alpha: float = @slope>(x)  y = Clip(h, low) }"""
    source = model("(float[N] x) => (y) { y = local.Twice<slope = 0.25>(x) }", functions=functions)
    assert tensmith.interpret(source, {"x": F([-16, 3])}).tolist() == [-2, 3]


def test_sequences_inside_a_graph():
    source = model(
        """(float[N, 5] x) => (y) {
          parts = SplitToSequence<axis = 1>(x, two)  last = SequenceAt(parts, back)
          fewer = SequenceErase(parts)  turned = SequenceInsert(fewer, last, zero)
          y = ConcatFromSequence<axis = 1>(turned) }""",
        two=2,
        back=-1,
        zero=0,
    )
    assert_as_onnx_runtime(source, interpreted(source), x=normal(3, 5))


def test_a_branch_on_data_needs_no_variant():
    source = model(
        """(float[N, 2] x) => (y) {
          total = ReduceSum<keepdims = 0>(x)  positive = Greater(total, zero)
          y = If(positive) <then_branch = a () => (float[] t) { t = Exp(x) },
                            else_branch = b () => (float[] e) { e = Abs(x) }> }""",
        zero=F(0),
    )
    program = tensmith.compile(source)
    for x in (normal(3, 2), -normal(3, 2)):
        assert_as_onnx_runtime(source, program, x=x)
    assert len(program.variants) == 1


def test_a_counted_loop_takes_any_count():
    source = model(
        """(float[N] x, int64 count) => (y) {
          y = Loop(count, , x) <body = b (int64 i, bool on, float[] u) => (bool go, float[] v) {
            go = Identity(on)  f = Cast<to = 1>(i)  h = Mul(u, x)  v = Add(h, f) }> }"""
    )
    program = tensmith.compile(source)
    for count in (0, 1, 5):
        assert_as_onnx_runtime(source, program, x=normal(3), count=np.array(count))
    assert len(program.variants) == 1


def test_ops_are_recognized_before_a_loop_and_inside_it():
    source = model(
        """(float[N] x) => (y) {
          s = Sigmoid(x)  gated = Mul(x, s)
          y = Loop(four, , x) <body = b (int64 i, bool on, float[] u) => (bool go, float[] v) {
            go = Identity(on)  t = Sigmoid(u)  h = Mul(u, t)  v = Add(h, gated) }> }""",
        four=4,
    )
    assert str(tensmith.load(source)).count("graph.silu") == 2
    assert_as_onnx_runtime(source, interpreted(source), x=normal(3))


def test_a_loop_that_stops_early_and_grows():
    source = model(
        """(float[N] x) => (y, rows) {
          y, rows = Loop(many, yes, x) <body = b (int64 i, bool on, float[] u)
                                                 => (bool go, float[] v, float[] row) {
            go = Less(i, two)  v = Concat<axis = 0>(u, x)  row = ReduceSum(v) }> }""",
        many=2**63 - 1,
        yes=True,
        two=2,
    )
    assert_as_onnx_runtime(source, interpreted(source), x=normal(3))


def test_a_scan_along_other_axes_and_backwards():
    source = model(
        """(float[2] s, float[2, T] x) => (last, y) {
          last, y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1],
              scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
              body = b (float[2] u, float[2] row) => (float[2] v, float[2] w) {
                v = Add(u, row)  w = Mul(v, u) }> }"""
    )
    assert_as_onnx_runtime(source, interpreted(source), s=normal(2), x=normal(2, 6))


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("LSTM", 4, "clip = 1.5"),
        ("GRU", 3, "linear_before_reset = 1"),
        ("RNN", 1, 'activations = ["LeakyRelu", "Elu"], activation_alpha = [0.3, 0.6]'),
    ],
)
def test_a_recurrent_layer_takes_any_length(op, gates, attributes):
    weights = {"w": (2, 5 * gates, 3), "r": (2, 5 * gates, 5), "b": (2, 10 * gates)}
    source = model(
        f"""(float[T, B, 3] x, int32[B] lengths) => (y, h) {{
          y, h = {op}<hidden_size = 5, direction = "bidirectional", {attributes}>
                 (x, w, r, b, lengths) }}""",
        **{name: normal(*shape) / 2 for name, shape in weights.items()},
    )
    program = tensmith.compile(source)
    for lengths in ([1], [9, 4, 1]):
        x = normal(lengths[0], len(lengths), 3)
        assert_as_onnx_runtime(source, program, x=x, lengths=np.int32(lengths))
    assert len(program.variants) == 1


def test_one_error_lists_every_node_that_is_unsupported():
    source = model(
        """(float[2, 3] x, string[1] words) => (y) {
          [where] a = NonZero(x)
          [fine] b = Neg(a)
          [custom] c = local.Mystery(b)
          [after] d = ImageDecoder(c)
          [narrow] e = Cast<to = 14>(x)
          [known] f = Relu(x)
          [axis] g = Softmax<axis = 5>(f)
          [data] s = Cast<to = 7>(x)
          [axes] y = ReduceSum(x, s) }"""
    )
    with pytest.raises(tensmith.CompileError) as error:
        tensmith.compile(source)
    assert str(error.value).splitlines()[1:] == [
        "  input 'words': the element type string is not supported",
        "  node 3 'custom' (Mystery): ONNX defines no such op in the domain 'local'",
        "  node 4 'after' (ImageDecoder): this op is not supported",
        "  node 5 'narrow' (Cast): the element type complex64 is not supported",
        "  node 7 'axis' (Softmax): axis 5 is out of range for a tensor of rank 2",
        "  node 9 'axes' (ReduceSum): it would need the data in 'x' to compile",
        'With fallback="onnxruntime" or --fallback onnxruntime, ONNX Runtime runs the nodes on '
        "numeric tensors that are not supported",
    ]


@pytest.mark.parametrize(
    ("opset", "nodes", "cause"),
    [
        (1, 'y = Cast<to = "REAL">(x)', "no element type 'REAL'"),
        (1, "y = Reshape(x)", "lacks the attribute 'shape'"),
        (6, "m = Unsqueeze<axes = [0]>(x)  y = Add<broadcast = 1, axis = 0>(x, m)", "does not fit"),
        (23, "y = Resize(x)", "either scales or sizes"),
        (23, "y = Neg(y)", "cycle: 'y' needs 'y'$"),
        (23, "y = Neg(a)  a = Add(x, b)  b = Neg(a)", "cycle: 'a' needs 'b', which needs 'a'$"),
        (999, "y = Neg(x)", "uses opset 999"),
        (13, "y = Gelu(x)", "no such op in opset 13"),
        (23, "y = Add(x)", "cannot take 1 input"),
        (23, "y = Add(x, )", "cannot"),
        (23, "y = Neg(nothing)", "nothing before it gives the value 'nothing'"),
        (23, "z = Neg(x)", "output 'y': nothing before it"),
        (23, "y = Concat(x)", "lacks the attribute 'axis'"),
        (23, "y = Concat<axis = 1.5>(x)", "'axis' has the wrong type"),
        (23, "y = Neg<axis = 1>(x)", "no attribute 'axis'"),
        (23, "y = MaxUnpool<kernel_shape = [2]>(x, x)", "node 1"),
        (23, "y = local.Again(x)", "calls itself"),
    ],
)
def test_a_malformed_model_is_refused(opset, nodes, cause):
    again = '<domain: "local", opset_import: ["local": 1]> Again (x) => (y) { y = local.Again(x) }'
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.load(model(f"(float[2] x) => (y) {{ {nodes} }}", opset, again))


def test_the_backend_runs_a_node_and_names_its_results():
    from tensmith.onnx import backend

    node = onnx.helper.make_node("Split", ["x", "parts"], ["head", "tail"])
    results = backend.run_node(node, [F([1, 2, 3]), np.array([1, 2])])
    assert (results.head.tolist(), results["tail"].tolist()) == ([1], [2, 3])
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    assert not backend.is_compatible(model("(float[2] x) => (y) { y = local.Mystery(x) }"))


def test_the_backend_on_the_simulated_gpu():
    from tensmith.onnx import backend

    source = model("(float[N] x, int64[2] to) => (y) { r = Reshape(x, to)  y = Softmax(r) }")
    prepared = backend.prepare(source, "cuda-sim")
    assert_as_onnx_runtime(source, lambda **x: prepared.run(x), x=normal(6), to=np.array([2, 3]))


def test_equal_constant_nodes_stay_apart_where_the_caller_names_one():
    source = model("(float[2] x) => (float[2] y) { p = Mul(x, a)  q = Mul(p, b)  y = Add(q, c) }")
    for name, data in zip("abc", (F([2, 3]), F([2, 3]), F([2, 4])), strict=True):
        value = onnx.numpy_helper.from_array(data)
        source.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=value))
    x = {"x": F([1, 1])}
    assert tensmith.interpret(source, x).tolist() == [6, 13]
    for name in "ab":
        assert tensmith.interpret(source, x, constants={name: F([5, 7])}).tolist() == [12, 25]
