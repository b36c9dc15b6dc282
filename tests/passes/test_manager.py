"""Pipelines, options, users' passes, and the verification between passes."""

import sys

import numpy as np
import pytest

import tensmith
from tensmith.options import Options
from tensmith.passes import manager
from tensmith.passes.manager import Step, run_pipeline, run_steps
from tensmith.pipeline import PIPELINE
from tensmith_dialect.ir import Module
from tests.dialect.samples import function, sample

TEXT = function(
    "%x: tensor<2xf32>", "%a = graph.neg %x", "%y = graph.abs %a", "return %y",
    results="tensor<2xf32>",
)  # fmt: skip


@tensmith.define_pass("scale")
def scale(module, options, *, by=2.0, after_op="graph.abs", twice=False):
    """Scales what an op gives."""

    def rule(builder, op, operands):
        if op.name != after_op:
            return None
        return builder.graph("mul", *builder.keep(op, operands), by * by if twice else by)

    return tensmith.rewrite_graphs(module, rule)


@pytest.mark.parametrize(
    ("pipeline", "wanted"),
    [
        ("", 1),
        ("scale", 2),
        (" scale{by=-3} , dce, scale ,", -6),
        ("scale{by = -3, after-op=graph.neg}", 3),
        ("scale{twice by=3}", 9),
        ("scale{twice=false}", 2),
    ],
)
def test_a_users_pass_and_its_options(pipeline, wanted):
    module = tensmith.parse(TEXT)
    changed = tensmith.run_passes(module, pipeline, passes=[scale])
    assert tensmith.interpret(changed, {"x": np.ones(2, np.float32)}).tolist() == [wanted] * 2
    assert str(module) == str(tensmith.parse(TEXT))


@pytest.mark.parametrize(
    ("pipeline", "passes", "cause"),
    [
        ("canonicalise", [], "unknown pass 'canonicalise'; did you mean 'canonicalize'?"),
        ("fold{max_elements=1}", [], "did you mean 'max-elements'?"),
        ("dce{x=1}", [], "no option 'x' (it has: none)"),
        ("fold{max-elements=many}", [], "must be an integer, not 'many'"),
        ("scale{twice=2}", [scale], "must be true or false"),
        ("fold{max-elements=1", [], "cannot read the pipeline"),
        ("cse dce", [], "cannot read the pipeline at 'cse dce'"),
        (["cse"], [], "a pipeline is a string"),
        ("cse", [scale.run], "decorate it with define_pass"),
        ("cse", [tensmith.define_pass("cse")(scale.run)], "two passes are named 'cse'"),
    ],
)
def test_a_bad_pipeline(pipeline, passes, cause):
    with pytest.raises(tensmith.CompileError) as refusal:
        tensmith.run_passes(tensmith.parse(TEXT), pipeline, passes=passes)
    assert cause in str(refusal.value)


def test_a_bad_definition():
    with pytest.raises(tensmith.CompileError, match="a pass's name"):
        tensmith.define_pass("two words")
    with pytest.raises(tensmith.CompileError, match="'by' of the pass 'p' needs a default"):
        tensmith.define_pass("p")(lambda module, options, *, by: module)


@pytest.fixture
def as_for_users(monkeypatch):
    monkeypatch.setattr(manager, "VERIFY_EVERY_STEP", False)


def with_ops(choose):
    return lambda m: m.with_functions(m.entry.with_ops(choose(list(m.entry.body.ops))))


def with_rule(rule):
    return lambda module: tensmith.rewrite_graphs(
        module, lambda b, op, operands: rule(b, *operands) if op.name == "graph.neg" else None
    )


def in_place(module):
    module.entry.body.ops[0].name = "graph.not"
    return module


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (with_ops(lambda ops: ops[1:]), "after the pass 'bad': graph.abs: an operand is not"),
        (with_ops(lambda ops: ops[:-1]), "after the pass 'bad': @main: it must end in a return"),
        (with_ops(lambda ops: ops[:1] + ops), "defined twice"),
        (with_rule(lambda b, x: b.graph("cast", x, to=np.float64)), "must be an element type"),
        (with_rule(lambda b, x: b.graph("concat", x, x, axis=0)), "its results should be"),
        (with_rule(lambda b, x: [x, x]), "a rule for graph.neg must give 1 value or None"),
        (in_place, "after the pass 'bad': graph.not"),
        (lambda module: None, "returned NoneType, not a module"),
    ],
)
def test_a_pass_that_breaks_the_ir_is_caught(damage, cause, as_for_users):
    bad = tensmith.define_pass("bad")(lambda module, options: damage(module))
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.run_passes(tensmith.parse(TEXT), "cse,bad", passes=[bad])


def test_our_own_passes_are_verified_in_the_tests_and_stage_by_stage(monkeypatch):
    damage, module = with_ops(lambda ops: ops[1:]), tensmith.parse(TEXT)
    ours = [Step(tensmith.define_pass("bad")(lambda module, options: damage(module)))]
    with pytest.raises(tensmith.CompileError, match="after the pass 'bad'"):
        run_pipeline(module, ours, Options())
    monkeypatch.setattr(manager, "VERIFY_EVERY_STEP", False)
    assert len(run_pipeline(module, ours, Options()).entry.ops) == 2
    with pytest.raises(tensmith.CompileError, match="after the pass 'bad'"):
        list(run_steps(module, ours, Options()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (with_ops(lambda ops: ops[1:]), "an operand is not defined"),
        (with_ops(lambda ops: ops[:1] + ops), "defined twice"),
    ],
)
def test_a_module_that_a_user_put_together_is_verified(damage, cause, as_for_users):
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.compile(damage(tensmith.parse(TEXT)))


def test_inlining_has_a_limit():
    levels = [f"func.func @f{n + 1}() {{ call @f{n}()\n call @f{n}()\n return }}" for n in range(8)]
    module = tensmith.parse("\n".join(["func.func @f0() { return }", *levels]))
    with pytest.raises(tensmith.CompileError, match="over 100 ops"):
        tensmith.run_passes(module, "inline{max-ops=100}", entry="f8")


def test_the_text_after_any_pass_compiles_to_the_same_bits():
    random = np.random.default_rng(0)
    constants = {"w": random.standard_normal((4, 3), np.float32)}
    table, ids = random.standard_normal((5, 4), np.float32), np.array([4, -5, 2], np.int32)
    wanted = tensmith.compile(sample("rows"), constants=constants)(table, ids)
    outcomes = run_steps(sample("rows"), PIPELINE, Options(constants=constants))
    for text in dict.fromkeys(str(outcome.module) for outcome in outcomes):
        program = tensmith.compile(tensmith.parse(text), constants=constants)
        assert program(table, ids).tobytes() == wanted.tobytes(), text


def lines_run(count):
    """The lines of Python that reading and simplifying `count` ops runs."""
    kinds = ["add %{0}, %{0}", "mul %{0}, {0}.5", "transpose %{0}", "softmax %{0}"]
    ops = [f"%{n + 1} = graph.{kinds[n % 4].format(n)}" for n in range(count)]
    text = function("%0: tensor<[N]x[N]xf32>", *ops, f"return %{count}", results="tensor<?x?xf32>")
    lines, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        passes = "inline,bind,number-nodes,fold,canonicalize,cse,dce,hoist-constants,decompose"
        tensmith.run_passes(tensmith.parse(text), passes)
    finally:
        sys.settrace(before)
    return lines


def test_the_work_is_linear_in_the_number_of_ops():
    lines_run(4)  # loads the grammar
    assert lines_run(320) < 4.1 * lines_run(80)


def test_the_passes_after_bind_leave_a_lone_loop_function_as_it_is():
    lowered = run_pipeline(tensmith.parse(TEXT), PIPELINE, Options())
    kernel = Module.of(*(x for x in lowered.functions.values() if x.is_kernel))
    for name in {step.transform.name for step in PIPELINE} - {"bind"}:
        assert str(tensmith.run_passes(kernel, name)) == str(kernel), name
