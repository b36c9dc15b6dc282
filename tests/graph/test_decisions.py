"""graph.while, graph.if and sizes from data, wherever a program can run."""

import pickle
import signal

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith.pipeline import PIPELINE
from tensmith.tune.peaks import Peaks
from tensmith_dialect.text.printer import print_module
from tests.support.command import tensmith_
from tests.support.decisions import DECISIONS, VECTOR, Decision, calls
from tests.support.fences import FencedProgram, fenced_scratch


def assert_means(decision, run):
    for x, n in calls():
        got, expected = run(x.copy(), n), decision.meaning(x, n)
        for a, b in zip(
            *(r if isinstance(r, tuple) else [r] for r in (got, expected)), strict=True
        ):
            np.testing.assert_array_equal(a, b, strict=True)


def interpreted(module):
    return lambda x, n: tensmith.interpret(module, {"x": x, "n": n})


each = pytest.mark.parametrize("decision", DECISIONS.values(), ids=DECISIONS)


@each
def test_the_interpreter_and_both_printed_forms(decision):
    module = decision.module()
    assert_means(decision, interpreted(module))
    assert str(tensmith.parse(str(module))) == str(module)
    assert str(tensmith.parse(print_module(module, generic=True))) == str(module)


@each
def test_a_pickled_program(decision, device):
    program = tensmith.compile(decision.module(), device=device)
    assert_means(decision, pickle.loads(pickle.dumps(program)))


@each
def test_a_saved_program_with_a_donation(decision, tmp_path):
    donate = decision.results.startswith(VECTOR)
    tensmith.compile(decision.module(donate)).save(tmp_path / "p.tsm")
    assert_means(decision, tensmith_runtime.load(tmp_path / "p.tsm"))


@each
def test_no_memory_outside_a_tensor_is_touched(decision):
    with fenced_scratch(at_end=True):
        executable = tensmith.compile(decision.module()).executable
    assert_means(decision, FencedProgram(executable, 2, at_end=True))


@each
@pytest.mark.sampled(4)
def test_the_text_after_each_pass_means_the_same(decision):
    module, seen = decision.module(), set()
    for step in PIPELINE:
        module = tensmith.parse(text := str(tensmith.run_passes(module, step.transform.name)))
        if text not in seen and "loop.launch" not in text:
            assert_means(decision, interpreted(module))
        seen.add(text)
    assert_means(decision, tensmith.compile(module))


@each
@pytest.mark.sampled(4)
def test_fixed_sizes(decision):
    program, x = tensmith.compile(decision.module(), dims={"N": 7}), np.arange(7, dtype="f") + 1
    np.testing.assert_equal(program(x, 3), decision.meaning(x, np.array(3)))


def runners(module, device):
    return interpreted(module), tensmith.compile(module, device=device)


@pytest.mark.parametrize(
    ("name", "n", "cause"),
    [
        ("a size from a scalar", -2, "a size cannot be negative: K >= 0 fails for K = -2"),
        ("a size from a scalar", 9, "must lie inside its axis: N >= K fails for K = 9, N = 7"),
        ("growing", 9, "out of range"),
        ("an index that only one branch may use", -3, "out of range"),
    ],
)
def test_a_failure_on_the_way_names_its_line(name, n, cause, device):
    for run in runners(DECISIONS[name].module(), device):
        with pytest.raises(tensmith.InputError, match=rf"<string>:\d+:\d+: .*{cause}"):
            run(np.ones(7, "f"), np.array(n))
        assert_means(DECISIONS[name], run)


RESHAPING = Decision(
    "tensor<f32>",
    """%wanted = graph.greater %n, 0
    %z = graph.if %wanted {
      %rows = graph.reshape %x {shape = [2, 3]}
      %a = graph.reduce_sum %rows {keepdims = false}
      graph.yield %a
    } else {
      %b = graph.reduce_max %x {keepdims = false}
      graph.yield %b
    }
    return %z""",
    None,
)


@pytest.mark.parametrize("dims", [{}, {"N": 7}])
def test_only_the_branch_that_is_taken_constrains_sizes(dims, device):
    program = tensmith.compile(RESHAPING.module(), dims=dims, device=device)
    assert program(np.arange(7, dtype="f"), 0) == 6
    with pytest.raises(tensmith.InputError, match=r"<string>:5:.*N = 7"):
        program(np.arange(7, dtype="f"), 1)


def test_a_call_that_cannot_run_fails_only_its_branch():
    callee = """func.func @sixth(%v: tensor<[L]xf32>) -> tensor<f32> {
      %rows = graph.reshape %v {shape = [2, 3]}
      %a = graph.reduce_sum %rows {keepdims = false}
      return %a
    }"""
    body = """%wanted = graph.greater %n, 0
    %z = graph.if %wanted {
      %five = graph.constant dense<1.0> : tensor<5xf32>
      %a = func.call @sixth(%five)
      graph.yield %a
    } else {
      %b = func.call @sixth(%x)
      graph.yield %b
    }
    return %z"""
    for run in runners(Decision("tensor<f32>", body, None, callee).module(), "cpu"):
        assert run(np.ones(6, "f"), np.array(0)) == 6
        with pytest.raises(tensmith.InputError, match="L = 5"):
            run(np.ones(6, "f"), np.array(1))


def test_a_branch_that_is_not_taken_needs_no_memory():
    body = """%wanted = graph.greater %n, 0
    %z = graph.if %wanted {
      %square = graph.broadcast %x {shape = ["N", "N", "N"]}
      %sums = graph.cumsum %square {axis = 2}
      %a = graph.reduce_max %sums {keepdims = false}
      graph.yield %a
    } else {
      %b = graph.reduce_max %x {keepdims = false}
      graph.yield %b
    }
    return %z"""
    program = tensmith.compile(Decision("tensor<f32>", body, None).module())
    assert program(np.ones(3_000_000, "f"), 0) == 1
    for length in 100_000, 3_000_000:
        with pytest.raises(tensmith.ResourceError, match=f"N = {length}"):
            program(np.ones(length, "f"), 1)
    assert program(np.ones(5, "f"), 1) == 5


def test_a_conditional_update_copies_nothing_in_a_step():
    plan = tensmith.compile(DECISIONS["conditional updates"].module(donate=True)).plan
    assert not any(launch["copy"] for launch in plan["launches"])


def test_a_straight_line_has_no_instructions():
    module = Decision(VECTOR, "%y = graph.cumsum %x\nreturn %y", None).module()
    assert tensmith.compile(module).executable.instructions == ()


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_an_open_result_is_described_and_copied_to_out(device):
    program = tensmith.compile(DECISIONS["growing"].module(), device=device)
    assert program.outputs[0].shape == ("K",)
    inputs = {"x": np.ones(3, "f"), "n": 1}
    out = np.zeros_like(expected := program.run(inputs))
    assert program.run(inputs, out=out) is out
    np.testing.assert_array_equal(out, expected)
    with pytest.raises(tensmith.InputError, match="out 'output0': expected"):
        program.run(inputs, out=np.ones(99, "f"))


def test_an_endless_loop_can_be_stopped():
    def stop(number, frame):
        raise TimeoutError

    program = tensmith.compile(DECISIONS["halving"].module())
    previous = signal.signal(signal.SIGALRM, stop)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(TimeoutError):
            program(np.full(3, np.inf, "f"), 0)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_means(DECISIONS["halving"], program)


TRUE = "%t = graph.greater %n, 0\n"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("%y = graph.while iter_args(%u = %x) { graph.yield %u }", "needs one graph.condition"),
        (
            "%y = graph.while iter_args(%u = %x) { %a = graph.neg %u } do { graph.yield %u }",
            "graph.condition must come before 'do'",
        ),
        (
            "%y = graph.while iter_args(%u = %x) { graph.condition %u } do { graph.yield %u }",
            r"must be a tensor<i1>, not a tensor<\[N\]xf32>",
        ),
        (TRUE + "graph.condition %t", "graph.condition cannot stand here"),
        (
            TRUE + "%y = graph.if %t { graph.yield %x } else { graph.yield %n }",
            r"a branch's tensor<\[N\]xf32> cannot be a tensor<i64>",
        ),
        (
            TRUE + "%y = graph.if %t { graph.yield %x } else { graph.yield %x, %x }",
            "it gives 1 tensor, but yields 2",
        ),
        (TRUE + "graph.if %t { graph.yield }", "expected 'else', but found 'return'"),
        ('graph.bind_size %n {name = "N"}', "the size N is bound already"),
        ('graph.bind_size %n {name = "2*K"}', "cannot be a size's name"),
        ('graph.bind_size %x {name = "K"}', "a size is bound to a tensor<i64>"),
        (
            TRUE + '%y = graph.if %t { graph.bind_size %n {name = "K"}\n graph.yield %x } '
            'else { graph.yield %x }\n%k = graph.size {of = "K"}',
            "the size K ",
        ),
        ("%y = graph.for %i = 0 to %n step 0 iter_args(%u = %x) { graph.yield %u }", "cannot be 0"),
        ("%y = graph.for %i = %x to %n iter_args(%u = %x) { graph.yield %u }", "counts in"),
    ],
)
def test_a_mistake_is_named(body, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        Decision(VECTOR, f"{body}\nreturn %x", None).module()


def test_an_open_result_cannot_be_donated():
    with pytest.raises(tensmith.CompileError, match="whose size only the run gives"):
        DECISIONS["shrinking"].module(donate=True)


@pytest.mark.parametrize("command", ["plan", "bench --seconds 0", "tune --budget 0"])
def test_the_commands_take_sizes_from_data(command, tmp_path, monkeypatch, cache):
    peaks = Peaks(1, 1e9, 1e9, ((1 << 10, 1e9), (1 << 30, 1e9)))  # the real ones are slow to find
    monkeypatch.setattr("tensmith.cli.roofline.machine_peaks", lambda threads: peaks)
    (path := tmp_path / "f.mlir").write_text(str(DECISIONS["a size from a scalar"].module()))
    np.save(tmp_path / "x.npy", np.ones(64, "f"))
    np.save(tmp_path / "n.npy", 64)
    inputs = f"--input x={tmp_path}/x.npy --input n={tmp_path}/n.npy" * (command != "plan")
    printed = tensmith_(f"{command} {path} {inputs}").stdout
    assert ("Tuned for" if "tune" in command else "matmul") in printed


@pytest.mark.parametrize(
    "inside",
    [
        '%k = graph.size {of = "N - 5"}\ngraph.bind_size %k {name = "K"}',
        '%k = graph.size {of = "N"}\n%j = graph.sub %k, 4\ngraph.bind_size %j {name = "J"}\n'
        '%l = graph.size {of = "J - 1"}\ngraph.bind_size %l {name = "K"}',
        'graph.bind_size 5 {name = "K"}',
    ],
)
def test_a_size_that_needs_no_data_fails_only_a_step_that_reaches_it(inside):
    body = f"""%y = graph.for %i to %n iter_args(%u = %x) {{
      {inside}
      %head = graph.slice %u {{starts = [0], ends = ["K"]}}
      %sum = graph.reduce_sum %head
      %next = graph.add %u, %sum
      graph.yield %next
    }}
    return %y"""
    for run in runners(Decision(VECTOR, body, None).module(), "cpu"):
        assert run(np.ones(4, "f"), np.array(0)).tolist() == [1] * 4
        assert run(np.ones(10, "f"), np.array(1)).tolist() == [6] * 10
        with pytest.raises(tensmith.InputError, match="fails for"):
            run(np.ones(4, "f"), np.array(1))


def test_an_empty_tensor_takes_a_shape_that_the_run_gives():
    body = """graph.bind_size %n {name = "K"}
    %none = graph.constant dense<0.0> : tensor<0xf32>
    %y = graph.reshape %none {shape = ["min(0, K)", 3], allowzero = true}
    return %y"""
    program = tensmith.compile(Decision("tensor<?x3xf32>", body, None).module())
    assert program(np.ones(3, "f"), 2).shape == (0, 3)


def test_a_lack_of_memory_names_the_size_that_the_run_gave():
    body = 'graph.bind_size %n {name = "K"}\n%y = graph.iota : tensor<[K]xf32>\nreturn %y'
    program = tensmith.compile(Decision("tensor<[K]xf32>", body, None).module())
    with pytest.raises(tensmith.ResourceError, match=f"N = 3, K = {2**58}"):
        program(np.ones(3, "f"), 2**58)


@pytest.mark.parametrize("first", ["%x", "%updated"])
@pytest.mark.parametrize("after", ["%u, %v", "%v, %u"])
def test_a_donated_argument_that_passes_through_a_branch(first, after):
    body = f"""%t = graph.greater %n, 1
    %other = graph.cumsum %x
    %y = graph.if %t {{
      %cell = graph.constant dense<[7.0]> : tensor<1xf32>
      %updated = graph.dynamic_update %x, %cell, %n
      graph.yield {first}
    }} else {{ graph.yield %x }}
    %r:2 = graph.for %i to %n iter_args(%u = %other, %v = %y) {{ graph.yield {after} }}
    return %r#0, %r#1"""
    module = Decision(f"{VECTOR}, {VECTOR}", body, None).module(donate=True)
    program = tensmith.compile(module)
    for n in map(np.array, range(4)):
        x = np.arange(5, dtype="f")
        np.testing.assert_equal(program(x.copy(), n), interpreted(module)(x, n))
