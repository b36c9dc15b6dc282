"""Neighbour search: the stated answers, and the tree on points that are hard for one."""

from functools import cache

import numpy as np
import pytest
from numpy import inf, nan

import tensmith
from tensmith.backends.artifacts.bundle import needs_new_host
from tensmith.driver import compile_program
from tensmith.graph.decompose.trees import tree_by_levels
from tensmith.options import Options
from tensmith_dialect.builder import rewrite
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.programs import launches, module_of


@cache
def search(element="f32", dimensions=3, k=8, points="[P]"):
    body = f"%d, %i = graph.neighbor %p, %q {{k = {k}}}; return %d, %i"
    p, q = (f"{rows}x{dimensions}x{element}" for rows in (points, "[Q]"))
    return module_of(body, f"[Q]x{k}x{element}, [Q]x{k}xi64", p=p, q=q)


@cache
def compiled(module, **options):
    return tensmith.compile(module, **options)


def clouds(count, dimensions=3, dtype=np.float32):
    random = np.random.default_rng(count)
    uniform, is_odd = random.random((count, dimensions)), random.random((count, dimensions)) < 0.05
    found = {
        "uniform": uniform,
        "clustered": np.floor(uniform * 2) + uniform**9 * 1e-4,
        "one point": uniform * 0,
        "lattice": np.floor(uniform * 3),
        "collinear": uniform[:, :1] * np.arange(1, dimensions + 1),
        "outliers": np.where(is_odd, uniform * 1e15, uniform),
        "not finite": np.where(
            is_odd, random.choice([nan, inf, -inf, 3e38], is_odd.shape), uniform
        ),
    }
    return {name: points.astype(dtype) for name, points in found.items()}


@pytest.mark.parametrize("engine", ["interpreter", "cpu", "cuda-sim"])
def test_stated_answers(engine):
    body = (
        '%d, %i, %n = graph.neighbor %p, %q {kind = "radius", radius = 5, k = 3}; return %d, %i, %n'
    )
    module = module_of(body, "[Q]x3xf32, [Q]x3xi64, [Q]xi64", p="[P]x2xf32", q="[Q]x2xf32")
    points = np.float32([[3, 4], [nan, 0], [0, -5], [inf, 0], [0, 1], [-5, 0], [0, 9]])
    inputs = {"p": points, "q": np.float32([[0, 0], [0, 13], [nan, 0], [inf, 0]])}
    distances, indices, counts = (
        tensmith.interpret(module, inputs)
        if engine == "interpreter"
        else tensmith.compile(module, device=engine).run(inputs)
    )
    assert distances.tolist() == [[1, 5, 5], [4, inf, inf], [inf] * 3, [inf] * 3]
    assert indices.tolist() == [[4, 0, 2], [6, -1, -1], [-1] * 3, [-1] * 3]
    assert counts.tolist() == [3, 1, 0, 0]


@pytest.mark.parametrize(
    ("element", "dimensions", "k", "threads"),
    [("f32", 3, 8, 3), ("f64", 1, 40, 1), ("f32", 9, 2, 2)],
)
def test_hard_points(element, dimensions, k, threads):
    module, dtype = search(element, dimensions, k), f"float{element[1:]}"
    for count in 0, 5, 32, 33, 1100:
        for name, points in clouds(count, dimensions, dtype).items():
            inputs = {"p": points, "q": clouds(70, dimensions, dtype)[name]}
            expected = tensmith.interpret(module, inputs)
            actual = run_guarded(compiled(module, threads=threads), inputs, expected, count % 2)
            assert_same_bits(actual, expected, (count, name))


def tree_types(count):
    nodes = 4 * -(-count // 32) + 2
    types = f"3x{count + 32}xf32", f"{count}xi64", f"{nodes}x2x3xf32", f"{nodes}xi64"
    return dict(zip("abcd", types, strict=True))


def tree_of(count):
    body = "%a, %b, %c, %d = routine.build_tree %p; return %a, %b, %c, %d"
    return module_of(body, ", ".join(tree_types(count).values()), p=f"{count}x3xf32")


def test_every_device_builds_the_tree_of_the_reference(device):
    program = tensmith.compile(tree_of(150), device=device)
    for name in "lattice", "not finite":
        points = clouds(150)[name]
        assert_same_bits(program(points), tensmith.interpret(tree_of(150), {"p": points}), name)


def by_levels(module):
    def rule(b, op, operands):
        return tree_by_levels(b, *operands, False) if op.name == "routine.build_tree" else None

    return module.with_functions(rewrite(module.entry, rule))


@pytest.mark.parametrize("count", [1, 32, 33, 1100])
def test_levels_over_whole_tensors_give_the_boxes_of_the_reference(count):
    for name, points in clouds(count).items():
        if name != "not finite":
            _, order, *nodes = tensmith.interpret(by_levels(tree_of(count)), {"p": points})
            assert sorted(order) == list(range(count))
            assert_same_bits((*nodes,), tensmith.interpret(tree_of(count), {"p": points})[2:])


@pytest.mark.sampled(1, always=True)
@pytest.mark.parametrize(("element", "dimensions"), [("f32", 3), ("f64", 1)])
def test_a_gpu_builds_the_tree_of_hard_points_by_levels(element, dimensions):
    module, dtype = search(element, dimensions), f"float{element[1:]}"
    program = compiled(module, device="cuda-sim")
    assert not any("buildtree" in launch["kernel"] for launch in program.plan["launches"])
    for count, name in (0, "uniform"), (33, "one point"), (130, "lattice"), (200, "not finite"):
        inputs = {key: clouds(n, dimensions, dtype)[name] for key, n in (("p", count), ("q", 30))}
        assert_same_bits(program.run(inputs), tensmith.interpret(module, inputs), (count, name))


def test_a_host_that_only_repeats_launches_gets_the_levels_too():
    options = Options(machine="sm_80", counts_in_tensors=True)
    program = compile_program(search("f32", 2), options, "cuda-sim")
    assert len(program.executable.loops) == 1 and not needs_new_host(program.executable)
    inputs = {"p": clouds(70, 2)["outliers"], "q": clouds(9, 2)["uniform"]}
    assert_same_bits(program.run(inputs), tensmith.interpret(search("f32", 2), inputs))


def test_a_query_reads_few_of_the_points():
    """Counted on the PTX simulator, which runs the same walk as a CPU."""
    count, body = 4096, "%x, %i = routine.search_tree %a, %b, %c, %d, %q {k = 4}; return %i"
    module = module_of(body, "1x4xi64", **tree_types(count), q="1x3xf32")
    walk = tensmith.compile(module, device="cuda-sim")
    for name, points in clouds(count).items():
        walk(*tensmith.interpret(tree_of(count), {"p": points}), points[-1:])
        assert walk.driver.launches[-1].total.load_requests < points.size / 4, name


def test_the_tree_of_constant_points_is_built_once():
    module, points = search(points=600), clouds(600)["uniform"]
    program = tensmith.compile(module, constants={"p": points}, dims={"Q": 2})
    assert launches(program) == 1
    assert "tree" in program.plan["launches"][0]["kernel"]
    assert_same_bits(
        program(points[:2]), tensmith.interpret(module, {"p": points, "q": points[:2]})
    )


def test_scipy_agrees():
    spatial = pytest.importorskip("scipy.spatial")
    points, queries = clouds(30000)["uniform"], clouds(3000)["uniform"]
    distances, indices = compiled(search("f32", 3, 8), threads=3)(points, queries)
    expected = spatial.cKDTree(points).query(queries, 8)
    np.testing.assert_allclose(distances, expected[0], rtol=3e-7)
    assert (indices == expected[1]).mean() > 0.999  # its distances are f64, so some ties differ


@pytest.mark.parametrize(
    ("attributes", "points", "queries", "cause"),
    [
        ("k = 1", "4x3xf32", "4x2xf32", "the same number of coordinates"),
        ("k = 1", "4xf32", "4x1xf32", "a row of coordinates for each point"),
        ("k = 1", "4x3xi32", "4x3xi32", "it takes floats"),
        ("k = 1", "4x3xf64", "4x3xf32", "nothing promotes"),
        ("k = -1", "4x3xf32", "4x3xf32", "k cannot be negative"),
        ("k = 1, radius = 1.0", "4x3xf32", "4x3xf32", "takes none"),
        ('k = 1, kind = "radius"', "4x3xf32", "4x3xf32", "needs a `radius`"),
        ('k = 1, kind = "radius", radius = nan', "4x3xf32", "4x3xf32", "at least 0"),
    ],
)
def test_refusals(attributes, points, queries, cause):
    body = f"%d, %i = graph.neighbor %p, %q {{{attributes}}}; return %i"
    with pytest.raises(tensmith.CompileError, match=cause):
        module_of(body, "4x1xi64", p=points, q=queries)
