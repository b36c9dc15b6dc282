"""The past keys and values of one conversation with a program that `keep_past` compiled."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.dlpack import CPU
from tensmith_dialect.errors import CompileError, FailedGuard, InputError, ResourceError
from tensmith_dialect.signature import PAST_CAPACITY, PAST_LENGTH, Signature, Tensor, observed_name
from tensmith_dialect.types import Array

from .arrays import empty_together

if TYPE_CHECKING:
    from .program import Program

_CAPACITY = sizes.symbol(PAST_CAPACITY)
# Buffers grow by half and by so many rows, so a row moves about twice however long they get.
_SPARE_ROWS = 64


def _axis(buffer: Tensor) -> int:
    return buffer.type.shape.index(_CAPACITY)


def _rows(buffer: Tensor, array: Array, count: int) -> Array:
    return array[(*[slice(None)] * _axis(buffer), slice(count))]


def _others(buffer: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[: _axis(buffer)], *shape[_axis(buffer) + 1 :])


def _is_on_host(argument: Any) -> bool:
    return not hasattr(argument, "__dlpack_device__") or argument.__dlpack_device__()[0] == CPU


class Conversation:
    """Calls like its program, but holds the past itself. Its calls take turns."""

    def __init__(self, program: Program, past: Mapping[str, Any] | None = None) -> None:
        signature = program.executable.signature
        if not signature.keeps_past:
            raise CompileError("this program keeps no past: compile it with keep_past=True")
        self.program, self._lock = program, threading.Lock()
        self._pasts = [x for x in signature.inputs if x.donate is not None]
        self.inputs = signature.required[: -1 - len(self._pasts)]
        self.outputs = signature.outputs[: -1 - len(self._pasts)]
        self._known = Signature((*self.inputs, signature.required[-1]))
        self._types = {x.type: x for x in self._pasts}
        # Each `need` of the guards that say `capacity >= need`.
        conditions = (x.condition for x in (*signature.guards, *program.executable.checks))
        needs = (_CAPACITY - x.left + x.right for x in conditions if x.relation == "ge")
        self._needs = {need for need in needs if PAST_CAPACITY not in sizes.names(need)}
        self._buffers: dict[str, Any] = {}
        self._length = self._capacity = 0
        if past is not None:
            self._start_from(past)

    def __reduce__(self) -> tuple[object, ...]:
        return Conversation, (self.program, self.past or None)

    def __repr__(self) -> str:
        return f"<Conversation of length {self._length}>"

    @property
    def length(self) -> int:
        """The rows of the past: so many tokens it has seen."""
        return self._length

    @property
    def past(self) -> dict[str, Array]:
        """Copies of the past, by the inputs' names. There are none before the first call."""
        with self._lock:
            return {name: rows.copy() for name, rows in self._live().items()}

    def reset(self, length: int = 0) -> None:
        """Forgets all but the first `length` tokens. The memory stays, for those to come."""
        with self._lock:
            if not isinstance(length, Integral) or not 0 <= length <= self._length:
                raise InputError(f"the length must be from 0 to {self._length}, not {length!r}")
            self._length = int(length)

    def run(self, inputs: Mapping[str, Any]) -> Any:
        """A call by name."""
        if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
            raise InputError(f"expected a mapping of names to arrays, not {type(inputs).__name__}")
        return self(**inputs)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        for name in sorted(named.keys() & {PAST_LENGTH, *(x.name for x in self._pasts)}):
            raise InputError(f"the conversation keeps '{name}', so a call does not give it")
        # Further names may be a seed or replace a model's defaults. The program checks those.
        needed = {x.name: named[x.name] for x in self.inputs if x.name in named}
        is_complete = len(positional) + len(needed) >= len(self.inputs)
        arguments = Signature(self.inputs).arrange(positional, needed if is_complete else named)
        with self._lock:
            marker = np.empty((self._length, 0), bool)
            bound, named = self._sizes([*arguments, marker]), named | {PAST_LENGTH: marker}
            while True:
                self._make_room(bound)
                try:
                    results = self.program(*positional, **named, **self._buffers)
                    break
                except FailedGuard as error:  # only the run may give the new length
                    bound |= error.sizes
                    if self._rows_needed(bound) <= self._capacity:
                        raise
            self._length = int(results[-1])
        results = results[: len(self.outputs)]
        if all(map(_is_on_host, arguments)):
            results = tuple(map(np.asarray, results))  # only the buffers were on a GPU
        return results[0] if len(results) == 1 else results

    def _sizes(self, arguments: Sequence[Any]) -> dict[str, int]:
        """Those that the arguments give. Whether they agree is checked by the call."""
        arrays = [
            x if len(getattr(x, "shape", ())) == input.type.rank > 0 else input.accept(x)
            for input, x in zip(self._known.inputs, arguments, strict=True)
        ]
        seen = {
            observed_name(at, axis): int(arrays[at] if axis is None else arrays[at].shape[axis])
            for at, axis in self._known.observed
        }
        return {name: sizes.evaluate(x, seen) for name, x in self._known.derivations.items()}

    def _rows_needed(self, bound: dict[str, int]) -> int:
        known = (need for need in self._needs if sizes.names(need) <= bound.keys())
        return max([self._length, *(sizes.evaluate(need, bound) for need in known)])

    def _make_room(self, bound: dict[str, int]) -> None:
        needed = self._rows_needed(bound)
        shapes = {type: self._shape(x, bound) for type, x in self._types.items()}
        fits = bool(self._buffers) and needed <= self._capacity
        for type, x in self._types.items() if self._buffers else ():
            if _others(x, shapes[type]) != _others(x, held := self._buffers[x.name].shape):
                if self._length:
                    raise InputError(
                        f"this call needs '{x.name}' with the other sizes "
                        f"{_others(x, shapes[type])}, but the conversation has {_others(x, held)}: "
                        "reset it, or start another"
                    )
                fits = False
        if not fits:
            live = self._live() if self._length else {}
            self._allocate([shapes[x.type] for x in self._pasts], needed, live)

    def _shape(self, buffer: Tensor, bound: Mapping[str, int]) -> tuple[int, ...]:
        """A size that no other argument has stays as it is."""
        bound = {PAST_CAPACITY: 0, **bound}
        if missing := sizes.names_of(buffer.type.shape) - bound.keys():
            if not self._buffers:
                raise InputError(
                    f"no argument gives the size {min(missing)} of '{buffer.name}': start the "
                    "conversation from a past, which may have no rows"
                )
            held = zip(buffer.type.shape, self._buffers[buffer.name].shape, strict=True)
            bound = {str(size): actual for size, actual in held} | bound
        return buffer.type.concrete_shape(bound)

    def _live(self) -> dict[str, Array]:
        held = (x for x in self._pasts if self._buffers)
        return {x.name: _rows(x, np.asarray(self._buffers[x.name]), self._length) for x in held}

    def _allocate(
        self, shapes: Sequence[Sequence[int]], needed: int, rows: Mapping[str, Array]
    ) -> None:
        capacity = needed + needed // 2 + _SPARE_ROWS
        outlines = [
            ((*shape[: _axis(x)], capacity, *shape[_axis(x) + 1 :]), x.dtype)
            for x, shape in zip(self._pasts, shapes, strict=True)
        ]
        try:
            arrays = empty_together(outlines)
        except MemoryError:
            raise ResourceError(f"a past of {capacity} rows does not fit in memory") from None
        for x, array in zip(self._pasts, arrays, strict=True) if rows else ():
            _rows(x, array, rows[x.name].shape[_axis(x)])[...] = rows[x.name]
        placed = map(self.program._on_device, arrays)
        self._buffers = dict(zip((x.name for x in self._pasts), placed, strict=True))
        self._capacity = capacity

    def _start_from(self, past: Mapping[str, Any]) -> None:
        if not isinstance(past, Mapping):
            raise InputError(f"a past is a mapping of names to arrays, not {type(past).__name__}")
        signature = Signature(tuple(replace(x, donate=None) for x in self._pasts))
        arrays = [*map(Tensor.accept, signature.inputs, signature.arrange((), past))]
        length = signature.bind(arrays)[PAST_CAPACITY]
        rows = {x.name: array for x, array in zip(self._pasts, arrays, strict=True)}
        self._allocate([array.shape for array in arrays], length, rows)
        self._length = length
