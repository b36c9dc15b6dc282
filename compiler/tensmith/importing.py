"""What lets an ONNX model stand wherever a module can. `onnx` is imported when one turns up."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tensmith_dialect.ir import Function, Module
from tensmith_dialect.types import Array
from tensmith_runtime import Program

from .options import Options
from .sources import is_onnx_path, open_constants

if TYPE_CHECKING:
    from .onnx.model import Model
    from .onnx.specialize import Variant


@dataclass(frozen=True, eq=False)
class WeightedModule(Module):
    """A module that brings its parameters' values along. Its text leaves them out."""

    weights: Mapping[str, Array] = field(default_factory=dict, repr=False)
    # The model and what it was imported as. While that is the entry, it can be imported anew.
    origin: tuple[Model, Function] | None = field(default=None, repr=False)


def model_in(source: object) -> Model | None:
    """The ONNX model that a path, a `ModelProto` or an unchanged module stands for."""
    if isinstance(source, WeightedModule):
        model, function = source.origin or (None, None)
        is_unchanged = [*source.functions.values()] == [function] and not source.attributes
        return model if is_unchanged else None
    is_path = isinstance(source, str | os.PathLike) and is_onnx_path(source)
    if not is_path and type(source).__name__ != "ModelProto":
        return None
    from .onnx.model import Model

    return Model.read(source) if is_path else Model.of(source)  # type: ignore[arg-type]


def import_model(model: Model, options: Options, arguments: Mapping[str, Any]) -> Module:
    """A module that takes these arguments, which may be some of a call's or none."""
    from .onnx.specialize import import_variant

    variant = import_variant(model, options, arguments)
    return replace(_module_of(variant), origin=(model, variant.function))


def compile_model(
    model: Model,
    options: Options,
    build: Callable[[Module, Options], Program],
    rebuild: Callable[[str, Options], Program | None],
) -> Program:
    """`rebuild` gives the program for a module's digest, if the disk cache has it."""
    from .cache.imports import ImportSlot
    from .onnx import program
    from .onnx.specialize import import_variant

    def build_variant(variant: Variant) -> Program:
        return build(_module_of(variant), options)

    def build_general() -> Program:
        slot = None
        if model.identity and not options.constants:  # a bound input may decide the graph
            slot = ImportSlot.of(model.weights, model.identity, dict(options.dims))
        weighted = replace(options, constants=open_constants(model.weights))
        if slot and (known := slot.load()) and (found := rebuild(known, weighted)):
            return found
        variant = import_variant(model, options, {})
        if slot:
            slot.store(_module_of(variant), variant.reads)
        return build_variant(variant)

    return program.compile_model(model, options, build_general, build_variant)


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
