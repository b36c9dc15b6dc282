"""Runs an Executable on this machine's CPU, through the native runtime."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tensmith_dialect.errors import InputError, ResourceError
from tensmith_dialect.signature import check_guard
from tensmith_dialect.types import Array

from . import _native, external
from .allocations import count_while_alive
from .executable import Executable
from .instructions import spelled
from .linker import link
from .program import Program, contiguous, writable
from .structures import OVERFLOW
from .tables import describe, details_in, run_time_sizes
from .threads import thread_count


class CpuProgram(_native.Caller, Program):
    def __init__(
        self, executable: Executable, threads: int | None = None, siblings: Sequence[Program] = ()
    ) -> None:
        Program.__init__(self, executable)
        self.threads = thread_count(threads)
        self._library = link(executable)
        self._callbacks = []
        launches, addresses = list(executable.launches), []
        for at, launch in enumerate(launches):
            if launch.external is None:
                addresses.append(self._library.addresses[launch.kernel])
            else:
                self._callbacks.append(external.callback_of(launch, launch.external))
                launches[at] = external.through(self._callbacks[-1], launch)
                addresses.append(_native.CALL_PYTHON)
        described = replace(executable, launches=tuple(launches))
        self._table = describe(described, addresses, self.threads)
        count_while_alive(self._library, "code", sum(map(len, {*executable.objects.values()})))
        self._count_constants(siblings)
        sides = executable.signature.inputs, self.outputs
        inputs, outputs = (tuple(t.dtype for t in side) for side in sides)
        self._attach(ctypes.addressof(self._table), inputs, outputs)

    def _measure(self, inputs: Mapping[str, Any]) -> Sequence[tuple[float, int]]:
        timings = np.zeros(len(self.executable.launches), "f8, i8")  # of tsm_timing
        self._run(self._convert(self._by_name(inputs)), None, timings.ctypes.data)
        return [(float(seconds), int(runs)) for seconds, runs in timings]

    def _convert(self, arguments: Sequence[Any]) -> tuple[Array, ...]:
        """One Python number among a decoder's sixty caches costs only its own conversion."""
        given, arrays, copied = list(arguments), list(arguments), []
        for at in self._unready(tuple(arguments)):
            input = self.executable.signature.inputs[at]
            given[at] = input.accept(arguments[at])
            arrays[at] = contiguous(input, given[at])
            copied += [at] * (arrays[at] is not given[at])
        # The native runtime sees the overlaps of all that was not copied.
        self.executable.signature.check_apart(given, copied)
        return tuple(arrays)

    def _execute(self, arguments: Sequence[Any], out: Sequence[Any] | None) -> Sequence[Any]:
        arrays = self._convert(arguments)
        if out is None:
            return self._run(arrays, None, 0)
        sizes, donors = self.executable.signature.bind(arrays), self.executable.signature.donors
        buffers = tuple(
            writable(self.executable.signature, o, value, sizes)
            for o, value in zip(self.outputs, out, strict=True)
        )
        for position, (output, buffer) in enumerate(zip(self.outputs, buffers, strict=True)):
            others = () if position in donors else (*arrays, *buffers[:position])
            if any(np.may_share_memory(buffer, other) for other in others):
                raise InputError(f"out '{output.name}' overlaps an input or another result")
        self._run(arrays, buffers, 0)
        return out

    def _fail(self, status: int, arrays: Sequence[Array], registers: bytes) -> NoReturn:
        if 0 < status <= len(self.executable.launches):
            raise self.executable.failure(status, details_in(self.executable, registers))
        sizes = self.executable.signature.bind(arrays)  # it raises for every wrong size
        self.executable.signature.check_apart(arrays)
        found = run_time_sizes(self.executable, registers)
        if status > 0:
            guard = self.executable.checks[status - len(self.executable.launches) - 1]
            check_guard(guard, sizes | found, self.executable.signature.pinned)
        cause = "sizes overflow 64 bits" if status == OVERFLOW else "tensors do not fit in memory"
        reached = {name: size for name, size in found.items() if size and name[0] != "$"}
        raise ResourceError(f"the call's {cause}{spelled(sizes | reached)}")
