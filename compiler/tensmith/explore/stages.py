"""Runs the pipeline, and keeps the module after each pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from tensmith.backends.registry import backend_for
from tensmith.lower.lowering import lower, lower_kernel, with_launches
from tensmith.lower.open_sizes import with_open_sizes
from tensmith.lower.request import Request
from tensmith.options import Options
from tensmith.passes.manager import Pass, Step, run_steps
from tensmith.pipeline import PIPELINE
from tensmith_dialect.ir import Function, Module
from tensmith_runtime import Timing


@dataclass(frozen=True)
class Stage:
    name: str
    summary: str
    seconds: float | None
    module: Module


@dataclass(frozen=True)
class Compilation:
    stages: list[Stage] = field(default_factory=list)
    # What each loop function was lowered from. Those with one request are one piece of code.
    requests: dict[str, Request] = field(default_factory=dict)


def compilation_of(
    module: Module, first: Sequence[Step], options: Options, timing: Timing
) -> Compilation:
    """The module as it is given, then after each of the `first` steps and of the pipeline's."""
    made = Compilation([Stage("input", "The IR that the front end gives.", None, module)])

    def functions(requests: Mapping[str, Request]) -> dict[str, Function]:
        made.requests.update(requests)
        return {name: lower_kernel(name, x, options.target) for name, x in requests.items()}

    def lower_as_run(module: Module, options: Options) -> Module:
        """Turns each kernel into a loop function and a launch. Similar ones may share code."""
        if not backend_for(options.target).has_objects:
            return with_launches(module, options.target, functions)
        shared = partial(with_open_sizes, target=options.target, runs_once=False)
        return with_launches(module, options.target, functions, shared)

    lowering, spent = Step(Pass(lower.name, lower_as_run)), dict(timing.seconds)
    steps = [*first, *(lowering if step.transform is lower else step for step in PIPELINE)]
    for step, outcome in zip(steps, run_steps(module, steps, options, timing), strict=True):
        seconds = timing.seconds[outcome.name] - spent.get(outcome.name, 0.0)
        spent[outcome.name] = timing.seconds[outcome.name]
        made.stages.append(Stage(outcome.name, step.transform.summary, seconds, outcome.module))
    return made
