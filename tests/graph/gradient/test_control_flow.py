"""Branches, calls and every kind of loop, and the memory that loops take."""

import numpy as np
import pytest

import tensmith
from tensmith import grad
from tests.support.gradients import assert_close, differences

X = np.array([0.3, -0.8, 1.1, 0.6])
STEP = "%s = graph.sin %u\n %v = graph.mul %s, %x"
TIMED = "%t = graph.cast %i {to = f64}\n %a = graph.add %u, %t\n %s = graph.sin %a\n"
BODIES = {
    "a given count": f"%y = graph.for %i to %n iter_args(%u = %x) {{ {STEP}\n graph.yield %v }}",
    "bounds and a step": f"""
      %y = graph.for %i = %n to -3 step -2 iter_args(%u = %x) {{
        {TIMED} %v = graph.mul %s, %x
        graph.yield %v
      }}""",
    "a step that is a size": """
      %y = graph.repeat {index = "I", steps = "N"} iter_args(%u = %x) {
        %head = graph.slice %u {starts = [0], ends = ["I+1"]}
        %e = graph.sin %head
        %all = graph.reduce_prod %e
        %v = graph.add %all, %x
        graph.yield %v
      }""",
    "nested": f"""
      %y = graph.for %j to %n iter_args(%w = %x) {{
        %z = graph.for %i to %j iter_args(%u = %w) {{
          {TIMED} %v = graph.mul %s, %w
          graph.yield %v
        }}
        %next = graph.add %z, %x
        graph.yield %next
      }}""",
    "swapped, overwritten and unread": f"""
      %p, %y, %q, %r = graph.for %i to %n iter_args(%u = %x, %b = %x, %c = %x, %d = %x) {{
        {STEP}
        graph.yield %b, %v, %x, %s
      }}""",
    "while": """
      %y = graph.while iter_args(%u = %x) {
        %v = graph.mul %u, %u
        %top = graph.reduce_min %v {keepdims = false}
        %again = graph.greater %top, 0.001
        graph.condition %again
      } do {
        %w = graph.mul %v, %x
        graph.yield %w
      }""",
    "a tensor that grows": f"""
      %y = graph.for %i to %n iter_args(%w: tensor<[K]xf64> = %x) {{
        %u = graph.reduce_mean %w
        {STEP}
        %longer = graph.concat %v, %w {{axis = 0}}
        graph.yield %longer
      }}""",
    "sides of two sizes": """
      %many = graph.greater %n, 3
      %y = graph.if %many {
        %a = graph.concat %x, %x {axis = 0}
        %b = func.call @cube(%a)
        graph.yield %b
      } else {
        %c = func.call @cube(%x)
        graph.yield %c
      } : tensor<[K]xf64>""",
    "a branch in a loop": f"""
      %y = graph.for %i to %n iter_args(%u = %x) {{
        %late = graph.greater %i, 1
        %z = graph.if %late {{ {STEP}\n graph.yield %v }} else {{ graph.yield %x }}
        graph.yield %z
      }}""",
}


def module_with(body):
    return tensmith.parse(f"""
    func.func @cube(%x: tensor<[M]xf64>) -> tensor<[M]xf64> {{
      %y = graph.pow %x, 3.0
      return %y
    }}
    func.func @main(%x: tensor<[N]xf64>, %n: tensor<i64>) -> tensor<1xf64> {{
      {body}
      %wave = graph.cos %y
      %loss = graph.reduce_sum %wave
      return %loss
    }}""")


def squared_gradient(module):
    """A function of the gradient, whose own is a second derivative."""
    b, function = tensmith.Builder(), (slope := grad(module)).entry
    b.create("func.return", [b.graph("reduce", function.results[0], kind="l2")])
    return slope.with_functions(function.with_ops([*function.body.ops[:-1], *b.ops]))


def assert_slopes(module, run, counts):
    for n in counts:
        expected = differences(lambda x, n=n: tensmith.interpret(module, {"x": x, "n": n}), X)
        assert_close(run({"x": X, "n": n}), expected)


@pytest.mark.parametrize("name", BODIES)
def test_the_gradient_prints_parses_and_is_right(name):
    slope = tensmith.parse(str(grad(module := module_with(BODIES[name]))))
    assert_slopes(module, lambda given: tensmith.interpret(slope, given), [-1, 1, 5])


@pytest.mark.sampled(1, 9)
@pytest.mark.parametrize("name", BODIES)
def test_compiled(name):
    module = module_with(BODIES[name])
    assert_slopes(module, tensmith.compile(grad(module)).run, [0, 1, 5])


@pytest.mark.sampled(2, 9, always=True)
@pytest.mark.parametrize("name", BODIES)
def test_second_derivatives(name):
    slope = grad(module := squared_gradient(module_with(BODIES[name])))
    assert_slopes(module, lambda given: tensmith.interpret(slope, given), [4])


def test_a_side_that_is_not_taken_does_not_run():
    def loss(x, i):
        return tensmith.cond(i < 4, lambda: x[i] ** 2, lambda: x.sum())

    slope = grad(loss)
    assert [slope(X, np.array([i])[0]).tolist() for i in (1, 99)] == [[0, -1.6, 0, 0], [1] * 4]


def swing(x, steps):
    return tensmith.fori_loop(0, steps, lambda i, u: u + np.sin(np.roll(u, 1)) / 100, x).sum()


def test_memory_grows_as_the_square_root_of_a_fixed_count():
    x = np.ones(1000, "f")
    for steps in 100, 10000:
        program = tensmith.compile(tensmith.trace(grad(swing), x, steps))
        assert program.executable.workspace_bytes <= (2 * steps**0.5 + 8) * x.nbytes * 1.05


def test_and_of_one_that_only_the_run_knows():
    """On the simulator, since the census counts what a device's call allocates as it runs."""
    x, steps = np.ones(256, "f"), 100
    module = tensmith.trace(grad(swing), x, tensmith.tensor_type([], "i64"))
    program = tensmith.compile(module, device="cuda-sim")
    before = tensmith.allocation_census(reset_peaks=True)["device"].live
    program(x, steps)
    used = tensmith.allocation_census()["device"].peak - before
    assert 2 * steps**0.5 * x.nbytes < used <= (3 * steps**0.5 + 12) * x.nbytes


def test_a_linear_loop_keeps_nothing():
    def loss(x):
        return tensmith.fori_loop(0, 10000, lambda i, u: (u + np.roll(u, 1)) / 2, x)[0]

    program = tensmith.compile(tensmith.trace(grad(loss), x := np.ones(1000, "f")))
    assert program.executable.workspace_bytes <= 5 * x.nbytes


def by_scan(x):
    return (tensmith.scan(lambda h, row: (h := np.tanh(h + row), h), x[0], x)[1] ** 2).sum()


def by_rows(x):
    def step(i, u):
        u[i] = np.tanh(u[i - 1] * x.T[:, i])
        return u

    return (tensmith.fori_loop(1, len(x), step, x) ** 2).sum()


@pytest.mark.parametrize("loss", [by_scan, by_rows])
def test_a_step_that_touches_rows_goes_back_through_just_those_rows(loss):
    x = np.random.default_rng(0).normal(size=(4000, 8))
    module = tensmith.trace(grad(loss), x)
    loops = [op.regions[0].ops for op in module.entry.ops if op.name == "graph.for"]
    steps = [op for ops in loops if all(not op.regions for op in ops) for op in ops]
    whole = {op.name for op in steps for y in op.results if y.tensor.count >= len(x)}
    assert whole == {"graph.dynamic_update"}
    program = tensmith.compile(module)
    assert program.executable.workspace_bytes <= 10 * x.nbytes
    nudge = 1e-6 * np.random.default_rng(1).normal(size=x.shape)
    assert_close((program(x) * nudge).sum() * 2e6, (loss(x + nudge) - loss(x - nudge)) * 1e6, 1e-5)
