"""Shape inference over symbolic sizes, and the checks that it leaves to the call."""

import itertools

import numpy as np
import pytest

import tensmith
from tensmith_dialect import sizes
from tests.dialect.samples import function, sample

ARGUMENTS = "%x: tensor<[B]x[S]x6xf32>, %v: tensor<[N]xf32>, %i: tensor<[B]x2xi32>"


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("add %x, %v", "[B]x[S]x6x"),
        ("matmul %x, %v", "[B]x[S]x"),
        ("reshape %x {shape = [-1, 3]}", "[2*B*S]x3x"),
        ('reshape %x {shape = [0, -1, "S"]}', "[B]x6x[S]x"),
        ("flatten %x", "[B]x[6*S]x"),
        ("unsqueeze %v {axes = [0, -1]}", "1x[N]x1x"),
        ("transpose %x", "6x[S]x[B]x"),
        ('broadcast %v {shape = ["S", 1]}', "[S]x[N]x"),
        ("concat %x, %x {axis = -2}", "[B]x[2*S]x6x"),
        ('pad %v {pads = [1, "S"]}', "[N+S+1]x"),
        ("slice %v {starts = [1], ends = [-1]}", "[max(0, N-2)]x"),
        ("slice %v {starts = [0], ends = [9223372036854775807]}", "[N]x"),
        ('slice %v {starts = [0], ends = ["N"], steps = [2]}', "[((N+1) floordiv 2)]x"),
        ("gather %x, %i {axis = 2}", "[B]x[S]x[B]x2x"),
        ('reduce %x {kind = "sum", axes = [-2]}', "[B]x1x6x"),
        ('reduce %x {kind = "max", keepdims = false}', ""),
        ("constant dense<1.0> : tensor<[S*(B+1)]xf32>", "[B*S+S]x"),
    ],
)
def test_inferred_shape(op, shape):
    *_, last, _ = tensmith.parse(function(ARGUMENTS, f"%y = graph.{op}")).entry.body.ops
    assert str(last.result.type) == f"tensor<{shape}f32>"


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_of_a_symbolic_axis_is_pythons(step):
    pairs = list(itertools.product([-(2**63), -4, -1, 0, 1, 4, 2**63 - 1], repeat=2))
    lines = [
        f"%{n} = graph.slice %v {{starts = [{a}], ends = [{b}], steps = [{step}]}}"
        for n, (a, b) in enumerate(pairs)
    ]
    returned = "return " + ", ".join(f"%{n}" for n in range(len(pairs)))
    types = f"({', '.join(['tensor<?xi64>'] * len(pairs))})"
    module = tensmith.parse(function("%v: tensor<[N]xi64>", *lines, returned, results=types))
    program = tensmith.compile(module)
    for length in range(7):
        wanted = [list(range(length))[a:b:step] for a, b in pairs]
        assert [y.tolist() for y in program(np.arange(length))] == wanted


def test_a_chain_of_slices_keeps_its_size_short():
    lines = [f"%{n + 1} = graph.slice %{n} {{starts = [1], ends = [-1]}}" for n in range(300)]
    *_, last, _ = tensmith.parse(function("%0: tensor<[N]xf32>", *lines)).entry.body.ops
    (size,) = last.result.type.shape
    assert [sizes.evaluate(size, {"N": n}) for n in (0, 600, 607)] == [0, 0, 7]


@pytest.fixture(params=["interpreted", "compiled"])
def runner(request):
    """Makes a function of named arguments from a module, so that both ways must agree."""

    def make(module, **options):
        module = tensmith.parse(module) if isinstance(module, str) else module
        if request.param == "compiled":
            return tensmith.compile(module, **options)
        return lambda **inputs: tensmith.interpret(module, inputs, **options)

    return make


def ints(*shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


@pytest.mark.parametrize(
    ("x", "op", "good", "bad", "cause"),
    [
        ("[M]", "add %x, %v", 4, 1, "'v'|must broadcast"),  # only a literal 1 broadcasts
        ("[M]", "reshape %x {shape = [-1, 3]}", 6, 7, "as many elements.*M = 7"),
        ("[M]", 'slice %x {starts = [0], ends = ["N"]}', 4, 3, "inside its axis.*M = 3, N = 4"),
        ("[M]", "pad %x {pads = [-2, 0]}", 2, 1, "more than there is.*M = 1"),
        ("[M]", "neg %x : tensor<[N+1]xi64>", 5, 4, "is declared.*M = 4, N = 4"),
        ("[2*M+1]", "neg %x", 5, 6, "'x': expected tensor<.2.M.1.xi64>.*expected 5"),
        ("[M+2]", "neg %x", 2, 1, "M would be negative"),
        ("[N+M]", "neg %x", 4, 3, "M would be negative"),
    ],
)
def test_what_inference_cannot_prove_is_checked_at_the_call(runner, x, op, good, bad, cause):
    arguments = f"%x: tensor<{x}xi64>, %v: tensor<[N]xi64>"
    run = runner(function(arguments, f"%unused = graph.{op}", "return %v", results="tensor<?xi64>"))
    assert run(x=ints(good), v=ints(4)).tolist() == [0, 1, 2, 3]
    with pytest.raises(tensmith.InputError, match=cause):
        run(x=ints(bad), v=ints(4))


def test_a_value_binds_a_size(runner):
    lines = "%y = graph.iota : tensor<[L+1]xi64>", "return %y"
    run = runner(function('%n: tensor<i64> {graph.size = "L"}', *lines, results="tensor<?xi64>"))
    assert [run(n=n).tolist() for n in (0, np.int64(2))] == [[0], [0, 1, 2]]
    with pytest.raises(tensmith.InputError, match="L would be negative"):
        run(n=-1)
    with pytest.raises(tensmith.ResourceError, match="memory"):
        run(n=2**55)
    with pytest.raises(tensmith.ResourceError, match=r"overflow|memory"):
        run(n=2**63 - 1)


CALLEES = """
func.func @add(%a: tensor<[N]xi64>, %b: tensor<[N]xi64>) -> tensor<[N]xi64> {
  %y = graph.add %a, %b
  return %y
}
func.func @four(%a: tensor<4xi64>) -> tensor<4xi64> {
  %y = graph.neg %a
  return %y
}
func.func @squeezed(%a: tensor<[N]x1xi64>) -> tensor<[N]xi64> {
  %y = graph.squeeze %a
  %z = graph.concat %y {axis = 0}
  return %z
}
func.func @count(%n: tensor<i64> {graph.size = "N"}) -> tensor<[N]xi64> {
  %y = graph.iota : tensor<[N]xi64>
  return %y
}
"""


def calling(*lines):
    arguments = "%x: tensor<[M]xi64>, %v: tensor<[N]xi64>"
    return CALLEES + function(arguments, *lines, "return %y", results="tensor<?xi64>")


def test_a_callees_names_are_its_own(runner):
    run = runner(calling("%a = call @add(%x, %x)", "%b = call @add(%v, %v)",
                         "%y = graph.concat %a, %b {axis = 0}"))  # fmt: skip
    assert run(x=ints(2), v=ints(3)).tolist() == [0, 2, 0, 2, 4]


@pytest.mark.parametrize(
    ("call", "wanted"), [("@add(%x, %v)", [0, 2, 4, 6]), ("@four(%x)", [0, -1, -2, -3])]
)
def test_a_callees_types_are_checked_at_the_call(runner, call, wanted):
    run = runner(calling(f"%y = call {call}"))
    assert run(x=ints(4), v=ints(4)).tolist() == wanted
    with pytest.raises(tensmith.InputError):
        run(x=ints(1), v=ints(4))


def test_a_size_that_turns_out_to_be_1_is_not_squeezed(runner):
    run = runner(
        calling("%c = graph.constant dense<7> : tensor<1x1xi64>", "%y = call @squeezed(%c)")
    )
    assert run(x=ints(0), v=ints(0)).tolist() == [7]


def test_a_callee_binds_a_size_by_value(runner):
    lines = '%n = graph.size {of = "M+N"}', "%a = call @count(%n)", "%b = call @count(2)"
    run = runner(calling(*lines, "%y = graph.concat %a, %b {axis = 0}"))
    assert run(x=ints(1), v=ints(2)).tolist() == [0, 1, 2, 0, 1]
    run = runner(calling("%n = graph.gather %x, 0", "%y = call @count(%n)"))
    assert run(x=ints(1) + 3, v=ints(2)).tolist() == [*range(ints(1)[0] + 3)]


def test_the_tour_against_numpy(runner):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((2, 3, 8), np.float32), random.standard_normal((8, 8), np.float32)
    run = runner(sample("tour"), constants={"layer.0.weight": w})
    first, scaled, count, chosen = run(**{'input ids: é"\n': x}, mask=np.array([True, False]), n=4)
    h = x.reshape(6, 8).astype(np.float64) @ w.T
    g = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
    normal = (g - g.mean(1, keepdims=True)) / g.std(1, keepdims=True)
    np.testing.assert_allclose(first, normal[:4], atol=1e-5)
    low = np.maximum(normal[:, :4], normal[:, 4:])
    np.testing.assert_allclose(scaled, low * [0.5, 0, np.nan, 0], atol=1e-5)
    assert count == 1
    np.testing.assert_array_equal(chosen, np.array([1.5, np.nan]), strict=True)


def test_an_unknown_size_is_short_only_if_a_minimum_bounds_it():
    n = sizes.symbol("N")
    assert sizes.at_most(8, 8) and sizes.at_most(sizes.minimum(n, 8), 8)
    for size in 9, n, 8 - n // 2 + n, sizes.minimum(n, 9), sizes.maximum(n, 1):
        assert not sizes.at_most(size, 8)


def test_limits_compare_by_degree_and_then_by_coefficients():
    m, n = sizes.symbol("M"), sizes.symbol("N")
    rising = [2**62 - n, sizes.minimum(n, 5), 2**62, n // 2, n + 2**62, 2 * m, 2**40 * n, m * n]
    assert all(sizes.limit(a) < sizes.limit(b) for a, b in itertools.pairwise(rising))


def test_complexity_does_not_count_the_letters_of_names():
    short, long = (sizes.symbol(name) for name in ("N", "sequence_length" * 40))
    assert sizes.complexity(long // 3) == sizes.complexity(short // 3) > sizes.complexity(long)


@pytest.mark.parametrize("length", [1, 15, 16, 255, 256, 5000, 2**24])
def test_the_rough_logarithm_is_within_two(length):
    rough = sizes.evaluate(sizes.rough_log2(sizes.symbol("N")), {"N": length})
    assert abs(rough - np.log2(length)) <= 2
