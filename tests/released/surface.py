"""All that a user can name, as one fact on each line, so that a removal is a missing line."""

import dataclasses
import inspect
import pkgutil
import re
from importlib.util import find_spec

import click

from tensmith.api import PolicyOptions
from tensmith.capsules.profiles import PROFILES, SETTINGS, resolve_settings
from tensmith.cli import main
from tensmith.options import DEVICES
from tensmith.pipeline import PASSES
from tensmith.targets import TARGETS
from tensmith_dialect.attributes import REQUIRED
from tensmith_dialect.definition import DISCARDABLE
from tensmith_dialect.ops import DEFINITIONS
from tensmith_dialect.ops.shorthands import SHORTHANDS
from tensmith_dialect.types import TENSOR_ELEMENTS

# These export their `__all__`.
_MODULES = ["tensmith", "tensmith_runtime", "tensmith.capsules"]
# What the manual and the examples name beside them, and what a user's pass is handed.
_NAMES = [
    "tensmith.driver",
    "tensmith.matrix_instructions.matrix_instruction",
    *(f"tensmith.rewrite.licensed.{name}" for name in ("Declined", "Match", "define_rewrite")),
    "tensmith_runtime.cuda.sim.Simulator",
    "tensmith_dialect",
    "tensmith_dialect.limits",
    *(f"tensmith_dialect.ir.{name}" for name in ("Function", "Op", "Value")),
]
_ONNX = ["prepare", "run_model", "run_node", "supports_device", "is_compatible"]
HAS_ONNX = find_spec("onnx") is not None
# A fact with this word is a demand on the user, so it may go but may not be added.
NEEDS = " needs "


def _parameters(name, function):
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    for at, x in enumerate(parameters):
        if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD):
            yield f"{name} takes {'*' if x.kind is x.VAR_POSITIONAL else '**'}"
            continue
        yield f"{name} takes {x.name}"
        if x.kind is not x.KEYWORD_ONLY:
            yield f"{name} takes {x.name} at {at}"
        if x.default is x.empty:
            yield f"{name}{NEEDS}{x.name}"
        elif isinstance(x.default, str | int | float | tuple | None):
            yield f"{name} takes {x.name} = {x.default!r}"


def _python(name):
    value = pkgutil.resolve_name(name)
    yield name
    if inspect.isfunction(value):
        yield from _parameters(name, value)
    if not inspect.isclass(value):
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("tensmith")]
    if issubclass(value, Exception):
        yield from (f"{name} derives from {base.__name__}" for base in value.__mro__[1:-2])
    if inspect.isfunction(value.__init__) and not name.endswith(".Program"):
        yield from _parameters(name, value.__init__)
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    for member in {x for base in ours for x in vars(base) if re.match("[a-z]|__call__", x)}:
        yield f"{name}.{member}"
        if inspect.isfunction(method := getattr(value, member)):
            yield from _parameters(f"{name}.{member}", method)


def _commands():
    context = click.Context(main)
    commands = {f"command {x}": main.get_command(context, x) for x in main.list_commands(context)}
    for name, command in {"command": main, **commands}.items():
        yield name
        for at, x in enumerate(command.params):
            is_flag = isinstance(x, click.Option)
            for flag in [*x.opts, *x.secondary_opts] if is_flag else [f"argument {at}"]:
                yield f"{name} {flag}" + " VALUE" * (is_flag and not x.is_flag)
                yield from (f"{name} {flag} {word}" for word in getattr(x.type, "choices", ()))
                yield from [f"{name} {flag} repeats"] * x.multiple
                yield from [f"{name}{NEEDS}{flag}"] * x.required


def _attributes(name, attributes):
    for key, attribute in attributes.items():
        yield f"{name} has {key}"
        yield from (f"{name} has {key} {word}" for word in attribute.choices)
        if attribute.default is REQUIRED:
            yield f"{name}{NEEDS}{key}"
        else:
            yield f"{name} has {key} = {attribute.default}"


def _ops():
    for definition in DEFINITIONS.values():
        name = f"op {definition.name}"
        yield from (f"op {spelling}" for spelling in (definition.name, *definition.aliases))
        yield from _attributes(name, definition.attributes)
        for at, operand in enumerate(definition.operands):
            yield f"{name} takes operand {at}" + " repeatedly" * operand.endswith("*")
            yield from [f"{name}{NEEDS}operand {at}"] * (operand[-1] not in "?*")
    for name, shorthand in SHORTHANDS.items():
        yield f"op {name}"
        yield from _attributes(f"op {name}", shorthand.attributes)
    yield from (f"note {name}" for name in DISCARDABLE)
    yield from (f"element {name}" for name in TENSOR_ELEMENTS)


def _options():
    for name, transform in PASSES.items():
        yield f"pass {name}"
        yield from (f"pass {name} takes {option}" for option in transform.defaults)
    for profile in PROFILES:
        settings = resolve_settings(profile, {"fp-algebra": profile == "approximate"})
        assert settings == resolve_settings(profile, {})
        yield from (f"profile {profile} has {name} = {word}" for name, word in settings.items())
    yield from (f"setting {name} {word}" for name, row in SETTINGS.items() for word in row[0])
    yield from (f"option {name}" for name in PolicyOptions.__annotations__)
    yield from (f"device {name}" for name in DEVICES)
    yield from (f"target {name}" for name in TARGETS)


def surface():
    names = [f"{module}.{x}" for module in _MODULES for x in pkgutil.resolve_name(module).__all__]
    names += [*_NAMES, *(f"tensmith.onnx.backend.{name}" for name in _ONNX * HAS_ONNX)]
    return {*(fact for name in names for fact in _python(name)), *_commands(), *_ops(), *_options()}
