"""Finds a back end by target or device, and imports it only then.

The back end that a row of `tensmith_runtime.devices` names is the folder of that name here, with a
`backend.BACKEND` and a `capsules.MODULE`.
"""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from tensmith.targets import Target, target_named
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module
from tensmith_dialect.support.arguments import check_choice, check_type
from tensmith_runtime.devices import DEVICES, HOST

from .artifacts.symbols import symbols_of

if TYPE_CHECKING:
    from .backend import Backend


def backend_named(name: str) -> Backend:
    backend: Backend = import_module(f"{__package__}.{name}.backend").BACKEND
    return backend


def backend_for(target: Target) -> Backend:
    return backend_named(target.device)


def source_of(module: Module, target: Target, symbols: Mapping[str, str] | None = None) -> str:
    """The text of the kernels that `symbols` names, by default all, in the back end's language."""
    backend, named = backend_for(target), symbols_of(module) if symbols is None else symbols
    kernels = ((named[name], backend.legalized(module.functions[name], target)) for name in named)
    return backend.render(kernels, target, module)


def target_for(device: str, target: str | None) -> str | None:
    """`target`, checked against the device, or else the device's own."""
    check_choice("device", device, list(DEVICES))
    check_type("the target", target, str | None, "a name")
    if target is None and device == HOST:  # a warm cache needs no back end
        return None
    if target is None:
        return backend_named(DEVICES[device].backend).default_target(device)
    if target_named(target).device != DEVICES[device].backend:
        raise CompileError(f"the target {target} is not one for the device '{device}'")
    return target
