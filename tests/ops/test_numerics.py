"""The rules for results, each with its literal answer, in the interpreter and on every device."""

import numpy as np
import pytest
from numpy import inf, nan

import tensmith
from tensmith.capsules.profiles import PROFILES
from tensmith_dialect.types import BF16
from tests.support.bits import assert_same_bits
from tests.support.orders import matmul_in_order, reduce_in_order
from tests.support.statements import module_of, reduce, runner

f16, f32, f64, i8, i32, i64 = np.float16, np.float32, np.float64, np.int8, np.int32, np.int64
LARGEST, MINIMUM = np.finfo(f32).max, -(2**31)


@pytest.fixture(
    params=["interpreter", "cpu", "cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def engine(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


def through(element):
    return f"%narrow = graph.cast %a {{to = {element}}}; graph.cast %narrow {{to = f32}}"


ATTENTION = "%p = graph.softmax %a; graph.matmul %p, %b"
REPEATS = np.zeros(5, f32), i64([4, 3, 1, 1] * 3), f32([9, 10, 11, 12] * 3)
ZEROS = f32([[0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0]])
# fmt: off
ANSWERS = {
    "softmax-after-masked": ("graph.softmax %a", f32([0] * 64 + [1]), f32([-inf] * 64 + [0])),
    "softmax-all-masked": ("graph.softmax %a", f32([nan] * 3), f32([-inf] * 3)),
    "log-softmax-near-0": ("graph.log_softmax %a", f32([-4.248354e-18, -40]), f32([0, -40])),
    "softmax-nan": ("graph.softmax %a", f32([nan] * 3), f32([1, nan, 2])),
    "no-factoring": ("%p = graph.mul %a, %c; %q = graph.mul %b, %c; graph.add %p, %q",
                     f32(0), f32(1e20), f32(-1e20), f32(1e10)),
    "no-contraction": ("%p = graph.mul %a, %a; graph.sub %p, %b",
                       f32(0), f32(1 + 2**-12), f32(1 + 2**-11)),
    "fma-rounds-once": ("graph.fma %a, %a, %b", f32(2**-24), f32(1 + 2**-12), f32(-1 - 2**-11)),
    "log-of-exp": ("%e = graph.exp %a; graph.log %e", f32(inf), f32(89)),
    "times-zero": ("%p = graph.mul %a, 0.0; graph.add %p, 1.0", f32([nan, nan]), f32([nan, inf])),
    "plus-zero": ("graph.add %a, 0.0", f32(0), f32(-0.0)),
    "subnormals": ("graph.mul %a, 0.5", f32([2**-127, 2**-149]), f32([2**-126, 2**-148])),
    "subnormal-is-not-zero": ('graph.compare %a, 0.0 {kind = "eq"}', np.False_, f32(1.4e-45)),
    "exact-rem": ("graph.rem %a, %b",
                  f32([1, -0.0, 9]), f32([2**100, -6, LARGEST]), f32([3, 3, 11])),
    "argmax": (reduce("argmax"), i64([1, 1, 1]),
               f32([[2, nan, 7, 4, 1], [2, 7, 7, 4, 1], [inf, nan, 0, nan, 0]])),
    "max-nan": (reduce("max"), f32([nan, -inf]), f32([[nan, nan, nan, 42], [-inf] * 4])),
    "max-of-zeros": (reduce("max"), f32([0, 0, -0.0]), ZEROS),
    "min-of-zeros": (reduce("min"), f32([-0.0] * 3), ZEROS),
    "max": ("graph.max %a, %b",
            f32([0, 0, nan, nan]), f32([0, -0.0, nan, 1]), f32([-0.0, 0, 1, nan])),
    "min": ("graph.min %a, %b", f32([-0.0, -0.0, nan]), f32([0, -0.0, 1]), f32([-0.0, 0, nan])),
    "clamp": ("graph.clamp %a, 0.0, 1.0", f32([nan, 0, 1]), f32([nan, -0.0, inf])),
    "relu": ("graph.relu %a", f32([nan, 0]), f32([nan, -0.0])),
    "empty-sum": (reduce("sum"), f32(0), f32([])),
    "empty-prod": (reduce("prod"), f32(1), f32([])),
    "empty-max": (reduce("max"), f32(-inf), f32([])),
    "empty-min": (reduce("min"), i8(127), i8([])),
    "tanh": ("graph.tanh %a", f32([nan, 1, -1]), f32([nan, 50, -inf])),
    "gelu": ("graph.gelu %a", f32([inf, LARGEST, -0.0]), f32([inf, LARGEST, -inf])),
    "pow": ("graph.pow %a, 3.0", f32(-8), f32(-2)),
    "round": ("graph.round %a", f32([0, 2, 2, -0.0]), f32([0.5, 1.5, 2.5, -0.5])),
    "layer-norm-of-equals": ("graph.layer_norm %a", np.zeros(256, f32), np.full(256, 1234, f32)),
    "empty-slice": ("graph.slice %a {starts = [0], ends = [5], steps = [-1]}",
                    f32([]), f32(range(10))),
    "negative-indices": ("graph.gather %a, %b",
                         f32([5, 3, 1]), f32([1, 2, 3, 4, 5]), i64([-1, -3, 0])),
    "empty-product": ("graph.matmul %a, %b", f32([]), np.zeros((0, 2), f32), f32([1, 2])),
    "integers-wrap": ("graph.add %a, 1", i8(-128), i8(127)),
    "integer-division": ("graph.div %a, %b", i32([MINIMUM, 0, -2, -2, -3, -3]),
                         i32([MINIMUM, 5, 8, -8, 7, -7]), i32([-1, 0, -3, 3, -2, 2])),
    "integer-remainder": ("graph.rem %a, %b",
                          i32([0, 0, -1]), i32([MINIMUM, 5, -7]), i32([-1, 0, 2])),
    "cast-nan": ("graph.cast %a {to = i32}", i32([0, -1]), f32([nan, -1.9])),
    "cast-saturates": ("graph.cast %a {to = i8}", i8([127, 127, -128]), f32([inf, 510, -510])),
    "cast-rounds-once": ("graph.cast %a {to = f32}", f32(2**60 + 2**37), i64(2**60 + 2**36 + 1)),
    "min-nan": (reduce("min"), f32([nan, inf]), f32([[42, nan, 1], [inf] * 3])),
    "exclusive-scan": ('graph.scan %a {kind = "sum", axis = 1, exclusive = true}',
                       f32([[0, 1], [0, 1]]), f32([[1, 1e8], [1, inf]])),
    "max-pool-ceil": ("graph.max_pool %a {kernel_shape = [2], strides = [2], pads = [1, 1], "
                      "ceil_mode = true}", f32([[[1, 3, 5]]]), f32([[[1, 2, 3, 4, 5]]])),
    "scatter-add": ('graph.scatter %a, %b, %c {kind = "add"}', f32([0, 69, 0, 30, 27]), *REPEATS),
    "scatter-replace": ('graph.scatter %a, %b, %c {kind = "replace"}',
                        f32([0, 12, 0, 10, 9]), *REPEATS),
    "through-f16": (through("f16"), f32([1, 123.4375]), f32([1.0003, 123.456])),
    "through-bf16": (through("bf16"), f32([0.26953125, nan]),
                     np.uint32([0x3E89CCD5, 0x7F800001]).view(f32)),
    # Through f32 this would land on a tie, and then round down.
    "f16-rounds-once": ("graph.cast %a {to = f16}", f16(1 + 2**-10), f64(1 + 2**-11 + 2**-40)),
    "epsilon-stays-wide": ("graph.batch_norm %a, %b, %c, %c, %c {epsilon = 1e-8}",
                           f16([[10000]]), f16([[1]]), f16([1]), f16([0])),
    "attention-after-masked": (ATTENTION, f32([[7]]),
                               f32([[-inf] * 300 + [0]]), f32([[1]] * 300 + [[7]])),
    "attention-all-masked": (ATTENTION, f32([[nan]]), f32([[-inf] * 3]), f32([[1]] * 3)),
    "hex-literal": ('graph.constant dense<"0x82F5AB00"> : tensor<1xi32>', i32([11269506])),
}
# fmt: on


@pytest.mark.parametrize("name", ANSWERS)
def test_literal_answer(engine, name):
    body, expected, *arrays = ANSWERS[name]
    assert_same_bits(runner(engine)(body, expected, *arrays), np.asarray(expected))


@pytest.mark.parametrize("profile", PROFILES)
def test_the_log_of_a_square_is_defined_below_zero(engine, profile):
    y = runner(engine, profile=profile)("%s = graph.mul %a, %a; graph.log %s", f32(0), f32(-2))
    assert y == pytest.approx(1.3863, abs=5e-5)


def test_sigmoid_keeps_its_tail(engine):
    assert runner(engine)("graph.sigmoid %a", f32(0), f32(-18)) == pytest.approx(
        1.523e-8, abs=5e-12
    )


def test_tanh_stays_in_its_range(engine):
    x = np.linspace(7, 10, 5000, dtype=f32)
    assert runner(engine)("graph.tanh %a", x, x).max() == 1


def test_a_fused_chain_has_numpys_bits(engine):
    a, b, c = np.random.default_rng(0).uniform(0.1, 9, (3, 301)).astype(f32)
    body = (
        "%p = graph.mul %a, %b; %s = graph.add %p, %c; %r = graph.sqrt %s; %q = graph.div %r, 3.0"
    )
    y = runner(engine)(f"{body}; graph.sub %q, %a", a, a, b, c)
    assert_same_bits(y, np.sqrt(a * b + c) / f32(3) - a)


def test_attention_computes_what_its_graph_says(engine):
    """An odd scale, a softmax down the columns, and the probabilities as a second result."""
    module = tensmith.parse("""
        func.func @main(%q: tensor<5x4xf32>, %k: tensor<4x5xf32>, %v: tensor<5x3xf32>)
            -> (tensor<5x3xf32>, tensor<5x5xf32>) {
          %scores = graph.matmul %q, %k
          %scaled = graph.mul %scores, 0.3
          %p = graph.softmax %scaled {axis = 0}
          %y = graph.matmul %p, %v
          return %y, %p
        }""")
    rng = np.random.default_rng(0)
    inputs = {n: rng.random(s, f32) for n, s in {"q": (5, 4), "k": (4, 5), "v": (5, 3)}.items()}
    if engine == "interpreter":
        y, p = tensmith.interpret(module, inputs)
    else:
        y, p = tensmith.compile(module, device=engine).run(inputs)
    weights = np.exp(0.3 * f64(inputs["q"]) @ inputs["k"])
    np.testing.assert_allclose(p, weights / weights.sum(0), rtol=2e-6)
    np.testing.assert_allclose(y, weights / weights.sum(0) @ inputs["v"], rtol=2e-6)


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
def test_an_index_out_of_range_is_an_error(engine, index):
    with pytest.raises(tensmith.InputError, match="out of range"):
        runner(engine)("graph.gather %a, %b", f32([0, 0]), f32(range(5)), i64([0, index]))


@pytest.mark.parametrize(
    "body",
    [
        'graph.scatter %a, %b, %c {kind = "add"}',
        "%g = graph.gather %a, %b; %s = graph.slice %g {starts = [0], ends = [1]};graph.mul %a, %s",
    ],
    ids=["scatter", "unread"],
)
def test_one_past_the_end_is_an_error_whatever_was_fused(engine, body):
    run, x = runner(engine), f32(range(5))
    with pytest.raises(tensmith.InputError, match="out of range"):
        run(body, x, x, i64([0, 5]), f32([0, 0]))
    assert run("graph.neg %a", x, x)[-1] == -4


@pytest.mark.parametrize("axis", [0, 1])
def test_attention_keeps_its_scale_and_axis(engine, axis):
    q, k, v = np.random.default_rng(0).random((3, 5, 5), f32)
    body = (
        f"%s = graph.matmul %a, %b; %t = graph.mul %s, 0.3; %p = graph.softmax %t {{axis = {axis}}}"
    )
    y, weights = (
        runner(engine)(f"{body}; graph.matmul %p, %c", v, q, k, v),
        np.exp(0.3 * f64(q) @ k),
    )
    np.testing.assert_allclose(y, weights / weights.sum(axis, keepdims=True) @ v, rtol=2e-6)


@pytest.mark.parametrize("engine", ["interpreter", "cpu"])
def test_a_long_running_sum_does_not_drift(engine):
    x = np.full(5_000_000, 0.0005, f32)
    assert runner(engine)('graph.scan %a {kind = "sum"}', x, x)[-1] == pytest.approx(2500, rel=1e-4)


@pytest.mark.parametrize(("kind", "slot"), [("add", 23 * 50_000), ("replace", 12)])
def test_a_scatter_that_threads_share_keeps_its_order(kind, slot):
    x, index, updates = np.zeros(5, f32), *(np.tile(each[:4], 50_000) for each in REPEATS[1:])
    run = runner("cpu", threads=4)
    assert run(f'graph.scatter %a, %b, %c {{kind = "{kind}"}}', x, x, index, updates)[1] == slot


def test_winograd_keeps_the_edge_of_an_odd_image(engine):
    rng = np.random.default_rng(0)
    x, w = (f32(rng.integers(-8, 9, shape)) for shape in ((1, 2, 73, 73), (2, 2, 3, 3)))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    direct = np.einsum("nchwij,mcij->nmhw", windows, w)
    module, options = module_of("graph.conv %a, %b", direct, [x, w]), {"constants": {"b": w}}
    module = tensmith.run_passes(module, "bind,rewrite", profile="approximate", **options)
    assert "graph.winograd" in str(module)
    if engine == "interpreter":
        y = tensmith.interpret(module, {"a": x}, **options)
    else:
        y = tensmith.compile(module, device=engine, **options)(x)
    assert y.shape == (1, 2, 71, 71) and (y == direct).all()


def test_a_transform_of_400_has_accurate_twiddles(engine):
    x = np.random.default_rng(0).standard_normal(800, f32).view(np.complex64)
    exact = np.fft.fft(x.astype(complex))
    error = runner(engine)("graph.fft %a", x, x) - exact
    assert np.linalg.norm(error) < 2e-7 * np.linalg.norm(exact)


def test_each_function_is_right_at_the_infinities(engine):
    # fmt: off
    limits = {"exp": (0, inf), "log": (nan, inf), "tanh": (-1, 1), "erf": (-1, 1),
              "sin": (nan, nan), "cos": (nan, nan),
              "sigmoid": (0, 1), "silu": (-0.0, inf), "softplus": (0, inf)}
    # fmt: on
    body = "".join(f"%{name} = graph.{name} %a;" for name in limits)
    body += f"graph.concat {', '.join(f'%{name}' for name in limits)} {{axis = 0}}"
    expected = f32([*limits.values()]).ravel()
    assert_same_bits(runner(engine)(body, expected, f32([-inf, inf])), expected)


def _unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "layout",
    [
        np.transpose,
        np.flip,
        _unaligned,
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: x.astype(">f4"),
    ],
    ids=["transposed", "reversed", "unaligned", "read-only", "byte-swapped"],
)
def test_an_input_counts_by_its_logical_values(engine, layout):
    x = layout(f32(range(1, 10)).reshape(3, 3))
    assert runner(engine)("graph.neg %a", x, x).tolist() == [
        [-n for n in row] for row in x.tolist()
    ]


def test_a_result_outlives_the_next_call(device):
    program = tensmith.compile(module_of("graph.neg %a", f32([0]), [f32([0])]), device=device)
    first, second = program(f32([1.1])), program(f32([1.2]))
    assert (first[0], second[0]) == (f32(-1.1), f32(-1.2))


def test_a_program_keeps_the_constants_that_it_was_compiled_with(device):
    b = f32([1, 2])
    program = tensmith.compile(
        module_of("graph.add %a, %b", b, [b, b]), device=device, constants={"b": b}
    )
    b[:] = 0
    assert program(f32([10, 20])).tolist() == [11, 22]


def test_offsets_pass_two_to_the_31(tmp_path):
    x = np.memmap(tmp_path / "sparse", i8, "w+", shape=2**31 + 7)
    x[-1] = 42
    body = "graph.slice %a {starts = [-2], ends = [4000000000]}"
    assert runner("cpu")(body, i8([0, 0]), x).tolist() == [0, 42]
    assert runner("cpu")("graph.gather %a, %b", i8([0]), x, i64([-1])).tolist() == [42]


@pytest.mark.parametrize(("dtype", "unit"), [(np.float16, 2**-10), (BF16.dtype, 2**-7)])
def test_narrow_floats_round_each_op_but_sum_wide_in_the_interpreter(dtype, unit):
    run, x = runner("interpreter"), np.array([1, unit / 2, unit / 2], dtype)
    assert run("%s = graph.add %a, %b; graph.add %s, %b", x[0], x[0], x[1]) == 1
    assert run(reduce("sum"), x[0], x) == 1 + unit


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 7), [1]),
        ((3, 100), [1]),
        ((2, 7 * 4096 + 33), [1]),
        ((4200, 9), [0]),
        ((70, 3, 61), [0, 2]),
        ((17 * 4096 + 1,), [0]),
    ],
    ids=str,
)
def test_a_sum_takes_the_fixed_order(device, shape, axes):
    x = np.random.default_rng(0).standard_normal(shape, f32)
    expected = reduce_in_order(x, axes)
    body = f'graph.reduce %a {{kind = "sum", axes = {axes}, keepdims = false}}'
    assert_same_bits(runner(device)(body, expected, x), expected)


@pytest.mark.parametrize(
    ("left", "right"),
    [((7, 800), (800, 19)), ((1, 800), (800, 19)), ((19, 800), (800,)), ((800,), (800,))],
    ids=str,
)
def test_a_contraction_takes_the_fixed_order(device, left, right):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal(left, f32), rng.standard_normal(right, f32)
    expected = matmul_in_order(a, b)
    assert_same_bits(runner(device)("graph.matmul %a, %b", expected, a, b), expected)
