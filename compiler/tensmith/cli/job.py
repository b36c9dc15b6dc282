"""The flags that every subcommand shares, and what they add up to."""

from __future__ import annotations

import functools
import io
import runpy
import sys
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import click
import numpy as np
from click.core import ParameterSource

from tensmith.backends.registry import target_for
from tensmith.capsules.policy import ASSURANCES, FALLBACKS
from tensmith.capsules.profiles import PROFILES
from tensmith.capsules.registry import CapsuleModule
from tensmith.frontend.source import Failure, Source
from tensmith.frontend.specialize import Variant, import_variant, until_taken
from tensmith.frontend.table import WEIGHT_FILES, open_constants, open_source, open_stream, start_of
from tensmith.options import DEVICES, Options
from tensmith.passes.manager import Pass, Step, parse_pipeline, registry
from tensmith.passes.progress import progress
from tensmith.weights.archives import cause_of
from tensmith_dialect.errors import CompileError, Error, InputError
from tensmith_dialect.ir import Module
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import Array
from tensmith_runtime import Executable, Program, Timing
from tensmith_runtime.devices import first_device
from tensmith_runtime.executable import MAGIC
from tensmith_runtime.program import make_program

from .output import print_timing


def pairs(context: click.Context, flag: click.Parameter, given: Iterable[str]) -> dict[str, str]:
    """A callback for a repeated NAME=VALUE flag."""
    found: dict[str, str] = {}
    for text in given:
        name, _, value = text.partition("=")
        if not name or not value:
            raise click.BadParameter(f"write {flag.metavar}, not '{text}'")
        if found.setdefault(name, value) != value:
            raise click.BadParameter(f"{name} is given twice")
    return found


def size_pairs(
    context: click.Context, flag: click.Parameter, given: Iterable[str]
) -> dict[str, int]:
    sizes = pairs(context, flag, given)
    for name, value in sizes.items():
        if not value.isdecimal() or len(value) > 100:
            raise click.BadParameter(f"{name} must be a whole number, not '{value}'")
    return {name: int(value) for name, value in sizes.items()}


_option = functools.partial(click.option, show_default=True)
_FLAGS = (
    click.option("--entry", metavar="NAME", help="The function to run, if it is not @main."),
    click.option(
        "--dim", "dims", multiple=True, metavar="NAME=SIZE", callback=size_pairs, help="Fix a size."
    ),
    click.option("--constants", multiple=True, metavar="FILE", help=f"Weights: {WEIGHT_FILES}."),
    click.option("--device", type=click.Choice(list(DEVICES)), help="The target's by default."),
    click.option("--target", metavar="NAME", help="An LLVM CPU name, or sm_80 and the like."),
    click.option("--threads", type=click.IntRange(1), help="By default, all that the process has."),
    _option("--profile", type=click.Choice(PROFILES), default="default", help="The numerics."),
    click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="SETTING=VALUE",
        callback=pairs,
        help="Change a setting of the profile.",
    ),
    _option(
        "--provider",
        default="auto",
        metavar="auto|prefer:NAME|only:NAME",
        help="Whose capsules to choose.",
    ),
    _option(
        "--assurance",
        type=click.Choice(ASSURANCES),
        default="checked",
        help="'trusted' admits external code.",
    ),
    _option(
        "--fallback",
        type=click.Choice(FALLBACKS),
        default="none",
        help="Where to run a node that no other provider supports.",
    ),
    click.option(
        "--module",
        "modules",
        multiple=True,
        metavar="NAME",
        help="Enable a capsule module, such as torch.",
    ),
    click.option(
        "--load",
        "scripts",
        multiple=True,
        metavar="FILE.py",
        help="Add a file's passes and capsule modules.",
    ),
)
passes_flag = click.option(
    "--passes", default="", metavar="a,b{option=1}", help="A pipeline of passes."
)
timing_flag = click.option(
    "--timing", "is_timed", is_flag=True, help="Print where the compile time went, to stderr."
)
# What a saved program has settled already.
_POLICY = (
    "target",
    "profile",
    "settings",
    "provider",
    "assurance",
    "fallback",
    "modules",
    "scripts",
)
_BINDINGS = ("entry", "constants")


@dataclass(frozen=True)
class Job:
    file: str | None
    entry: str | None
    dims: dict[str, int]
    constants: tuple[str, ...]
    device: str | None
    target: str | None
    threads: int | None
    profile: str
    settings: dict[str, str]
    provider: str
    assurance: str
    fallback: str
    modules: tuple[str, ...]
    scripts: tuple[str, ...]
    inputs: dict[str, str]  # the files of --input, where the command has that flag
    source: str | None  # of a saved program, likewise
    saves: tuple[str, ...] | None  # the intermediates to add to the results, likewise

    @cached_property
    def timing(self) -> Timing:
        return Timing()

    def for_target(self, target: str | None) -> Job:
        other = replace(self, target=target)
        vars(other)["timing"] = self.timing
        return other

    @cached_property
    def is_saved(self) -> bool:
        """By its suffix, or else by its first bytes."""
        path = self.file or "-"
        return path != "-" and (path.lower().endswith(".tsm") or start_of(path).startswith(MAGIC))

    @cached_property
    def opened(self) -> Source:
        if self.file is None:
            raise click.UsageError("Missing argument 'FILE'.")
        if self.is_saved:
            raise CompileError(
                f"{self.file} is a saved program, which holds no IR: give its source"
            )
        with self.timing.stage("parse"):
            if self.file == "-":
                source = open_stream(sys.stdin.buffer, "<stdin>")
            else:
                source = open_source(self.file)
            return source.saving(self.saves, self.entry) if self.saves else source

    @cached_property
    def variant(self) -> Variant:
        return self.imported(frozenset())

    def imported(self, variables: frozenset[str]) -> Variant:
        source = self.opened
        with self.timing.stage("parse"):
            arguments = {n: read_array(n, x) for n, x in self.inputs.items() if n in source.inputs}
            return import_variant(source, self.given_options, arguments, self.entry, (), variables)

    @property
    def module(self) -> Module:
        return self.variant.module

    @cached_property
    def executable(self) -> Executable:
        if self.is_saved:
            from tensmith.report.format import check_plan
            from tensmith_runtime.saved import read

            _refuse_flags(self.file, _POLICY if self.source else (*_POLICY, *_BINDINGS))
            with self.timing.stage("read"):
                executable = read(str(self.file))
            try:
                check_plan(executable.plan, len(executable.launches))
            except CompileError as error:
                raise CompileError(f"{self.file} is damaged: {error.message}") from None
            return executable
        from tensmith.driver import blueprint_for  # late: printing IR needs none of the back end

        with progress(self.timing):
            blueprint = blueprint_for(self.module, self.options, self.timing)
            return blueprint.filled(self.options.constants, self.timing)

    @cached_property
    def original(self) -> Job:
        """The job that made a saved program, as far as the program and `source` tell."""
        policy = self.executable.plan["policy"]
        stated = {name: policy[name] for name in _POLICY if name in policy}
        return replace(self, file=self.source, source=None, target=self.executable.target, **stated)

    @cached_property
    def loaded(self) -> list[object]:
        """What the `--load` files define."""
        defined: list[object] = []
        for script in self.scripts:
            try:
                defined += runpy.run_path(script).values()
            except Error:
                raise
            except Exception as error:  # it is the user's own code
                raise CompileError(
                    f"cannot load {script}: {type(error).__name__}: {error}"
                ) from error
        return defined

    @cached_property
    def options(self) -> Options:
        if self.is_saved:
            return self.original.options
        return self.variant.options if self.file else self.given_options

    @cached_property
    def given_options(self) -> Options:
        loaded = [x for x in self.loaded if isinstance(x, CapsuleModule)]
        return Options(
            self.profile,
            target_for(self.device, self.target) if self.device else self.target,
            self.dims,
            open_constants(self.constants),
            self.settings,
            self.provider,
            self.assurance,
            self.fallback,
            [*self.modules, *loaded],
        )

    @property
    def runs_on(self) -> str:
        return self.device or first_device(
            (self.executable if self.is_saved else self.options.policy).device
        )

    @property
    def passes(self) -> dict[str, Pass]:
        from tensmith.pipeline import PASSES

        return registry(PASSES.values(), (x for x in self.loaded if isinstance(x, Pass)))

    def steps(self, pipeline: str) -> list[Step]:
        return parse_pipeline(pipeline, self.passes) if pipeline else []

    def compile(self) -> Program:
        return make_program(self.executable, self.runs_on, self.threads, self.timing)

    def call(self, program: Program, inputs: Mapping[str, Any]) -> tuple[Program, Any]:
        """The program that takes the call, and its results. It is a variant if a model's guard
        fails during the call."""
        if self.is_saved or not self.opened.inputs:
            return program, program.run(inputs)
        from tensmith.driver import compile_program  # late, as above

        def attempt(failures: Sequence[Failure]) -> tuple[Program, Any]:
            if not failures:
                return program, program.run(inputs)
            new = import_variant(self.opened, self.given_options, inputs, self.entry, failures)
            where = self.runs_on, self.threads, self.timing
            variant = compile_program(new.module, new.options, *where)
            return variant, variant.run(inputs)

        return until_taken(attempt)


def read_array(name: str, path: str) -> Array:
    """An argument, from a .npy file or by its name from a .npz file."""
    try:
        with open(path, "rb") as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read())
            if file.read(6) != b"\x93NUMPY" and not zipfile.is_zipfile(file):
                raise ValueError("it is not a .npy or .npz file")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            if name not in loaded:
                raise ValueError(f"it has no array of that name, only {', '.join(loaded)}")
            return np.asarray(loaded[name])
    except Exception as error:  # NumPy, zipfile and zlib have error types of their own
        raise InputError(f"cannot read argument '{name}' from {path}: {cause_of(error)}") from None


def _refuse_flags(file: str | None, names: Collection[str]) -> None:
    context = click.get_current_context()
    for flag in context.command.params:
        is_given = context.get_parameter_source(flag.name or "") is ParameterSource.COMMANDLINE
        if is_given and flag.name in names:
            raise click.UsageError(f"{file} is compiled already: give {flag.opts[0]} to build")


def subcommand(needs_file: bool = True) -> Callable[[Callable[..., None]], click.Command]:
    """Makes `function(job, its own flags...)` a command that takes FILE and the shared flags."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def with_job(**flags: Any) -> None:
            flags["inputs"] = flags.get("files", {})
            is_timed = flags.pop("is_timed", False)
            job = Job(**{name: flags.pop(name, None) for name in Job.__annotations__})
            function(job, **flags)
            if is_timed:
                print_timing(job.timing)

        command = click.command(function.__module__.rpartition(".")[2])(with_job)
        for flag in (click.argument("file", required=needs_file), *_FLAGS):
            flag(command)
        return command

    return decorate
