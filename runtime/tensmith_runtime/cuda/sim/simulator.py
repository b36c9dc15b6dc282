"""The driver interface over the interpreter. It refuses the launches that a GPU would."""

from __future__ import annotations

import math
import operator
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensmith_dialect.errors import InputError, ResourceError, counted, did_you_mean
from tensmith_dialect.types import Array

from .counters import LaunchRecord
from .memory.heap import Heap
from .parser import Module, parse
from .program import Program, decode
from .scheduler import Launch, run
from .types import Triple

_KEPT_LAUNCHES = 1024
_MAX_GRID, _MAX_BLOCK, _MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
# The most that a block can ask for, by architecture. All the others have 99 KiB.
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227}


@dataclass(eq=False)
class LoadedModule:
    syntax: Module
    programs: dict[str, Program]
    addresses: dict[str, int]  # of its variables in global memory


def _check(launch: Launch, program: Program, architecture: int) -> None:
    name, block, parameters = program.name, launch.block, program.frame.parameters
    for what, extents, limits in (("grid", launch.grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
        if not all(0 < extent <= limit for extent, limit in zip(extents, limits, strict=True)):
            raise InputError(f"{name}: a {what} lies between (1, 1, 1) and {limits}, not {extents}")
    most = min(math.prod(program.bounds.get("maxntid", _MAX_BLOCK)), _MAX_THREADS)
    if math.prod(block) > most:
        raise InputError(f"{name} takes blocks of at most {most} threads, not {block}")
    if (required := (*program.bounds.get("reqntid", block), 1, 1)[:3]) != block:
        raise InputError(f"{name} takes blocks of {required}, not {block}")
    if len(launch.arguments) != len(parameters):
        expected = counted(len(parameters), "argument")
        raise InputError(f"{name} takes {expected}, not {len(launch.arguments)}")
    for argument, parameter in zip(launch.arguments, parameters, strict=True):
        bits = 8 * (parameter.size or 0)
        if not -(1 << bits) <= 2 * argument < 2 << bits:
            raise InputError(f"{argument} does not fit the {bits} bits of {parameter.name}")
    if launch.dynamic_shared_bytes < 0:
        raise InputError(f"{name} cannot have {launch.dynamic_shared_bytes} bytes of shared memory")
    shared = program.shared.static_bytes + launch.dynamic_shared_bytes
    if shared > (limit := 1024 * _SHARED_KIB.get(architecture, 99)):
        raise ResourceError(
            f"{name} needs {shared} bytes of shared memory, and sm_{architecture} has {limit}"
        )


def _bytes_of(array: Array) -> Array:
    if not array.flags.c_contiguous:
        raise InputError("only a contiguous array can be copied to or from the device")
    return array.reshape(-1).view(np.uint8)


class Simulator:
    """A `Driver` whose launches run at once. `launches` has the counters of the latest ones."""

    def __init__(self) -> None:
        self.launches: deque[LaunchRecord] = deque(maxlen=_KEPT_LAUNCHES)
        self._heap = Heap()
        # Reentrant, because a finalizer may free memory in the middle of any other call.
        self._lock = threading.RLock()

    def load(self, ptx: str) -> LoadedModule:
        syntax = parse(ptx)
        module = LoadedModule(syntax, {}, {})
        try:
            for variable in syntax.variables:
                if variable.space in ("global", "const"):
                    contents = variable.initial.ljust(variable.size or 0, b"\0")
                    address = module.addresses[variable.name] = self.allocate(len(contents))
                    self.upload(address, np.frombuffer(contents, np.uint8))
            module.programs = {k.name: decode(syntax, k, module.addresses) for k in syntax.kernels}
        except BaseException:
            self.unload(module)
            raise
        return module

    def unload(self, module: LoadedModule) -> None:
        module.programs.clear()
        while module.addresses:
            self.free(module.addresses.popitem()[1])

    def allocate(self, size: int) -> int:
        with self._lock:
            return self._heap.allocate(size)

    def free(self, address: int) -> None:
        with self._lock:
            self._heap.free(address)

    def upload(self, address: int, source: Array) -> None:
        self._heap.bytes_at(address, source.nbytes)[:] = _bytes_of(source)

    def download(self, target: Array, address: int) -> None:
        _bytes_of(target)[:] = self._heap.bytes_at(address, target.nbytes)

    def launch(
        self,
        module: LoadedModule,
        kernel: str,
        grid: Triple,
        block: Triple,
        arguments: Sequence[int],
        dynamic_shared_bytes: int = 0,
    ) -> None:
        launch = Launch(grid, block, list(map(operator.index, arguments)), dynamic_shared_bytes)
        self.launches.append(self.run(module, kernel, launch))

    def run(self, module: LoadedModule, kernel: str, launch: Launch) -> LaunchRecord:
        """It may be a sample of the blocks. With `BLANK` for its addresses it needs no data."""
        if (program := module.programs.get(kernel)) is None:
            hint = did_you_mean(kernel, module.programs)
            raise InputError(f"the module has no kernel '{kernel}'{hint}")
        _check(launch, program, module.syntax.architecture)
        with self._lock:
            return run(module.syntax, program, launch, self._heap)

    def synchronize(self) -> None:
        """A launch has ended by the time that it returns."""
