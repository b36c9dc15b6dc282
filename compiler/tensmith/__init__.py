"""Tensmith compiles tensor programs for CPUs and GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

from tensmith_dialect.errors import CompileError, Error, InputError, ResourceError
from tensmith_dialect.ir import Module
from tensmith_runtime import Program, Timing, allocation_census

if TYPE_CHECKING:
    from tensmith_dialect.builder import Builder, rewrite_graphs

    from .api import compile, grad, interpret, jit, load, parse, run_passes, trace, value_and_grad
    from .frontend.builder import FunctionBuilder, tensor_type
    from .frontend.numpy.control import cond, fori_loop, scan, stop_gradient, while_loop
    from .passes.manager import Pass, define_pass
else:
    _HOMES = {
        **dict.fromkeys(("Builder", "rewrite_graphs"), "tensmith_dialect.builder"),
        **dict.fromkeys(("Pass", "define_pass"), ".passes.manager"),
        **dict.fromkeys(("FunctionBuilder", "tensor_type"), ".frontend.builder"),
        **dict.fromkeys(("cond", "fori_loop", "scan", "while_loop"), ".frontend.numpy.control"),
        "stop_gradient": ".frontend.numpy.control",
    }

    def __getattr__(name):
        """The back end is imported at its first use, since a command may not need it."""
        if name not in __all__:
            raise AttributeError(f"module 'tensmith' has no attribute '{name}'")
        home = _HOMES.get(name, ".api")
        return globals().setdefault(name, getattr(import_module(home, __name__), name))

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Builder",
    "CompileError",
    "Error",
    "FunctionBuilder",
    "InputError",
    "Module",
    "Pass",
    "Program",
    "ResourceError",
    "Timing",
    "allocation_census",
    "compile",
    "cond",
    "define_pass",
    "fori_loop",
    "grad",
    "interpret",
    "jit",
    "load",
    "parse",
    "rewrite_graphs",
    "run_passes",
    "scan",
    "stop_gradient",
    "tensor_type",
    "trace",
    "value_and_grad",
    "while_loop",
]
