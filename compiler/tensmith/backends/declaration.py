"""A kernel without its loops: all that launch tables and the plan need to know of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.attributes import map_sizes
from tensmith_dialect.ir import Block, Function, Op, Port, Value
from tensmith_dialect.sizes import Call, Size
from tensmith_dialect.types import BufferType

from .registry import backend_for

# On a function that only declares a kernel: what `needs_of` found in its body.
_NEEDS = "loop.needs"


def is_declared(kernel: Function) -> bool:
    return _NEEDS in kernel.attributes


def needs_of(kernel: Function, target: Target) -> tuple[Size, int, bool]:
    """The bytes of scratch and of shared memory that its launch provides, and whether it polls."""
    stated: tuple[Size, int, bool] | None = kernel.attributes.get(_NEEDS)
    return stated or (
        *backend_for(target).memory(kernel),
        any(op.name == "loop.poll" for op in kernel.body.walk()),
    )


@dataclass(frozen=True)
class Declaration:
    buffers: Mapping[str, BufferType]
    attributes: Mapping[str, Any]

    @staticmethod
    def of(kernel: Function, target: Target) -> Declaration:
        pairs = zip(kernel.inputs, kernel.arguments, strict=True)
        buffers = {port.name: x.type for port, x in pairs if isinstance(x.type, BufferType)}
        return Declaration(buffers, {**kernel.attributes, _NEEDS: needs_of(kernel, target)})

    def function(self, name: str) -> Function:
        """It stands for the kernel in a module whose code is made elsewhere."""
        arguments = [Value(type, port) for port, type in self.buffers.items()]
        body = Block(arguments, [Op("func.return", (), {}, ())])
        return Function(name, body, tuple(map(Port, self.buffers)), (), self.attributes)

    def renamed(self, names: Mapping[str, str]) -> Declaration:
        """With other names for its sizes, which have to sort as the old ones do."""
        if all(old == new for old, new in names.items()):
            return self

        # Unlike `substitute` it simplifies nothing, so the sizes stay as a launch spells them.
        def atom(old: str) -> Size:
            if isinstance(old, Call):
                return Call.of(old.function, size(old.left), size(old.right))
            return sizes.symbol(names.get(old, old))

        def size(old: Size) -> Size:
            return sizes.map_atoms(old, atom)

        buffers = {port: replace(x, count=size(x.count)) for port, x in self.buffers.items()}
        passed = tuple(names.get(name, name) for name in self.attributes["loop.sizes"])
        return Declaration(
            buffers, {**map_sizes(dict(self.attributes), size), "loop.sizes": passed}
        )
