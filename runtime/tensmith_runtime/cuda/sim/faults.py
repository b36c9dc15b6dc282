"""What a kernel did wrong, and where."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensmith_dialect.errors import Error, Location
from tensmith_dialect.types import Array

from .lanes import EVERYONE, Mask, both
from .types import Triple

Kind = Literal["out-of-bounds", "misaligned", "unwritten", "race", "divergence", "trap"]


@dataclass
class Violation(Exception):
    """A fault as an instruction sees it. The scheduler makes a `KernelFault` of it."""

    kind: Kind
    message: str
    block: int  # counted within the batch
    thread: int
    address: int | None = None


def violation(kind: Kind, message: str, culprits: Mask, address: Array | None = None) -> Violation:
    """Blames the first of `culprits`, which is a mask over blocks and threads."""
    guilty, addresses = np.broadcast_arrays(
        both(culprits, EVERYONE), 0 if address is None else address
    )
    block, thread = map(int, np.argwhere(guilty)[0])
    at = None if address is None else int(addresses[block, thread]) % 2**64
    return Violation(kind, message, block, thread, at)


class KernelFault(Error):
    """A kernel did something whose result a GPU leaves undefined."""

    def __init__(
        self, cause: Violation, kernel: str, location: Location, block: Triple, thread: Triple
    ) -> None:
        at = "" if cause.address is None else f", address {cause.address:#x}"
        super().__init__(
            f"{cause.message} (kernel {kernel}, PTX line {location.line}, "
            f"block {block}, thread {thread}{at})",
            location,
        )
        self.kind, self.address = cause.kind, cause.address
        self.kernel, self.line, self.block, self.thread = kernel, location.line, block, thread
