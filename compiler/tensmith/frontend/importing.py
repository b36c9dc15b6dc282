"""What lets an ONNX model stand wherever a module can. `onnx` is imported when one turns up."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tensmith.options import Options
from tensmith.weights.sharing import Held
from tensmith.weights.sources import open_constants, open_model
from tensmith_dialect.ir import Function, Module
from tensmith_dialect.types import Array
from tensmith_runtime import Program

if TYPE_CHECKING:
    from tensmith.weights.onnx.model import Model

    from .onnx.specialize import Variant


@dataclass(frozen=True, eq=False)
class WeightedModule(Module):
    """A module that brings its parameters' values along. Its text leaves them out."""

    weights: Mapping[str, Array] = field(default_factory=dict, repr=False)
    # The model and what it was imported as. While that is the entry, it can be imported anew.
    origin: tuple[Model, Function] | None = field(default=None, repr=False)


def model_in(source: object) -> Model | None:
    """The ONNX model that a path, bytes, a `ModelProto` or an unchanged module stands for."""
    if isinstance(source, WeightedModule):
        model, function = source.origin or (None, None)
        is_unchanged = [*source.functions.values()] == [function] and not source.attributes
        return model if is_unchanged else None
    return open_model(source)


def import_model(model: Model, options: Options, arguments: Mapping[str, Any]) -> Module:
    """A module that takes these arguments, which may be some of a call's or none."""
    from .onnx.specialize import import_variant

    variant = import_variant(model, options, arguments)
    return replace(_module_of(variant), origin=(model, variant.function))


def detached(module: Module, model: Model | None) -> Module:
    """For a module that the caller gets: it keeps its weights, whatever happens to the files."""
    if model is not None:
        model.weights.keep(Held(()), model.weights)
    return module


def compile_model(
    model: Model,
    options: Options,
    build: Callable[[Module, Options, Sequence[Program]], Program],
    rebuild: Callable[[str, Options], Program | None],
    known: Mapping[str, object],
) -> Program:
    """`rebuild` gives the program for a module's digest, if the disk cache has it. `known` has
    the attributes that every variant will have."""
    from tensmith.cache.imports import ImportSlot

    from .onnx import program
    from .onnx.specialize import import_variant

    def build_variant(variant: Variant, options: Options, siblings: Sequence[Program]) -> Program:
        return build(_module_of(variant), options, siblings)

    def build_general() -> Program:
        slot = None
        if model.identity and not options.constants:  # a bound input may decide the graph
            slot = ImportSlot.of(model.weights, model.identity, dict(options.dims))
        weighted = replace(options, constants=open_constants(model.weights))
        if slot and (digest := slot.load()) and (found := rebuild(digest, weighted)):
            return found
        variant = import_variant(model, options, {})
        if slot:
            slot.store(_module_of(variant), variant.reads)
        return build_variant(variant, options, ())

    return program.compile_model(model, options, build_general, build_variant, known)


def _module_of(variant: Variant) -> WeightedModule:
    return WeightedModule({variant.function.name: variant.function}, {}, variant.weights)


def with_weights(options: Options, module: Module) -> Options:
    """The options, with the module's own weights under the caller's constants."""
    if not isinstance(module, WeightedModule):
        return options
    return replace(options, constants=open_constants([module.weights, options.constants]))


def keep_weights(before: Module, after: Module) -> Module:
    if not isinstance(before, WeightedModule):
        return after
    return WeightedModule(after.functions, after.attributes, before.weights)
