"""Runs an Executable through a Driver. Every GPU and every simulator share all of this code."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensmith_dialect.dlpack import View
from tensmith_dialect.types import Array, element_of
from tensmith_runtime.allocations import count_while_alive
from tensmith_runtime.executable import Buffer, Executable
from tensmith_runtime.instructions import Instruction, Walk
from tensmith_runtime.program import Program

from .arguments import Arguments, Operand
from .array import DeviceArray, callers_stream
from .call import Call, numbers_of, resolve
from .driver import Device, Driver, Kernels
from .memory import Allocation, Apart, Arena, Fenced
from .replay import Graph, Replays, Start, Stretch, in_stretches
from .staging import Staging
from .status import check_status, cut_after_faults

_REMEMBERED_SIZES = 64
_REMEMBERED_STREAMS = 4  # each has a workspace
# A long loop ends soon after a fault. The wait for the status word is lost in this many launches.
_LAUNCHES_PER_CHECK = 1024


class _Lane(NamedTuple):
    """What the calls on one stream share. The stream's order keeps them apart."""

    staging: Staging
    replays: Replays


class GpuProgram(Program):
    """A call returns once its results are complete, unless all its arrays on the device are in the
    order of one stream of the caller's. `record` makes a graph of launches."""

    def __init__(
        self,
        executable: Executable,
        driver: Driver,
        kernels: Kernels,
        siblings: Sequence[Program] = (),
        record: Callable[[Sequence[Start]], Graph] | None = None,
    ) -> None:
        super().__init__(executable)
        self.driver, self._kernels = driver, kernels
        self._gpu = driver if isinstance(driver, Device) else None
        self._stretches = list[Stretch]()
        self._fallible, self._sure = (
            in_stretches(part, executable.launches, self._stretches)
            for part in cut_after_faults(executable)
        )
        self._resolve = functools.lru_cache(_REMEMBERED_SIZES)(
            lambda *bound: resolve(executable, dict(bound), kernels.max_blocks)
        )
        count_while_alive(self, "code", len(executable.code))
        self._count_constants(siblings)
        uploaded = {
            id(array): memory
            for other in siblings
            if isinstance(other, GpuProgram) and other.driver is driver
            for array, memory in zip(other.executable.constants, other._constants, strict=True)
        }
        self._constants: list[Allocation] = [
            uploaded.get(id(array)) or self._upload(array) for array in executable.constants
        ]
        fixed = {Buffer("constant", at): x.address for at, x in enumerate(self._constants)}
        lender = Fenced if self._gpu is None else Apart if self._gpu.lends_apart else Arena
        is_fallible = bool(self._fallible)
        self._lane = functools.lru_cache(_REMEMBERED_STREAMS)(
            lambda _: _Lane(
                Staging(executable, driver, fixed, lender(driver), is_fallible),
                Replays(kernels.launch, record),
            )
        )

    def _upload(self, array: Array) -> Allocation:
        memory = Allocation(self.driver, array.nbytes)
        self.driver.upload(memory.address, array)
        return memory

    def _on_device(self, array: Array) -> Operand:
        if self._gpu is None or not (element := element_of(array.dtype)):
            return array
        memory = self._upload(array)
        return DeviceArray(self._gpu, View(memory, memory.address, element, array.shape))

    def time_behind(self, work: Callable[[], None], inputs: Mapping[str, Any]) -> float:
        """The seconds of a call's launches, queued behind whatever `work` gives the GPU to do.
        While that lasts, the time that the host takes to launch them is hidden."""
        return sum(seconds for seconds, _ in self._measure(inputs, work))

    def _measure(
        self, inputs: Mapping[str, Any], work: Callable[[], None] = lambda: None
    ) -> Sequence[tuple[float, int]]:
        if self._gpu is None:
            return super()._measure(inputs)
        timings = [(0.0, 0)] * len(self.executable.launches)
        arguments = Arguments.checked(
            self.executable.signature, self._gpu, None, self._by_name(inputs)
        )
        call = self._resolve(*arguments.sizes.items())
        results = arguments.results(call.output_shapes, None)
        with self._lane(None).staging.staged(call, arguments, results) as walk:
            launches = (
                (position, functools.partial(self._kernels.launch, *start))
                for position in walk.launches(self.executable.host_program)
                for start in self._starts(call, [position], walk)
            )
            # An instruction may need a launch before it, and then nothing is prepared ahead.
            is_straight = not (self.executable.instructions or self.executable.loops)
            for batch in [[*launches]] if is_straight else ([x] for x in launches):
                work()
                times = self._gpu.time([launch for _, launch in batch])
                for (position, _), time in zip(batch, times, strict=True):
                    seconds, runs = timings[position]
                    timings[position] = seconds + time, runs + 1
            check_status(self.executable, self.driver, walk.addresses)
        return timings

    def _execute(self, arguments: Sequence[Any], out: Sequence[Any] | None) -> Sequence[Any]:
        stream = callers_stream(self._gpu, (*arguments, *(out or ()))) if self._gpu else None
        with self._gpu.on(stream) if self._gpu else contextlib.nullcontext():
            checked = Arguments.checked(self.executable.signature, self._gpu, stream, arguments)
            call = self._resolve(*checked.sizes.items())
            results = checked.results(call.output_shapes, out)
            (staging, replays), starts = self._lane(stream), functools.partial(self._starts, call)
            with staging.staged(call, checked, results) as walk:

                def run(program: Sequence[Instruction]) -> Iterator[int]:
                    for at in walk.launches(program):
                        yield from replays.run(self._stretches[at], walk, starts)

                unchecked = 0
                for launches in run(self._fallible):
                    if (unchecked := unchecked + launches) >= _LAUNCHES_PER_CHECK:
                        check_status(self.executable, self.driver, walk.addresses)
                        unchecked = 0
                check_status(self.executable, self.driver, walk.addresses)
                collections.deque(run(self._sure), maxlen=0)
        return [results[at] for at in range(len(results))] if out is None else out

    def _starts(self, call: Call, positions: Iterable[int], walk: Walk) -> Iterator[Start]:
        """Each of these launches that has work to do, as the walk stands when its turn comes."""
        for position in positions:
            launch = self.executable.launches[position]
            planned = call.launches.get(position)
            blocks, sizes = planned or numbers_of(launch, walk.sizes, self._kernels.max_blocks)
            if blocks > 0:
                yield Start(launch, blocks, [walk.addresses[x] for x in launch.buffers], sizes)
