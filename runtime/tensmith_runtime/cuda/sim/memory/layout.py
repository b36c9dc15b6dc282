"""Where a kernel's shared or local variables lie.

They are packed as on a GPU, which decides the banks. An address also names its variable in its
high bits, so running from one array into its neighbour is out of bounds.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.faults import violation
from tensmith_runtime.cuda.sim.lanes import Access, both, some
from tensmith_runtime.cuda.sim.parser import Variable

from .heap import check_alignment

_OFFSET_BITS = 22
_BIAS = 1 << _OFFSET_BITS - 1
_WIDEST_ACCESS = 32


class Layout:
    def __init__(self, space: str, variables: Sequence[Variable], dynamic_bytes: int = 0) -> None:
        self.space, self.variables = space, sorted(variables, key=lambda v: v.size is None)
        self.addresses: dict[str, int] = {}
        self.static_bytes = 0
        spans = [(0, 0)]  # the null pointer's
        for variable in self.variables:
            start = -(-self.static_bytes // variable.alignment) * variable.alignment
            self.addresses[variable.name] = (len(spans) << _OFFSET_BITS) + _BIAS + start
            spans.append(
                (start, start + (dynamic_bytes if variable.size is None else variable.size))
            )
            if variable.size is not None:
                self.static_bytes = start + variable.size
        self._starts, self._ends = np.array([*spans, (0, 0)]).T
        self.size = (int(self._ends.max()) // _WIDEST_ACCESS + 1) * _WIDEST_ACCESS

    def offsets(self, access: Access, what: str) -> Array:
        """Checks an access, and gives its offsets in bytes. Those of idle threads are anything."""
        address, what = access.address, f"{self.space} {what}"
        owner, offset = address >> _OFFSET_BITS, (address & 2 * _BIAS - 1) - _BIAS
        start, end = self._starts.take(owner, mode="clip"), self._ends.take(owner, mode="clip")
        if some(outside := both(access.mask, (offset < start) | (offset + access.width > end))):
            fault = violation("out-of-bounds", "", outside, address)
            place = self.describe(fault.address or 0)
            fault.message = f"out-of-bounds {what} of {access.width} bytes, {place}"
            raise fault
        check_alignment(access, what)
        return offset

    def describe(self, address: int) -> str:
        owner = address >> _OFFSET_BITS
        if not 0 < owner <= len(self.variables):
            return f"in no {self.space} variable"
        name, size = self.variables[owner - 1].name, self._ends[owner] - self._starts[owner]
        return f"at offset {address - self.addresses[name]} in the {size} bytes of {name}"
