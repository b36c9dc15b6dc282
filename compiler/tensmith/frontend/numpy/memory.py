"""NumPy's mutable memory, over the graph's immutable values.

A `Buffer` holds the value that some memory has now. An array is a buffer and a chain of views, so a
read applies the chain, and a write goes back through it and gives the buffer a new value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensmith_dialect.ir import Value

from .tracer import current, refusal


@dataclass(frozen=True)
class View:
    read: Callable[[Value], Value]
    # The whole, from its former value and the part's new one. None if NumPy's view is read-only.
    write: Callable[[Value, Value], Value] | None = None
    keeps_order: bool = True  # whether the strides still descend
    keeps_dense: bool = False  # whether contiguous memory stays so


class Buffer:
    def __init__(self, value: Value, is_ordered: bool = True) -> None:
        self.tracer = current()
        self.type = value.tensor
        self.is_ordered = is_ordered  # whether NumPy's would surely be C-contiguous
        self.is_reshaped = False  # whether a view relies on that
        # Those that may or may not be the same memory. A write to one leaves the others unknown.
        self.twins = [self]
        self._regions = self.tracer.writes[-1:]
        self._value: Value | None = value

    @property
    def is_in_scope(self) -> bool:
        is_open = all(any(x is y for y in self.tracer.writes) for x in self._regions)
        return is_open and self.tracer is current()

    @property
    def value(self) -> Value:
        if self._value is None:
            raise refusal(
                "an array and its reshape are both used after a write to one, and only strides "
                "would tell whether they share memory: reshape a .copy()"
            )
        return self._value

    def join(self, other: Buffer) -> None:
        """Makes this new buffer a twin of the other."""
        self.twins = other.twins
        self.twins.append(self)

    def read(self, views: Sequence[View]) -> Value:
        if not self.is_in_scope:
            raise refusal("a traced array is used outside the function that made it: return it")
        value = self.value
        for view in views:
            value = view.read(value)
        return value

    def write(self, views: Sequence[View], part: Value) -> None:
        wholes = [self.read(())]
        for view in views[:-1]:
            wholes.append(view.read(wholes[-1]))
        for view, whole in zip(views[::-1], wholes[::-1], strict=False):
            if view.write is None:
                raise refusal("the destination is a read-only view: write to a .copy()")
            part = view.write(whole, part)
        self.tracer.minds_layout |= self.is_reshaped
        for twin in self.twins:
            twin.assign(part if twin is self else None)

    def assign(self, value: Value | None) -> None:
        """A region notes what it replaces outside itself, so that its op can carry that."""
        regions = self.tracer.writes
        if regions and not any(regions[-1] is own for own in self._regions):
            regions[-1].setdefault(self, self._value)
        self._value = value

    def restore(self, value: Value | None) -> None:
        self._value = value
