"""The capsule modules that come with Tensmith, and how others are found."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from importlib import import_module

from tensmith.capsules.capsule import GENERATED, REFERENCE
from tensmith.capsules.registry import CapsuleModule, Registry
from tensmith_dialect.errors import CompileError, hint_among
from tensmith_runtime.devices import backend_names

from . import reference

ENTRY_POINTS = "tensmith.capsules"


@cache
def _registry_of(backends: tuple[str, ...]) -> Registry:
    """Each back end's folder states its capsules, apart from all that generates its code."""
    stated = (import_module(f"tensmith.backends.{name}.capsules").MODULE for name in backends)
    return Registry.of([*stated, reference.MODULE])


def registry_with(modules: Iterable[CapsuleModule | str]) -> Registry:
    """The maintained modules, then the caller's. Nothing else is imported unless it is named."""
    extra = [module if isinstance(module, CapsuleModule) else _named(module) for module in modules]
    maintained = _registry_of(backend_names())
    registry = Registry.of([*maintained.modules, *extra]) if extra else maintained
    # Otherwise an audit could credit generated code with promises that it never made.
    for capsule in (capsule for module in extra for capsule in module.capsules):
        if capsule.provider in (GENERATED, REFERENCE):
            raise CompileError(
                f"the capsule {capsule.key}: the provider '{capsule.provider}' is Tensmith's own"
            )
    return registry


def _named(name: str) -> CapsuleModule:
    from . import libtorch, onnx_runtime  # late: most programs name none

    optional = {module.name: module for module in (libtorch.MODULE, onnx_runtime.MODULE)}
    if name in optional:
        return optional[name]
    from importlib.metadata import entry_points  # late: it scans every installed package

    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        known = sorted({*optional, *installed.names})
        hint = hint_among(name, known, "installed")
        raise CompileError(f"there is no optional capsule module '{name}'{hint}")
    try:
        module = installed[name].load()
    except Exception as error:  # it is another package's code
        raise CompileError(f"the capsule module '{name}' failed to load: {error}") from error
    if not isinstance(module, CapsuleModule):
        raise CompileError(f"the entry point '{name}' is not a CapsuleModule")
    return module
