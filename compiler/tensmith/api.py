"""The functions that `import tensmith` offers."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, Unpack

from tensmith_dialect.errors import CompileError, InputError
from tensmith_dialect.flat_loops import with_regions
from tensmith_dialect.interpreter import Interpreter
from tensmith_dialect.ir import Module
from tensmith_dialect.parameters import fit_parameter
from tensmith_dialect.support.arguments import check_choice, check_type, listed
from tensmith_dialect.support.collector import rare_collections
from tensmith_runtime import Program, Timing
from tensmith_runtime.finalizers import interruptible
from tensmith_runtime.program import make_program

from .capsules.registry import CapsuleModule
from .driver import compile_program, recall
from .frontend.importing import (
    compile_model,
    detached,
    import_model,
    keep_weights,
    model_in,
    with_weights,
)
from .options import Options, target_for
from .passes.manager import Pass, parse_pipeline, registry, run_pipeline
from .pipeline import PASSES
from .weights.sources import Bytes, Constants, FilePath, open_constants, read_text

if TYPE_CHECKING:
    from onnx import ModelProto

    from .weights.onnx.model import Model

Source: TypeAlias = "Module | FilePath | Bytes | ModelProto"


class PolicyOptions(TypedDict, total=False):
    """What decides, beside the profile, which capsule runs each node."""

    settings: Mapping[str, str | bool]  # changes to the profile, such as {"winograd": True}
    provider: str  # "auto", "prefer:NAME" or "only:NAME"
    assurance: str  # "checked", or "trusted" to admit external code
    fallback: str  # "none", or "reference" to let NumPy run what nothing else can
    modules: Sequence[CapsuleModule | str]  # to enable, such as "torch"


def _parse(text: str, *file: str) -> Module:
    from tensmith_dialect.text import parser  # late: an ONNX model needs no Lark

    return parser.parse(text, *file)


def parse(text: str) -> Module:
    """The module that IR text spells."""
    if not isinstance(text, str):
        raise CompileError(f"parse takes IR text as a str, not {type(text).__name__}")
    return _parse(text)


def load(path: FilePath | Bytes | ModelProto) -> Module:
    """The module in a file of IR text, or an ONNX model's, which brings its weights along."""
    if model := model_in(path):
        return detached(import_model(model, Options(), {}), model)
    if not isinstance(path, str | os.PathLike):
        raise CompileError(f"expected a module or a path, not {type(path).__name__}")
    return _parse(read_text(path), os.fspath(path))


def _open(
    source: Source,
    entry: str | None,
    options: Options,
    model: Model | None = None,
    arguments: Mapping[str, Any] = {},
) -> tuple[Module, Options]:
    """The module, and the options with the weights that came with it. `model` is the source's."""
    check_type("the entry", entry, str | None, "a function's name")
    if model:
        source = import_model(model, options, arguments)
    module = source if isinstance(source, Module) else load(source)
    module = module.with_functions(*map(with_regions, module.functions.values()))
    module = module if entry is None else module.with_entry(entry.removeprefix("@"))
    return module, with_weights(options, module)


def _options(
    profile: str,
    target: str | None,
    dims: Mapping[str, int] | None,
    constants: Constants | None,
    policy: PolicyOptions,
) -> Options:
    named = ("profile", "target", "dims", "constants", "entry")
    for name in policy:
        check_choice("option", name, [*named, *PolicyOptions.__annotations__])
    sizes = {} if dims is None else dims
    checked = Options(profile, target, sizes, open_constants(constants), **policy)
    # Copies, since a variant may be compiled after the caller has changed these.
    settings, modules = dict(checked.settings), tuple(checked.modules)
    return replace(checked, dims=dict(sizes), settings=settings, modules=modules)


@interruptible
def compile(
    source: Source,
    *,
    profile: str = "default",
    device: str = "cpu",
    target: str | None = None,
    threads: int | None = None,
    constants: Constants | None = None,
    dims: Mapping[str, int] | None = None,
    entry: str | None = None,
    **policy: Unpack[PolicyOptions],
) -> Program:
    """A callable program.

    `constants` feeds `graph.parameter`, and binds arguments by name, which then leave the call's
    signature. `dims` fixes sizes. `target` is an LLVM CPU name or `sm_80` and the like; by default
    it is the device's own.
    """
    options = _options(profile, target_for(device, target), dims, constants, policy)
    timing = Timing()

    def build(source: Source, options: Options, siblings: Sequence[Program] = ()) -> Program:
        with timing.stage("parse"):
            module, options = _open(source, entry, options)
        return compile_program(module, options, device, threads, timing, siblings)

    def rebuild(module_digest: str, options: Options) -> Program | None:
        executable = recall(module_digest, options, timing) if entry is None else None
        return None if executable is None else make_program(executable, device, threads, timing)

    with rare_collections(), timing.stage("parse"):  # an import counts as parsing
        if not (model := model_in(source)):
            return build(source, options)
        known: dict[str, object] = {"timing": timing}
        if device == "cpu":
            from tensmith_runtime.cpu import thread_count  # late: it loads LLVM

            known["threads"] = thread_count(threads)
        return compile_model(model, options, build, rebuild, known)


def run_passes(
    source: Source,
    pipeline: str,
    *,
    passes: Iterable[Pass] = (),
    profile: str = "default",
    target: str | None = None,
    constants: Constants | None = None,
    dims: Mapping[str, int] | None = None,
    entry: str | None = None,
    **policy: Unpack[PolicyOptions],
) -> Module:
    """The module after a pipeline such as `inline,fold{max-elements=64}`. `passes` adds more."""
    options = _options(profile, target, dims, constants, policy)
    added = listed("the passes", passes, object, "a pass")
    steps = parse_pipeline(pipeline, registry(PASSES.values(), added))
    model = model_in(source)
    module, options = _open(source, entry, options, model)
    return detached(keep_weights(module, run_pipeline(module, steps, options)), model)


def interpret(
    source: Source,
    inputs: Mapping[str, Any],
    *,
    constants: Constants | None = None,
    entry: str | None = None,
) -> Any:
    """The NumPy interpreter's results for arguments given by name: one array, or a tuple."""
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise InputError("interpret takes its inputs as a mapping of names to arrays")
    options = Options(constants=open_constants(constants))
    module, options = _open(source, entry, options, model_in(source), inputs)
    arrays = options.constants
    bound = {
        port.name: fit_parameter(port.name, arrays[port.name], argument.tensor, None)
        for port, argument in zip(module.entry.inputs, module.entry.arguments, strict=True)
        if port.name in arrays and port.name not in inputs
    }
    results = Interpreter(module, arrays).donating({**bound, **inputs})
    return results[0] if len(results) == 1 else tuple(results)
