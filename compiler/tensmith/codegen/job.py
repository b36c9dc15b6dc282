"""One kernel's way from its request to LLVM's text, which is the same in every process."""

from __future__ import annotations

from tensmith.backends.declaration import Declaration
from tensmith.backends.registry import backend_for
from tensmith.lower.lowering import lower_kernel
from tensmith.lower.request import Request
from tensmith.passes import manager
from tensmith.targets import Target
from tensmith_dialect.ir import Block, Module
from tensmith_dialect.verifier import verify
from tensmith_runtime import Timing
from tensmith_runtime.executable import ENTRY_POINT


def printed(name: str, request: Request, target: Target, timing: Timing) -> tuple[Declaration, str]:
    """Its loops are dropped here, so a compilation holds those of one kernel at a time."""
    backend = backend_for(target)
    with timing.stage("lower"):
        module = Module.of(kernel := lower_kernel(name, request, target))
    if manager.VERIFY_EVERY_STEP:
        with timing.stage("verify"):
            verify(module)
    with timing.stage("emit"):
        legal, declaration = backend.legalized(kernel, target), Declaration.of(kernel, target)
        text = backend.render([(ENTRY_POINT, legal)], target, module)
        _free(kernel.body)
        _free(legal.body)
    return declaration, text


def _free(block: Block) -> None:
    """An op and its results are a cycle. Collecting those took a tenth of a compilation."""
    for op in block.ops:
        op.results = ()
        for region in op.regions:
            _free(region)
