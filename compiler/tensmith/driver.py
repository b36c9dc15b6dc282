"""One compilation, from a module to an Executable."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensmith_dialect.attributes import Dense
from tensmith_dialect.errors import CompileError, counted, did_you_mean
from tensmith_dialect.ir import Module, Op
from tensmith_dialect.support.collector import rare_collections
from tensmith_dialect.support.ieee import ieee_arithmetic
from tensmith_dialect.types import Array
from tensmith_runtime import Executable, Program, Timing
from tensmith_runtime.finalizers import interruptible
from tensmith_runtime.program import make_program
from tensmith_runtime.threads import thread_count

from .backends.executable import build_executable, given_ops
from .backends.llvm.backlog import Backlog
from .backends.registry import backend_for
from .cache.programs import remembered
from .cache.tuning import with_tuning
from .codegen.generator import Generator
from .graph.simplify.inline import inline
from .options import Options
from .passes.discardable import is_node, nodes_of
from .passes.manager import run_pipeline
from .pipeline import BACK, FUSING, PIPELINE, PLANNED
from .plan.planner import with_instructions_of
from .report.plan import launches_of, plan_of
from .weights.blueprint import Blueprint, Parameter
from .weights.layouts import layout_of

_LISTED = 20


def lower_module(module: Module, options: Options, timing: Timing | None = None) -> Module:
    """The module after the whole pipeline. Parameters need no values yet."""
    return run_pipeline(module, PIPELINE, options, timing)


def lower_again(
    module: Module, options: Options, compiled: Executable, timing: Timing | None = None
) -> tuple[Module, Executable]:
    """For whoever prints the kernels: they, and a program that launches them on the `compiled`
    one's constants. Its launches would not do, since kernels that share code take other sizes."""
    lowered = lower_module(module, options, timing)
    return lowered, replace(build_executable(lowered, options), constants=compiled.constants)


def outline_module(module: Module, options: Options) -> Executable:
    """Its code and its plan. It has no constants, so it can be looked at, but not run."""
    options = with_tuning(options)
    planned = run_pipeline(module, PLANNED, options)
    lowered = run_pipeline(planned, BACK, options)
    return replace(compile_lowered(lowered, options), plan=plan_of(planned, lowered, options))


def plan_module(module: Module, options: Options) -> dict[str, Any]:
    options = with_tuning(options)
    planned = run_pipeline(module, PLANNED, options)
    return plan_of(planned, run_pipeline(planned, BACK, options), options)


@interruptible
def compile_program(
    module: Module,
    options: Options,
    device: str | None = None,
    threads: int | None = None,
    timing: Timing | None = None,
    siblings: Sequence[Program] = (),
) -> Program:
    """`timing` has the stages that led to `module`, and becomes the program's. It shares each
    constant that one of its `siblings` has too."""
    timing = timing or Timing()
    held = [array for sibling in siblings for array in sibling.executable.constants]
    executable = blueprint_for(module, options, timing).filled(options.constants, timing, held)
    return make_program(executable, device, threads, timing, siblings)


def blueprint_for(module: Module, options: Options, timing: Timing) -> Blueprint:
    """With what the disk holds: the tuning records, and the result of an equal compilation."""
    return remembered(module, options, timing, lambda given: new_blueprint(module, given, timing))


@interruptible
@rare_collections()
@ieee_arithmetic()
def new_blueprint(module: Module, options: Options, timing: Timing) -> Blueprint:
    return _compile(module, options, timing)


@interruptible
@rare_collections()
@ieee_arithmetic()
def compile_module(module: Module, options: Options, timing: Timing | None = None) -> Executable:
    """The program is neither looked up on the disk nor stored there. Its kernels are."""
    timing = timing or Timing()
    return _compile(module, options, timing).filled(options.constants, timing)


@interruptible
@ieee_arithmetic()
def compile_lowered(
    lowered: Module, options: Options, constants: tuple[Array, ...] = ()
) -> Executable:
    """From the pipeline's output, and constants that are made already. Its plan has only the
    launches."""
    timing = Timing()
    with Backlog(1, timing) as backlog:
        code = backend_for(options.target).generate(lowered, options.target, backlog)
        executable = build_executable(lowered, options)
        plan = {"launches": launches_of(lowered)}
        return replace(executable, **code(), constants=constants, plan=plan)


def results_of(program: Program, arguments: Sequence[Array]) -> list[Array]:
    """A call's results as a list, however many there are."""
    results = program(*arguments)
    return list(results) if isinstance(results, tuple) else [results]


def _compile(module: Module, options: Options, timing: Timing) -> Blueprint:
    planned = run_pipeline(module, PLANNED, options, timing)
    _check_complete(planned, options.constants)
    with Generator(thread_count(None), timing) as generator:
        generator.expect(planned, options.target)
        fused = run_pipeline(planned, FUSING, options, timing)
        lowered, finish = _draft(fused, options, generator, timing)
        with timing.stage("plan"):
            plan = plan_of(planned, lowered, options)
        blueprint = finish()
        generator.finish()
    return replace(blueprint, executable=replace(blueprint.executable, plan=plan))


def _check_complete(module: Module, constants: Mapping[str, Array]) -> None:
    parameters = (
        op for f in module.functions.values() for op in f.ops if op.name == "graph.parameter"
    )
    missing = {op["name"]: op for op in parameters if op["name"] not in constants}
    if missing:
        lines = [
            f"\n  '{name}': {op.result.type}{did_you_mean(name, constants)}"
            for name, op in list(missing.items())[:_LISTED]
        ]
        rest = "".join(f"\n  '{name}'" for name in list(missing)[_LISTED:])
        raise CompileError(
            f"the constants lack {counted(len(missing), 'parameter')}:{''.join(lines)}{rest}"
        )


def _draft(
    fused: Module, options: Options, generator: Generator, timing: Timing, runs_once: bool = False
) -> tuple[Module, Callable[[], Blueprint]]:
    """Does all that needs no machine code yet: the lowered module, and what waits for the rest."""
    lowered, code = generator.start(fused, options, runs_once)
    given = given_ops(lowered)
    setups = {
        op: _draft(*_fused_setup(lowered, op, options, timing), generator, timing, True)[1]
        for op in given
        if op.name == "func.call"
    }
    with timing.stage("emit"):
        executable = build_executable(lowered, options)

    def source(op: Op) -> Dense | Parameter | Blueprint:
        if op.name == "graph.parameter":
            return Parameter(op["name"], op.result.tensor, op.location)
        return setups[op]() if op in setups else op["value"]

    makers = (lowered.functions[op["callee"]] if op in setups else op for op in given)
    layouts = tuple(layout_of(value) for maker in makers for value in maker.results)
    return lowered, lambda: Blueprint(
        replace(executable, **code()), tuple(map(source, given)), layouts
    )


def _fused_setup(
    module: Module, call: Op, options: Options, timing: Timing
) -> tuple[Module, Options]:
    """Every target gives the same bits, so this machine computes the constants for any of them."""
    options = replace(options, machine=None, dims={})
    with timing.stage("inline"):
        setup = inline.run(module.with_entry(call["callee"]), options)
    # Hoisted nodes were planned with the rest. A function that a user wrote still has to be.
    is_planned = all(nodes_of(op) for op in setup.entry.ops if is_node(op) or op.is_control_flow)
    if is_planned:  # where this machine lacks their instruction, it emulates it
        setup = with_instructions_of(module, setup, options.registry)
    return run_pipeline(
        setup, FUSING if is_planned else (*PLANNED, *FUSING), options, timing
    ), options
