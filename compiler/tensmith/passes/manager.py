"""Named passes with options, textual pipelines, and their runs.

What a user wrote is always verified: text, a module, and the result of each pass in a pipeline that
they spell. What the compiler's own pipeline makes of that is verified only by `run_steps`, which is
for those who look at each stage, and in the tests.
"""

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
from tensmith_runtime import Timing

# The tests set it, so that each of their compilations verifies every stage.
VERIFY_EVERY_STEP = False
_NAME = r"[A-Za-z_][\w-]*"
_QUOTED = r'"[^"]*"'
_STEP = re.compile(rf"\s*({_NAME})\s*(?:\{{((?:{_QUOTED}|[^{{}}])*+)\}})?\s*(?:,|$)")
# A word among a pass's options, and what stands before it.
_WORD = re.compile(rf"([\s,]*)((?:{_QUOTED}|\s*=\s*|[^\s,])+)")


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
    # Whether a fault in its result may be the user's: in their module, or from their `dims`.
    verified: bool = False


def registry(*groups: Iterable[Pass]) -> dict[str, Pass]:
    passes: dict[str, Pass] = {}
    for transform in (transform for group in groups for transform in group):
        if not isinstance(transform, Pass):
            raise CompileError(f"{transform!r} is not a pass: decorate it with define_pass")
        if passes.setdefault(transform.name, transform) is not transform:
            raise CompileError(f"two passes are named '{transform.name}'")
    return passes


def _settings(transform: Pass, text: str) -> dict[str, Any]:
    """An option whose default is a tuple takes a list: `wrt=w,"a name with spaces"`."""
    settings, key = dict[str, Any](), ""
    for before, word in _WORD.findall(text):
        is_item = "," in before and "=" not in re.sub(_QUOTED, "", word)
        if is_item and isinstance(settings.get(key), tuple):
            settings[key] += (word.strip('"'),)
        else:
            key, settings[key] = _setting(transform, word)
    return settings


def _setting(transform: Pass, text: str) -> tuple[str, Any]:
    key, given, value = map(str.strip, text.partition("="))
    defaults = transform.defaults
    if key not in defaults:
        hint = hint_among(key, defaults)
        raise CompileError(f"the pass '{transform.name}' has no option '{key}'{hint}")
    if isinstance(defaults[key], tuple):
        return key.replace("-", "_"), (value.strip('"'),) if value else ()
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
        transform = passes[step[1]]
        steps.append(Step(transform, _settings(transform, step[2] or ""), distrusted=True))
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
        module = _verified(step, module, _run(step, module, options, timing), timing)
        yield Outcome(step.transform.name, module)


def run_pipeline(
    module: Module, steps: Sequence[Step], options: Options, timing: Timing | None = None
) -> Module:
    """The module after the last step."""
    timing = timing or Timing()
    for step in steps:
        given, module = module, _run(step, module, options, timing)
        if step.verified or step.distrusted or VERIFY_EVERY_STEP:
            _verified(step, given, module, timing)
    return module


def _run(step: Step, module: Module, options: Options, timing: Timing) -> Module:
    name = step.transform.name
    with timing.stage(name), ieee_arithmetic(), rare_collections():
        result = step.transform.run(module, options, **step.settings)
    if not isinstance(result, Module):
        raise CompileError(f"the pass '{name}' returned {type(result).__name__}, not a module")
    is_whole = result.weights or not module.weights  # a pass may build a module anew
    return result if is_whole else replace(result, weights=module.weights)


def _verified(step: Step, given: Module, result: Module, timing: Timing) -> Module:
    from tensmith_dialect.verifier import verify  # late: a warm cache needs no op

    try:
        with timing.stage("verify"):
            trusted = () if step.verified or step.distrusted else set(given.functions.values())
            verify(result, trusted, afresh=step.distrusted)
    except CompileError as error:
        message = f"after the pass '{step.transform.name}': {error.message}"
        raise CompileError(message, error.location) from None
    return result
