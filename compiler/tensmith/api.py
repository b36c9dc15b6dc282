"""The functions that `import tensmith` offers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict, Unpack

from tensmith_dialect.errors import CompileError, InputError
from tensmith_dialect.ir import Module
from tensmith_dialect.parameters import fit_parameter
from tensmith_dialect.support.arguments import check_choice, listed
from tensmith_dialect.support.collector import rare_collections
from tensmith_runtime import Program, Timing
from tensmith_runtime.devices import HOST
from tensmith_runtime.finalizers import interruptible

from .backends.registry import target_for
from .capsules.registry import CapsuleModule
from .frontend.source import Source
from .frontend.specialize import Variant, import_variant, until_taken, variables_in
from .frontend.table import (
    MLIR_BYTECODE,
    Constants,
    Foreign,
    exported,
    has_front_end,
    open_constants,
    open_source,
    open_text,
)
from .frontend.variants import Compilation
from .options import Options
from .passes.manager import Pass, parse_pipeline, registry, run_pipeline
from .passes.progress import progress


class PolicyOptions(TypedDict, total=False):
    """What decides, beside the profile, which capsule runs each node."""

    settings: Mapping[str, str | bool]  # changes to the profile, such as {"winograd": True}
    provider: str  # "auto", "prefer:NAME" or "only:NAME"
    assurance: str  # "checked", or "trusted" to admit external code
    fallback: str  # "none"; or "reference", "onnxruntime" or "torch", for what nothing else runs
    modules: Sequence[CapsuleModule | str]  # to enable, such as "torch"


def parse(text: str | bytes) -> Module:
    """Parses IR text, StableHLO or linalg on tensors into a module. It also takes MLIR's
    bytecode."""
    if isinstance(text, bytes) and text.startswith(MLIR_BYTECODE):
        return load(text)
    if not isinstance(text, str):
        raise CompileError(f"parse takes IR text as a str, not {type(text).__name__}")
    return found if isinstance(found := open_text(text), Module) else _module_of(found)


def load(path: Foreign) -> Module:
    """Reads a module from a file of IR text, or from a model file together with its weights."""
    return _module_of(open_source(path))


def _module_of(source: Source) -> Module:
    module = import_variant(source, Options()).module
    source.weights.keep(source.weights)
    is_model = source.inputs or source.weights  # then other options or calls import it anew
    return replace(module, _origin=(source, module.functions)) if is_model else module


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
    return replace(checked, dims=dict(sizes), settings=dict(checked.settings))


@interruptible
def compile(
    source: Module | Foreign,
    *,
    profile: str = "default",
    device: str = HOST,
    target: str | None = None,
    threads: int | None = None,
    constants: Constants | None = None,
    dims: Mapping[str, int] | None = None,
    entry: str | None = None,
    keep_past: bool | Mapping[str, str] = False,
    examples: Any = None,
    **policy: Unpack[PolicyOptions],
) -> Program:
    """Compiles a module, a file or a framework's model into a callable `Program`.

    `constants` feeds `graph.parameter`, and binds arguments by name, which then leave the call's
    signature. `dims` fixes sizes. `target` is an LLVM CPU name or `sm_80` and the like; by default
    it is the device's own. `keep_past` leaves a decoder's keys and values to the program's
    conversations: all that it finds, or those inputs that it maps to their outputs. `examples`
    are the arguments that a `torch.nn.Module` is traced with, or a list of several calls'.
    """
    options = _options(profile, target_for(device, target), dims, constants, policy)
    timing = Timing()
    with progress(timing), rare_collections(), timing.stage("parse"):  # an import counts too
        opened = open_source(source if examples is None else exported(source, examples))
        if keep_past is not False:
            from .frontend.past import KeepingPast  # late: most programs need none of it

            opened = KeepingPast(opened, keep_past, options, entry)
        where = entry, device, threads, timing
        return opened.program(options, lambda x, given: Compilation(x, given, *where).program())


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    profile: str = "default",
    device: str = HOST,
    target: str | None = None,
    threads: int | None = None,
    **policy: Unpack[PolicyOptions],
) -> Any:
    """A function of ordinary NumPy code, compiled at its first call. Also a decorator."""
    _options(profile, target_for(device, target), None, None, policy)  # a wrong one fails here
    from .frontend.numpy.jitted import Jitted  # late: other sources need none of it

    where = partial(compile, profile=profile, device=device, target=target, threads=threads)
    jitted = partial(Jitted, compile=partial(where, **policy))
    return jitted if function is None else jitted(function)


def trace(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Module:
    """Traces NumPy code into a module. A `tensor_type` can stand in for an array argument."""
    from .frontend.numpy.tracing import Freedom, traced  # late: as above

    return traced(function, arguments, named, Freedom({}, hides_arrays=False)).module


def grad(
    source: Callable[..., Any] | Module | Foreign,
    /,
    argnums: int | Sequence[int] | None = None,
    *,
    wrt: str | Sequence[str] | None = None,
    has_aux: bool = False,
) -> Any:
    """Differentiates a scalar result. Given a function it returns one, and otherwise a module.

    `argnums` counts positional arguments, and is 0 by default. `wrt` names a module's arguments or
    parameters. With `has_aux` there are further results, which follow the gradients.
    """
    return _gradient(source, argnums, wrt, False, has_aux)


def value_and_grad(
    source: Callable[..., Any] | Module | Foreign,
    /,
    argnums: int | Sequence[int] | None = None,
    *,
    wrt: str | Sequence[str] | None = None,
    has_aux: bool = False,
) -> Any:
    """As `grad`, but the scalar itself comes first."""
    return _gradient(source, argnums, wrt, True, has_aux)


def _gradient(source: Any, argnums: Any, wrt: Any, value: bool, aux: bool) -> Any:
    from .frontend.gradient import Differentiated, Request  # late: most programs need none of it

    request = Request.of(argnums, wrt, value, aux)
    if not callable(source) or has_front_end(source):
        return _module_of(Differentiated(open_source(source), request))
    from .frontend.numpy.gradient import gradient_of

    return gradient_of(source, request, jit)


def run_passes(
    source: Module | Foreign,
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
    """Runs a pipeline such as `inline,fold{max-elements=64}`. `passes` can add your own."""
    from .pipeline import PASSES  # late: a warm cache needs no pass

    options = _options(profile, target, dims, constants, policy)
    added = listed("the passes", passes, object, "a pass")
    steps = parse_pipeline(pipeline, registry(PASSES.values(), added))
    opened = open_source(source)
    variant = import_variant(opened, options, entry=entry, variables=variables_in(steps))
    module = run_pipeline(variant.module, steps, variant.options)
    opened.weights.keep(opened.weights)
    return module


def interpret(
    source: Module | Foreign,
    inputs: Mapping[str, Any],
    *,
    constants: Constants | None = None,
    entry: str | None = None,
) -> Any:
    """Runs a program in the NumPy interpreter. `inputs` maps arguments' names to arrays.

    Given traced arrays as inputs or constants, it becomes a part of the function that is traced.
    """
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise InputError("interpret takes its inputs as a mapping of names to arrays")
    from .frontend.numpy.modules import inlined, is_traced  # late: as above

    if is_traced(inputs, constants):
        return inlined(open_source(source), inputs, constants, entry)
    options = Options(constants=open_constants(constants))
    opened = open_source(source)
    return until_taken(
        lambda failures: _interpret(
            import_variant(opened, options, inputs, entry, failures), inputs
        )
    )


def _interpret(variant: Variant, inputs: Mapping[str, Any]) -> Any:
    from tensmith_dialect.interpreter import Interpreter  # late: a warm cache needs no op

    module, arrays = variant.module, variant.options.constants
    bound = {
        port.name: fit_parameter(port.name, arrays[port.name], argument.tensor, None)
        for port, argument in zip(module.entry.inputs, module.entry.arguments, strict=True)
        if port.name in arrays and port.name not in inputs
    }
    results = Interpreter(module, arrays).donating({**bound, **inputs})
    return results[0] if len(results) == 1 else tuple(results)
