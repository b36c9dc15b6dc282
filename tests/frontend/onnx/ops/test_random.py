import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tests.frontend.onnx.texts import model

NOISE = """(float[N] x) => (float[N] free, float[N] other, float[N] seeded) {
  free = RandomNormalLike(x)
  other = RandomNormalLike(x)
  seeded = RandomUniformLike<seed = 7.0>(x)
}"""
X = np.zeros(8, np.float32)


def all_differ(rows):
    return len({np.asarray(row).tobytes() for row in rows}) == len(rows)


def test_each_call_draws_anew_and_a_seeded_node_repeats_its_sequence(tmp_path):
    program = tensmith.compile(model(NOISE))
    assert [input.name for input in program.inputs] == ["x"]
    program.save(tmp_path / "noise.tsm")
    first = [program(X), program(x=X), program.run({"x": X})]
    assert all_differ([x for results in first for x in results])
    for copy in tensmith_runtime.load(tmp_path / "noise.tsm"), pickle.loads(pickle.dumps(program)):
        with ThreadPoolExecutor(3) as pool:
            again = list(pool.map(copy, [X] * 3))
        assert {x[2].tobytes() for x in again} == {x[2].tobytes() for x in first}
        assert all_differ([x[0] for x in (*first, *again)])


def test_a_seed_repeats_a_call_everywhere():
    source = model(NOISE)
    program = tensmith.compile(source)
    wanted = program(X, seed=5)
    assert all_differ([*wanted, *program(X, seed=6)])
    text = tensmith.parse(str(tensmith.load(source)))
    for results in (
        program(X, seed=5),
        tensmith.compile(source, device="cuda-sim")(X, seed=5),
        tensmith.compile(source, constants={"seed": np.uint64(5)})(X),
        tensmith.interpret(text, {"x": X, "seed": 5}),
    ):
        np.testing.assert_allclose(results, wanted, rtol=1e-5)
    assert all_differ([tensmith.interpret(text, {"x": X})[0] for _ in range(2)])


def test_variants_share_the_count_of_calls_and_an_input_keeps_its_name():
    graph = """(int64[1] seed) => (float[N] y) {
      zeros = ConstantOfShape(seed)
      y = RandomUniformLike<seed = 1.0>(zeros)
    }"""
    program = tensmith.compile(model(graph))
    drawn = [program(np.array([n]))[:2] for n in (2, 3, 2)]
    assert all_differ(drawn)
    np.testing.assert_array_equal(program(np.array([4]), seed_1=1)[:2], drawn[1])


@pytest.mark.parametrize("seed", ["", ", seed = 3.0"])
def test_each_step_of_a_loop_draws_anew(seed):
    graph = f"""(float[N] x) => (float[N, 3, 4] y) {{
      y = Scan<num_scan_inputs = 1, body = outer (float item) => (float[3, 4] rows) {{
        rows = Loop(three, "") <body = inner (int64 i, bool on) => (bool on, float[4] row) {{
          row = RandomNormal<shape = [4]{seed}>()
        }}>
      }}>(x)
    }}"""
    assert all_differ(tensmith.compile(model(graph, three=3))(X).reshape(-1, 4))


def test_the_distributions():
    graph = """(float[N] p, float[2, C] logits, float ratio, bool training)
      => (double[N] u, float16[N] z, int32[N] coin, int32[2, 40000] drawn, float[N] y, bool[N] m) {
      u = RandomUniformLike<low = -1.0, high = 3.0, dtype = 11>(p)
      z = RandomNormalLike<mean = 2.0, scale = 0.5, dtype = 10>(p)
      coin = Bernoulli<dtype = 6>(p)
      drawn = Multinomial<sample_size = 40000>(logits)
      y, m = Dropout(p, ratio, training)
    }"""
    program, p = tensmith.compile(model(graph)), np.full(40000, 0.25, np.float32)
    chances = np.float32([[0, 0.2, 0, 0.7, 0.1], [0.5, 0.1, 0.15, 0.25, 0]])
    with np.errstate(divide="ignore"):
        logits = np.log(chances) + 100
    u, z, coin, drawn, y, kept = program(p, logits, 0.75, True, seed=0)
    assert -1 <= u.min() < -0.99 and 2.99 < u.max() < 3
    moments = u.mean(), z.mean(dtype=float), z.std(dtype=float), coin.mean(), kept.mean()
    np.testing.assert_allclose(moments, [1, 2, 0.5, 0.25, 0.25], atol=0.02)
    shares = np.array([np.bincount(row, minlength=5) for row in drawn]) / 40000
    np.testing.assert_allclose(shares, chances, rtol=0.05)
    np.testing.assert_array_equal(y, kept)
    *_, drawn, y, kept = program(p, logits[:, 1:2], 0.75, False)
    assert kept.all() and np.array_equal(y, p) and not drawn.any()


def test_only_a_model_that_draws_takes_a_seed():
    program = tensmith.compile(model("(float[N] x) => (float[N] y) { y = Dropout(x) }"))
    with pytest.raises(tensmith.InputError, match="no argument 'seed'"):
        program(X, seed=1)
    with pytest.raises(tensmith.CompileError, match="is a seed, so it must be"):
        tensmith.parse("func.func @main(%s: tensor<f32> {graph.seed = true}) { return }")
