"""Shows what a renderer is given. A compilation legalizes each kernel just before it prints it."""

from __future__ import annotations

from tensmith.backends.registry import backend_for
from tensmith.options import Options
from tensmith.passes.manager import define_pass
from tensmith_dialect.ir import Module


@define_pass("legalize")
def legalize(module: Module, options: Options) -> Module:
    """Turns the indices, masks and vector accesses of loop IR into ops on integers and pointers."""
    backend, functions = backend_for(options.target), module.functions.values()
    return module.with_functions(
        *(backend.legalized(x, options.target) for x in functions if x.is_kernel)
    )
