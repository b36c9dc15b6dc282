"""The compiler's work grows in step with the program. Work is counted in Python's calls."""

import cProfile
import json
import pickle
from itertools import pairwise

import numpy as np
import pytest

import tensmith
from tensmith.backends.cuda.bundle import write_bundle
from tensmith.driver import lower_module
from tensmith.memory.workspace import workspace_layout
from tensmith.options import Options
from tensmith_dialect import sizes

RANDOM = np.random.default_rng(0)


def function(arguments, lines, results):
    """`arguments` and `results` map names to types."""
    header = ", ".join(f"%{name}: {type}" for name, type in arguments.items())
    returned = ", ".join(f"%{name}" for name in results)
    body = "\n".join([*lines, f"return {returned}"])
    return tensmith.parse(
        f"func.func @main({header}) -> ({', '.join(results.values())}) {{{body}}}"
    )


def calls(work, *arguments):
    with cProfile.Profile(builtins=False) as profile:
        work(*arguments)
    return sum(entry.callcount for entry in profile.getstats())


def sum_of_unnamed(order):
    lines = [f"%s{n} = graph.add %x{a}, %x{b}" for n, (a, b) in enumerate(pairwise(order))]
    arguments = {f"x{n}": "tensor<?xf32>" for n in sorted(order)}
    return function(arguments, lines, {"s0": "tensor<?xf32>"})


@pytest.mark.parametrize("step", [1, -1])
def test_binding_unnamed_sizes(step):
    def bind(module):
        bound = tensmith.run_passes(module, "bind").entry
        assert len({argument.type for argument in bound.arguments}) == 1

    few, many = (calls(bind, sum_of_unnamed(range(n)[::step])) for n in (100, 400))
    assert many < 5 * few


def test_binding_sizes_that_each_follow_from_the_next():
    def work(count):
        arguments = {f"x{n}": f"tensor<[N{n}]xf32>" for n in range(count + 1)}
        lines = [
            f"%p{n} = graph.concat %x{n + 1}, %x{n + 1} {{axis = 0}}\n"
            f"%q{n} = graph.concat %x{n}, %x{count} {{axis = 0}}\n"
            f"%s{n} = graph.add %p{n}, %q{n}"
            for n in range(count - 1)
        ]
        module = function(arguments, lines, {"x0": "tensor<[N0]xf32>"})
        dims = {f"N{count}": 3, f"N{count - 1}": 4}

        def bind():
            bound = tensmith.run_passes(module, "bind", dims=dims).entry
            assert bound.arguments[0].tensor.shape == (3 + 2 ** (count - 1),)

        return calls(bind)

    assert work(60) < 5 * work(15)


def kernels_of(module):
    return [f for f in lower_module(module, Options()).functions.values() if f.is_kernel]


def depth(size):
    inner = (atom for atom in sizes.atoms(size) if isinstance(atom, sizes.Call))
    return max((1 + max(depth(atom.left), depth(atom.right)) for atom in inner), default=0)


def copies(count, live_together):
    """Each input has a size of its own, and passes through the workspace."""
    types = [f"tensor<[N{n}]xi8>" for n in range(count)]
    stores = [f"%s{n} = graph.materialize %x{n}" for n in range(count)]
    loads = [f"%y{n} = graph.materialize %s{n}" for n in range(count)]
    lines = [*stores, *loads] if live_together else map("\n".join, zip(stores, loads, strict=True))
    return function(named("x", types), lines, named("y", types))


def named(stem, types):
    return {f"{stem}{n}": type for n, type in enumerate(types)}


def test_a_slot_with_many_tenants_has_a_shallow_size():
    program = pickle.loads(pickle.dumps(tensmith.compile(copies(40, live_together=False))))
    assert depth(program.executable.workspace_bytes) < 10
    for longest in (0, 17, 39):
        given = [RANDOM.integers(9, size=999 if n == longest else n, dtype="b") for n in range(40)]
        bound = program.executable.signature.bind(given)
        assert sizes.evaluate(program.executable.workspace_bytes, bound) == 1024
        assert all(map(np.array_equal, program(*given), given))


def test_many_slots_have_short_offsets():
    offsets, end = workspace_layout(lower_module(copies(60, live_together=True), Options()).entry)
    assert max(len(sizes.terms(offset)) for offset in offsets.values()) < 20
    bound = {f"N{n}": 64 * n for n in range(60)}
    starts = [sizes.evaluate(offset, bound) for offset in (*offsets.values(), end)]
    assert starts == np.cumsum([0, *bound.values()]).tolist()


def ragged_concat(count, part="tensor<2x[N{}]xf32>", then="neg %all"):
    """Along the last axis."""
    arguments = named("x", [part.format(n) for n in range(count)])
    length = "+".join(part.format(n).split("[")[1].split("]")[0] for n in range(count))
    lines = [f"%all = graph.concat %{', %'.join(arguments)} {{axis = -1}}", f"%y = graph.{then}"]
    return function(arguments, lines, {"y": f"tensor<2x[{length}]xf32>"})


@pytest.mark.parametrize("part", ["tensor<2x[N{}]xf32>", "tensor<2x[2*N{}+1]xf32>"])
def test_a_kernel_is_not_passed_every_length_of_a_concat(part):
    kernels = kernels_of(ragged_concat(37, part, "softmax %all"))
    assert max(len(kernel.attributes["loop.sizes"]) for kernel in kernels) <= 17


def test_a_concat_that_is_written_pairwise_is_cut_too():
    count = 40
    lines = ["%c0 = graph.neg %x0"]
    for n in range(1, count):
        lines += [f"%c{n} = graph.concat %c{n - 1}, %x{n} {{axis = 0}}"]
    lines += [f"%y = graph.neg %c{count - 1}"]
    module = function(named("x", ["tensor<3xf32>"] * count), lines, {"y": "tensor<120xf32>"})
    program, given = tensmith.compile(module), RANDOM.random((count, 3), "f")
    assert max(len(launch.buffers) for launch in program.executable.launches) <= 20
    expected = tensmith.interpret(module, {f"x{n}": x for n, x in enumerate(given)})
    np.testing.assert_array_equal(program(*given), expected)


@pytest.mark.parametrize("then", ["neg %all", "softmax %all", 'scan %all {kind = "max", axis = 1}'])
def test_kernels_with_derived_sizes(device, then, tmp_path):
    module = ragged_concat(15, then=then)
    lowered = str(tensmith.run_passes(module, "split-concats{max-parts=5}"))
    program = pickle.loads(pickle.dumps(tensmith.compile(tensmith.parse(lowered), device=device)))
    # A GPU is also passed a reciprocal, and whether 32 bits are enough.
    assert len(program.executable.launches[-1].sizes) < 5 + 2 * (device != "cpu")
    for longest in (1, 2, 20):
        given = {f"x{n}": RANDOM.random((2, RANDOM.integers(longest)), "f") for n in range(15)}
        np.testing.assert_allclose(program(**given), tensmith.interpret(module, given), rtol=1e-5)
    if device != "cpu":
        write_bundle(program.executable, tmp_path)
        assert "length" not in (tmp_path / "launch.json").read_text()
    assert "length" not in json.dumps(program.plan["launches"])


def test_derived_sizes_are_read_back_from_text():
    split = tensmith.run_passes(ragged_concat(10), "split-concats{max-parts=5}")
    text = str(lower_module(split, Options()))
    assert "loop.derived" in text
    given = [RANDOM.random((2, n), "f") for n in range(10)]
    result = tensmith.compile(tensmith.parse(text))(*given)
    np.testing.assert_array_equal(result, -np.concatenate(given, 1))
    with pytest.raises(tensmith.CompileError, match="takes"):
        tensmith.parse(text.replace('length = "N0+', 'length = "2*N0+'))


def experts(count, order):
    """The sum of gates[:, n] * (x @ w_n). `order` groups the steps that stand together."""
    steps = {
        "m": "%m{0} = graph.matmul %x, %w{0}",
        "g": "%g{0} = graph.slice %gates {{starts = [{0}], ends = [{1}], axes = [1]}}",
        "p": "%p{0} = graph.mul %g{0}, %m{0}",
        "s": "%s{1} = graph.add %s{0}, %p{0}",
    }
    lines = [steps[x].format(n, n + 1) for run in order.split() for n in range(count) for x in run]
    rows, weights = "tensor<[T]x8xf32>", named("w", ["tensor<8x8xf32>"] * count)
    arguments = {"x": rows, "s0": rows, "gates": f"tensor<[T]x{count}xf32>", **weights}
    return function(arguments, lines, {f"s{count}": rows})


@pytest.mark.parametrize("order", ["mgps", "m gp s", "g mps", "g m p s"])
def test_a_full_kernel_leaves_no_term_of_a_sum_behind(order):
    module = experts(40, order)
    fused = tensmith.run_passes(module, "fuse{max-cycles=30}")
    assert sum(op.name == "kernel.compute" for op in fused.entry.body.ops) <= 40 + 3
    assert len(kernels_of(fused)) <= 7
    given = {
        x.name: RANDOM.random(x.tensor.concrete_shape({"T": 3}), "f")
        for x in module.entry.arguments
    }
    expected = tensmith.interpret(module, given)
    np.testing.assert_allclose(tensmith.compile(fused)(**given), expected, rtol=1e-5)


@pytest.mark.parametrize("rows", ["1000000000", "[N]"])
@pytest.mark.parametrize(
    "op", ["softmax %x", "layer_norm %x", 'scan %x {kind = "sum", axis = 1}', "matmul %x, %w"]
)
def test_no_task_runs_for_an_empty_result(device, rows, op):
    type = f"tensor<{rows}x[M]xf32>"
    module = function({"x": type, "w": "tensor<[M]x[M]xf32>"}, [f"%y = graph.{op}"], {"y": type})
    program = tensmith.compile(module, device=device)
    launches = program.executable.launches
    assert not any(sizes.evaluate(x.tasks, {"N": 10**9, "M": 0, "$workers": 2}) for x in launches)
    assert program(np.empty((10**9, 0), "f"), np.empty((0, 0), "f")).shape == (10**9, 0)


def test_a_sum_over_an_empty_axis_writes_its_zeros(device):
    lines = ["%p = graph.softmax %x", '%y = graph.reduce %p {kind = "sum", axes = [1]}']
    module = function({"x": "tensor<[N]x[M]xf32>"}, lines, {"y": "tensor<[N]x1xf32>"})
    program = tensmith.compile(module, device=device)
    np.testing.assert_allclose(program(np.ones((70, 2), "f")), 1)
    np.testing.assert_array_equal(program(np.empty((70, 0), "f")), np.zeros((70, 1)))
