"""graph.for: what it computes, what it copies, and how it stops."""

import json
import pickle
import signal

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from tensmith.audit.check import check
from tensmith.cli import main
from tensmith.options import Options
from tensmith.pipeline import PIPELINE
from tensmith_dialect.text.printer import print_module
from tests.support.state import assert_like_interpreter, module_of, ramp, with_host_loops

ARGUMENTS, RESULTS = "%a: <[N]xf32>, %b: <[N]xf32>, %n: <i64>", "<[N]xf32>, <[N]xf32>"
DONATED = "%a: <[N]xf32> {graph.donate = 0}, %b: <[N]xf32> {graph.donate = 1}, %n: <i64>"
ROLL = '%rolled = graph.pad %x {pads = [1, -1], mode = "wrap"}; '


def loop(body, head="%n iter_args(%x = %a, %y = %b)"):
    return f"%r, %s = graph.for %i to {head} {{ {body} }}; return %r, %s"


# The program, and the launches in a step of its outermost loop.
LOOPS = {
    "leapfrog": (loop(ROLL + "%next = graph.sub %rolled, %y; graph.yield %next, %x"), 1),
    "swap": (loop("graph.yield %y, %x"), 0),
    "same twice": (loop(ROLL + "graph.yield %rolled, %rolled", "3 iter_args(%x = %a, %y = %a)"), 2),
    "outer value": (loop("%next = graph.add %x, %y; graph.yield %next, %a"), 2),
    "step's number": (
        loop("%f = graph.cast %i {to = f32}; %next = graph.add %x, %f; graph.yield %next, %y"),
        1,
    ),
    "fills": (
        loop(
            "%v = graph.dynamic_slice %y, %i {size = 1}; "
            "%next = graph.dynamic_update %x, %v, %i; graph.yield %next, %y"
        ),
        1,
    ),
    "updates an outer value": (
        loop(
            "%v = graph.dynamic_slice %x, 0 {size = 1}; %t = graph.dynamic_update %b, %v, %i; "
            "%next = graph.add %t, %y; graph.yield %t, %next"
        ),
        3,
    ),
    "invariant": (
        loop("%sum = graph.cumsum %b; %next = graph.add %x, %sum; graph.yield %next, %y"),
        1,
    ),
    "nested": (
        loop(
            f"%z = graph.for %j to %i iter_args(%w = %x) {{ {ROLL.replace('%x', '%w')}"
            "%t = graph.add %rolled, %y; graph.yield %t }; graph.yield %y, %z"
        ),
        1,
    ),
    "one after another": (
        f"%c = graph.for %k to 2 iter_args(%x = %a) {{ {ROLL} graph.yield %rolled }}; "
        + loop(ROLL + "graph.yield %rolled, %y", "%n iter_args(%x = %c, %y = %c)"),
        1,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize(
    ("arguments", "device"),
    [(ARGUMENTS, "cpu"), (DONATED, "cpu"), (DONATED, "cuda-sim")],
    ids=["cpu", "donated", "cuda-sim"],
)
def test_a_loop_means_what_the_interpreter_says(name, arguments, device):
    body, launches = LOOPS[name]
    module = module_of(arguments, RESULTS, body)
    program = tensmith.compile(with_host_loops(module), device=device)
    for each in program, tensmith.compile(module, device=device):
        for steps in -1, 0, 1, 2, 5:
            assert_like_interpreter(module, each, ramp(37), -3 * ramp(37), steps)
    assert len(program.plan["loops"][0]["launches"]) == launches


NESTED = module_of(DONATED, RESULTS, LOOPS["nested"][0])


def test_both_forms_print_and_parse():
    assert "graph.for %j to %i iter_args(%w = %x) {" in str(NESTED)
    assert str(tensmith.parse(str(NESTED))) == str(NESTED)
    assert str(tensmith.parse(print_module(NESTED, generic=True))) == str(NESTED)


def test_the_text_after_each_pass_means_the_same():
    current, given = NESTED, {"a": ramp(5), "b": -ramp(5), "n": 4}
    expected = tensmith.interpret(NESTED, {name: np.array(x) for name, x in given.items()})
    for step in PIPELINE:
        current = tensmith.parse(str(tensmith.run_passes(current, step.transform.name)))
        arrays = {name: np.array(x) for name, x in given.items()}
        if "loop.launch" in str(current):
            results = tensmith.compile(current).run(arrays)
        else:
            results = tensmith.interpret(current, arrays)
        np.testing.assert_array_equal(results, expected)


RECURRENT = tensmith.parse("""
func.func @cell(%h: tensor<[B]x24xf32>) -> tensor<[B]x24xf32> {
  %w = graph.parameter {name = "w"} : tensor<24x24xf32>
  %p = graph.matmul %h, %w
  %y = graph.tanh %p
  return %y
}
func.func @main(%h0: tensor<[B]x24xf32>, %xs: tensor<[T]x[B]x24xf32>) -> tensor<[B]x24xf32> {
  %steps = graph.size {of = "T"}
  %last = graph.for %t to %steps iter_args(%h = %h0) {
    %x = graph.gather %xs, %t
    %sum = graph.add %h, %x
    %next = func.call @cell(%sum) {prefix = "cell."}
    graph.yield %next
  }
  return %last
}""")


def test_weights_in_a_loop_are_packed_once_and_its_nodes_are_checked():
    rng = np.random.default_rng(0)
    w, h, xs = (rng.standard_normal(s, np.float32) / 4 for s in [(24, 24), (3, 24), (4, 3, 24)])
    program, expected = tensmith.compile(RECURRENT, constants={"cell.w": w}), h
    for x in xs:
        expected = np.tanh((expected + x) @ w)
    np.testing.assert_allclose(program(h, xs), expected, atol=1e-5)
    (matmul,) = (node["id"] for node in program.plan["nodes"] if node["op"] == "graph.matmul")
    assert matmul in program.plan["once"]
    options = Options("default", None, {}, {"cell.w": w})
    report = check(RECURRENT, options, "cpu", {"h0": h, "xs": xs})
    assert report.failure is None and "graph.matmul" in {x.op.name for x in report.nodes}


def test_a_saved_program_keeps_its_loops():
    program = pickle.loads(pickle.dumps(tensmith.compile(NESTED)))
    assert_like_interpreter(NESTED, program, ramp(9), -ramp(9), 4)


def test_the_commands_see_inside(tmp_path, monkeypatch):
    monkeypatch.setattr("tensmith.cli.roofline.machine_peaks", lambda threads: None)  # slow to find
    (path := tmp_path / "f.mlir").write_text(str(NESTED))
    np.save(tmp_path / "n.npy", 5)

    def output(command, *flags):
        result = CliRunner().invoke(main, [command, str(path), *flags], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "rotating buffers" in output("plan") and '[label="w"' in output("plan", "--dot")
    assert "pad" in output("check")
    timed = output("bench", "--json", "--seconds=0", f"--input=n={tmp_path / 'n.npy'}")
    assert {launch["runs"] for launch in json.loads(timed)["launches"]} == {1, 10}


CALLEES = """
func.func @take(%x: tensor<3xf32>, %at: tensor<i64>) -> tensor<f32> {
  %y = graph.gather %x, %at
  return %y
}
func.func @pass_on(%x: tensor<3xf32>, %steps: tensor<i64>) -> tensor<f32> {
  %y = func.call @take(%x, %steps)
  return %y
}
func.func @long(%x: tensor<[N]xf32>) -> tensor<[N]xf32> {
  graph.require {left = "N", relation = "ge", right = 4}
  return %x
}
"""
LISTED = (
    "%list = graph.reshape %at {shape = [1]}; %one = graph.slice %a {starts = [0], ends = [1]}; "
)
INVARIANT_INDICES = {
    "gather": "%v = graph.gather %a, %at",
    "of a carried tensor": "%v = graph.gather %x, %at",
    "a literal": "%v = graph.gather %a, 7",
    "a size": '%p = graph.size {of = "P"}; %v = graph.dynamic_slice %a, %p {size = 1}',
    "tuples": LISTED + "%v = graph.gather_nd %a, %list",
    "scatter": LISTED + "%v = graph.scatter_elements %a, %list, %one",
    "update": LISTED + "%v = graph.dynamic_update %x, %one, %at",
    "in a call": "%v = func.call @pass_on(%a, %at)",
    "in an inner loop": "%v = graph.for %j to 8 iter_args(%w = %a) { %t = graph.gather %a, %j; "
    "%u = graph.add %w, %t; graph.yield %u }",
    "once a view is fused": LISTED + "%now = graph.reshape %i {shape = [1]}; "
    "%both = graph.concat %now, %list {axis = 0}; "
    "%k = graph.slice %both {starts = [1], ends = [2]}; %v = graph.gather %a, %k",
}


@pytest.mark.parametrize("name", INVARIANT_INDICES)
def test_a_bad_index_raises_only_if_there_is_a_step(name):
    body = f"{INVARIANT_INDICES[name]}; %next = graph.add %x, %v; graph.yield %next"
    module = tensmith.parse(
        CALLEES
        + "func.func @main(%a: tensor<3xf32>, %n: tensor<i64>, "
        '%at: tensor<i64> {graph.size = "P"}) -> tensor<3xf32> {\n'
        f"%r = graph.for %i to %n iter_args(%x = %a) {{ {body} }}; return %r }}".replace(";", "\n")
    )
    program = tensmith.compile(module)
    for steps in -1, 0:
        assert_like_interpreter(module, program, ramp(3), steps, 2**40)
    if name not in ("a literal", "in an inner loop"):
        assert_like_interpreter(module, program, ramp(3), 2, 1)
    with pytest.raises(tensmith.InputError, match="out of range"):
        program(ramp(3), 1, 2**40)


def test_a_callees_conditions_hold_even_without_a_step():
    body = "%y = func.call @long(%x)\ngraph.yield %y"
    module = tensmith.parse(
        CALLEES + "func.func @main(%a: tensor<[N]xf32>) -> tensor<[N]xf32> {\n"
        f"%r = graph.for %i to 0 iter_args(%x = %a) {{ {body} }}\nreturn %r }}"
    )
    for run in tensmith.compile(module), lambda a: tensmith.interpret(module, {"a": a}):
        with pytest.raises(tensmith.InputError, match="N >= 4"):
            run(ramp(3))


def test_a_fault_ends_a_loop(device):
    program = tensmith.compile(module_of(ARGUMENTS, RESULTS, LOOPS["fills"][0]), device=device)
    with pytest.raises(tensmith.InputError, match="out of range"):
        program(ramp(3), ramp(3), 2**62)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (loop("graph.yield %x"), "carries 2 tensors, but yields 1"),
        (loop("graph.yield %x, %i"), "cannot become a tensor<i64>"),
        (
            loop("%u = graph.pad %x {pads = [0, 1]}; graph.yield %u, %y"),
            "cannot become",
        ),
        (loop("%t = graph.neg %x"), "must end in graph.yield"),
        (
            loop("graph.yield %x, %y", "%a iter_args(%x = %a, %y = %b)"),
            "steps must be a tensor<i64>",
        ),
        (loop("graph.yield %x, %y").replace("return %r", "return %x"), "%x is not defined"),
        ("graph.yield %a; return %a, %b", "cannot stand here"),
        ("%t, %x = flow.begin %n, %a; return %x, %b", "needs one flow.end"),
        ("%t, %x = flow.begin %n, %a; %y = flow.end %t, %x; return %x, %y", "loop that has ended"),
    ],
)
def test_a_wrong_loop_is_refused(body, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        module_of(ARGUMENTS, RESULTS, body)


@pytest.fixture
def ctrl_c():
    """Python's own handler of SIGINT, on a timer."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("name", ["swap", "leapfrog"])
def test_ctrl_c_stops_a_loop_that_would_never_end(name, ctrl_c):
    module = module_of(ARGUMENTS, RESULTS, LOOPS[name][0])
    program = tensmith.compile(module)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c(0.01)
        program(ramp(100_000), ramp(100_000), 2**62)
    assert_like_interpreter(module, program, ramp(9), -ramp(9), 3)


def test_ctrl_c_stops_a_long_run_of_launches_before_its_last(ctrl_c):
    products = "".join(f"%x{n + 1} = graph.matmul %x{n}, %x0; " for n in range(100))
    square = "<[N]x[N]xf32>"
    arguments = f"%x0: {square}, %y: {square} {{graph.donate = 0}}"
    program = tensmith.compile(module_of(arguments, square, products + "return %x100"), threads=1)
    x, y = np.eye(1536, dtype=np.float32), np.zeros((1536, 1536), np.float32)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c(0.01)
        program(x, y)
    assert not y.any()
    assert program(x[:2, :2], y[:2, :2].copy()).tolist() == [[1, 0], [0, 1]]


def test_a_loop_keeps_its_region_through_every_pass():
    current = NESTED
    for step in PIPELINE:
        current = tensmith.run_passes(current, step.transform.name)
        (outer,) = (op for op in current.entry.body.ops if op.is_control_flow)
        assert sum(op.is_control_flow for op in outer.regions[0].ops) == 1
    assert "loop.launch" in {op.name for op in outer.regions[0].walk()}


def test_a_users_rule_sees_inside_loops():
    def subtract(b, op, operands):
        return b.graph("sub", *operands) if op.name == "graph.add" else None

    given = {"a": ramp(5), "b": 3 * ramp(5), "n": 4}
    expected = module_of(ARGUMENTS, RESULTS, LOOPS["nested"][0].replace("graph.add", "graph.sub"))
    rewritten = tensmith.rewrite_graphs(module_of(ARGUMENTS, RESULTS, LOOPS["nested"][0]), subtract)
    np.testing.assert_array_equal(*(tensmith.interpret(x, given) for x in (rewritten, expected)))


def test_a_users_rule_may_build_every_op_again():
    def again(b, op, operands):
        types = [result.type for result in op.results]
        return b.create(op.name, operands, op.attributes, types, op.regions).results

    rebuilt = tensmith.rewrite_graphs(NESTED, again)
    assert_like_interpreter(NESTED, tensmith.compile(rebuilt), ramp(9), -ramp(9), 4)


def test_a_loop_that_runs_once_may_give_its_step():
    module = tensmith.parse("""
    func.func @last() -> tensor<i64> {
      %zero = graph.constant dense<0> : tensor<i64>
      %r = graph.for %i to 8 iter_args(%x = %zero) { graph.yield %i }
      return %r
    }
    func.func @main(%x: tensor<i64>) -> tensor<i64> {
      %r = func.call @last() {once = true}
      %y = graph.add %x, %r
      return %y
    }""")
    assert tensmith.compile(module)(1) == 8


def test_loops_that_share_a_weight_share_its_packing():
    step = "{ %p = graph.matmul %h, %w; graph.yield %p }; "
    module = module_of(
        "%x: <4x32xf32>, %w: <32x32xf32>, %n: <i64>",
        "<4x32xf32>",
        f"%y = graph.for %i to %n iter_args(%h = %x) {step}"
        f"%z = graph.for %i to %n iter_args(%h = %y) {step}%r = graph.matmul %z, %w; return %r",
    )
    constants = {"w": np.roll(np.eye(32, dtype=np.float32), 1, 0)}
    program = tensmith.compile(module, constants=constants)
    np.testing.assert_array_equal(program(ramp(4, 32), 2), np.roll(ramp(4, 32), -5, 1))
    assert sum(constant.size >= 32 * 32 for constant in program.executable.constants) == 1


def test_an_inner_loop_that_no_step_changes_is_not_run_for_no_steps():
    inner = f"%c = graph.for %j to {2**62} iter_args(%x = %a) {{ {ROLL} graph.yield %rolled }}; "
    body = loop(inner + "graph.yield %c, %v", "%n iter_args(%u = %a, %v = %b)")
    module = module_of(ARGUMENTS, RESULTS, body)
    assert_like_interpreter(module, tensmith.compile(module), ramp(3), -ramp(3), 0)


def test_the_first_releases_flat_loops_are_read_as_regions():
    flat = (
        "%step, %x = flow.begin %n, %a; %once = graph.neg %b; %next = graph.add %x, %once; "
        "%r = flow.end %step, %next; %s = graph.for %i to 2 iter_args(%y = %b) { "
        "%sum = graph.add %y, %r; graph.yield %sum }; return %s, %once"
    )
    module = module_of(ARGUMENTS, RESULTS, flat)
    assert "flow." not in str(module)
    s, once = tensmith.compile(module)(ramp(3), ramp(3), 4)
    assert s.tolist() == [-5, -10, -15] and once.tolist() == [-1, -2, -3]
