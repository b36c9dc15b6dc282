"""Which of a kernel's tensors stay as they are while it runs, and so may come by `ld.global.nc`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tensmith.backends.source.uses import READ_ONLY, written_in
from tensmith_dialect.ir import Function, Module
from tensmith_dialect.ops.kernel import overwritten


def with_read_only(
    kernels: Iterable[tuple[str, Function]], module: Module
) -> Iterator[tuple[str, Function]]:
    """Legal kernels, each with the positions of those arguments. Besides what it writes itself,
    that leaves out each operand over which any of its launches puts a result."""
    aliased: dict[str, set[int]] = {}
    for op in (op for f in module.functions.values() for op in f.ops if op.name == "loop.launch"):
        lost = {op.operands[at] for at in overwritten(op.attributes).values()}
        positions = aliased.setdefault(op["kernel"], set())
        positions.update(at for at, x in enumerate(op.operands) if x in lost)
        positions.update(len(op.operands) + at for at in overwritten(op.attributes))
    for symbol, kernel in kernels:
        written, others = written_in(kernel.body), aliased.get(kernel.name, ())
        kept = [
            at for at, x in enumerate(kernel.arguments) if x not in written and at not in others
        ]
        yield symbol, replace(kernel, attributes={**kernel.attributes, READ_ONLY: kept})
