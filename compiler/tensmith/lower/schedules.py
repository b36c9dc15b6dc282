"""Chooses each kernel's schedule: what the text states, else what tuning found, else the default.

A stated schedule is honoured or refused. So that no pass can lose it on the way, it leaves its node
as a `graph.schedule`, which stays until a kernel takes it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeAlias

from tensmith.analysis.fingerprints import fingerprint, structure_of
from tensmith.analysis.kernel import Kernel
from tensmith.backends.registry import backend_for
from tensmith.kernel.recipe import Recipe
from tensmith.options import Options
from tensmith.passes.discardable import ALGORITHM, SCHEDULE, TUNED, nodes_of
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith_dialect.attributes import identity
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.errors import CompileError, hint_among
from tensmith_dialect.ir import Function, Module, Op, Value

Settings: TypeAlias = Mapping[str, int | str]


def lowering_key(op: Op) -> object:
    """Kernels of one structure still differ if their convolutions state different algorithms."""
    return structure_of(op), *(x.attributes.get(ALGORITHM) for x in op.regions[0].ops)


def recipe_of(kernel: Kernel, target: Target) -> Recipe[Any]:
    if kernel.multiplies_pairs and target.is_simt:
        raise CompileError("only a CPU multiplies pairs", kernel.op.location)
    return backend_for(target).recipes[kernel.family]


def default_schedule(kernel: Kernel, target: Target) -> Any:
    return recipe_of(kernel, target).default_schedule(kernel, target)


def schedule_of(kernel: Kernel, target: Target, stated: Settings | None = None) -> Any:
    """The recipe's default, with the given settings, or else the kernel's own, in its place."""
    default, stated = default_schedule(kernel, target), stated or kernel.op["schedule"] or {}
    recipe, settings = recipe_of(kernel, target), asdict(default)

    def checked(base: Any) -> Any:
        recipe.check(kernel, target, chosen := replace(base, **stated))
        return chosen

    try:
        for name, value in stated.items():
            if name not in settings:
                hint = hint_among(name, settings)
                raise CompileError(
                    f"a {kernel.family} on the {target.device} has no setting '{name}'{hint}"
                )
            if type(value) is not type(settings[name]):
                raise CompileError(
                    f"the setting '{name}' must be like {settings[name]}, not {value!r}"
                )
        if recipe.modest_schedule:
            with contextlib.suppress(CompileError):
                return checked(default)
            default = recipe.modest_schedule(kernel, target)
        return checked(default)
    except CompileError as error:
        raise CompileError(error.message, kernel.op.location) from None


def stated_schedules(function: Function, target: Target) -> dict[Op, Settings]:
    """Gives a node's settings to each kernel that computes the node and has them all."""
    stated: dict[Op, Settings] = {}
    for statement in (op for op in function.ops if op.name == SCHEDULE):
        nodes, settings = set(statement["nodes"]), statement["settings"]
        holders = [op for op in function.ops if not nodes.isdisjoint(nodes_of(op))]
        kernels = [Kernel.of(op) for op in holders if op.name == "kernel.compute"]
        takers = [x for x in kernels if settings.keys() <= vars(default_schedule(x, target)).keys()]
        try:
            if not kernels:
                raise CompileError(f"the schedule is refused: {_why_no_kernel(holders)}")
            for kernel in takers or kernels[-1:]:
                earlier = stated.get(kernel.op) or kernel.op["schedule"] or {}
                if clashes := [
                    n for n, value in settings.items() if earlier.get(n, value) != value
                ]:
                    raise CompileError(
                        f"the schedule is refused: this node shares a kernel with one that has "
                        f"{clashes[0]} = {earlier[clashes[0]]}"
                    )
                stated[kernel.op] = {**earlier, **settings}
                schedule_of(kernel, target, stated[kernel.op])
        except CompileError as error:
            raise CompileError(error.message, statement.location) from None
    return stated


def _why_no_kernel(holders: Sequence[Op]) -> str:
    if holders:
        return "this node is not in a generated kernel"
    return (
        "no kernel computes this node in a call. It is unused, constant, the same as an earlier "
        "one, or part of a pattern that a rewrite replaced; state it on the pattern's last node"
    )


def has_choices(module: Module, options: Options) -> bool:
    """Whether `schedule` could do more than write out the defaults, which `lower` takes anyway."""
    stating = (op.name == SCHEDULE or op.attributes.get("schedule") for op in module.entry.ops)
    return bool(options.tuned) or any(stating)


@define_pass("schedule")
def schedule(module: Module, options: Options) -> Module:
    """Gives each kernel a schedule: the explicit one, else a tuned one, else the default."""
    target, stated = options.target, stated_schedules(module.entry, options.target)
    chosen: dict[object, dict[str, Any]] = {}

    def settle(op: Op) -> dict[str, Any]:
        kernel = Kernel.of(op)
        is_free = op not in stated and op["schedule"] is None
        if is_free and options.tuned and (record := options.tuned.get(fingerprint(op, target))):
            with contextlib.suppress(CompileError):  # the recipe has changed since
                return {"schedule": asdict(schedule_of(kernel, target, record)), TUNED: True}
        return {"schedule": asdict(schedule_of(kernel, target, stated.get(op)))}

    def choose(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name != "kernel.compute":
            return [] if op.name == SCHEDULE else None
        if (key := (lowering_key(op), identity(stated.get(op)))) not in chosen:
            chosen[key] = settle(op)
        return b.keep(op, operands, **chosen[key])

    return module.with_functions(rewrite(module.entry, choose))
