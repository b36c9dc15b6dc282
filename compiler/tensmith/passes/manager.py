"""Named passes with options, textual pipelines, and a run that verifies after each pass."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensmith.options import Options
from tensmith_dialect.errors import CompileError, did_you_mean, hint_among
from tensmith_dialect.ir import Module
from tensmith_dialect.support.collector import rare_collections
from tensmith_dialect.support.ieee import ieee_arithmetic
from tensmith_dialect.verifier import verify
from tensmith_runtime import Timing

_NAME = r"[A-Za-z_][\w-]*"
_STEP = re.compile(rf"\s*({_NAME})\s*(?:\{{([^{{}}]*)\}})?\s*(?:,|$)")


@dataclass(frozen=True)
class Pass:
    """A function `(module, options, *, setting=default, ...) -> module` under a name.

    Its keyword-only parameters are the pass's options, and its docstring's first line describes it.
    """

    name: str
    run: Callable[..., Module]

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.run) or "").partition("\n")[0]

    @property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.run).parameters.values()
        return {p.name.replace("_", "-"): p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def define_pass(name: str) -> Callable[[Callable[..., Module]], Pass]:
    """A decorator that makes a function a pass."""
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise CompileError(f"a pass's name has letters, digits and dashes, unlike {name!r}")

    def define(run: Callable[..., Module]) -> Pass:
        transform = Pass(name, run)
        for option, default in transform.defaults.items():
            if default is inspect.Parameter.empty:
                raise CompileError(f"the option '{option}' of the pass '{name}' needs a default")
        return transform

    return define


@dataclass(frozen=True)
class Step:
    transform: Pass
    settings: Mapping[str, Any] = field(default_factory=dict)
    # Whether to verify even the functions that it hands back: it may have changed them in place.
    distrusted: bool = False


def registry(*groups: Iterable[Pass]) -> dict[str, Pass]:
    passes: dict[str, Pass] = {}
    for transform in (transform for group in groups for transform in group):
        if not isinstance(transform, Pass):
            raise CompileError(f"{transform!r} is not a pass: decorate it with define_pass")
        if passes.setdefault(transform.name, transform) is not transform:
            raise CompileError(f"two passes are named '{transform.name}'")
    return passes


def _setting(transform: Pass, text: str) -> tuple[str, Any]:
    key, given, value = text.partition("=")
    defaults = transform.defaults
    if key not in defaults:
        hint = hint_among(key, defaults)
        raise CompileError(f"the pass '{transform.name}' has no option '{key}'{hint}")
    kind = type(defaults[key]) if isinstance(defaults[key], int | float) else str
    try:
        flags = {"true": True, "1": True, "false": False, "0": False}
        converted = flags[value if given else "true"] if kind is bool else kind(value)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "an integer"}.get(kind, "a number")
        raise CompileError(f"{transform.name}: '{key}' must be {wanted}, not '{value}'") from None
    return key.replace("-", "_"), converted


def parse_pipeline(text: str, passes: Mapping[str, Pass]) -> list[Step]:
    """Reads `a,b{option=1 other=2}`."""
    if not isinstance(text, str):
        raise CompileError(f"a pipeline is a string such as 'fold,cse', not {text!r}")
    steps, position = [], 0
    while text[position:].strip():
        if not (step := _STEP.match(text, position)):
            raise CompileError(f"cannot read the pipeline at '{text[position:].strip()}'")
        if step[1] not in passes:
            raise CompileError(f"unknown pass '{step[1]}'{did_you_mean(step[1], passes)}")
        settings = re.sub(r"\s*=\s*", "=", step[2] or "").replace(",", " ").split()
        transform = passes[step[1]]
        steps.append(
            Step(transform, dict(_setting(transform, s) for s in settings), distrusted=True)
        )
        position = step.end()
    return steps


@dataclass(frozen=True)
class Outcome:
    name: str
    module: Module


def run_steps(
    module: Module, steps: Sequence[Step], options: Options, timing: Timing | None = None
) -> Iterator[Outcome]:
    """The verified module after each step."""
    timing = timing or Timing()
    for step in steps:
        name = step.transform.name
        with timing.stage(name), ieee_arithmetic(), rare_collections():
            result = step.transform.run(module, options, **step.settings)
        if not isinstance(result, Module):
            raise CompileError(f"the pass '{name}' returned {type(result).__name__}, not a module")
        try:
            with timing.stage("verify"):
                verify(result, known_good=() if step.distrusted else set(module.functions.values()))
        except CompileError as error:
            raise CompileError(
                f"after the pass '{name}': {error.message}", error.location
            ) from None
        is_whole = result.weights or not module.weights  # a pass may build a module anew
        module = result if is_whole else replace(result, weights=module.weights)
        yield Outcome(name, module)


def run_pipeline(
    module: Module, steps: Sequence[Step], options: Options, timing: Timing | None = None
) -> Module:
    for outcome in run_steps(module, steps, options, timing):
        module = outcome.module
    return module
