"""Runs an Executable through a Driver. Every GPU and every simulator share all of this code."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensmith_dialect.details import WORDS
from tensmith_dialect.dlpack import View
from tensmith_dialect.errors import InputError, ResourceError
from tensmith_dialect.signature import Tensor
from tensmith_dialect.types import Array, element_of
from tensmith_runtime.allocations import count_while_alive
from tensmith_runtime.executable import Buffer, Executable
from tensmith_runtime.instructions import Instruction, Run, Walk, flattened
from tensmith_runtime.program import Program, check_out, contiguous, writable

from .array import DeviceArray, callers_stream, device_array
from .call import Call, numbers_of, resolve
from .driver import TENSOR_ALIGNMENT, Device, Driver, Kernels
from .memory import Allocation, Apart, Arena, Fenced, Heap
from .replay import Graph, Replays, Start, Stretch, in_stretches
from .streams import Stream

Operand: TypeAlias = Array | DeviceArray

_STATUS = Buffer("status")
_REMEMBERED_SIZES = 64
_REMEMBERED_STREAMS = 4  # each has a workspace
# A long loop ends soon after a fault. The wait for the status word is lost in this many launches.
_LAUNCHES_PER_CHECK = 1024


class _Lane(NamedTuple):
    """What the calls on one stream share. The stream's order keeps them apart."""

    temporaries: Arena | Apart | Fenced
    replays: Replays


class _Prepared(NamedTuple):
    call: Call
    arrays: Sequence[Operand]
    results: dict[int, Operand]  # those whose sizes are known
    stream: Stream | None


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
        lender = Fenced if self._gpu is None else Apart if self._gpu.lends_apart else Arena
        self._lane = functools.lru_cache(_REMEMBERED_STREAMS)(
            lambda _: _Lane(lender(driver), Replays(kernels.launch, record))
        )
        self._stretches = list[Stretch]()
        self._fallible, self._sure = (
            in_stretches(part, executable.launches, self._stretches)
            for part in _cut_after_faults(executable)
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
        self._fixed = {Buffer("constant", at): x.address for at, x in enumerate(self._constants)}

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
        with self._staged(prepared := self._prepare(self._by_name(inputs), None)) as walk:
            launches = (
                (position, functools.partial(self._kernels.launch, *start))
                for position in walk.launches(self.executable.host_program)
                for start in self._starts(prepared.call, [position], walk)
            )
            # An instruction may need a launch before it, and then nothing is prepared ahead.
            is_straight = not (self.executable.instructions or self.executable.loops)
            for batch in [[*launches]] if is_straight else ([x] for x in launches):
                work()
                times = self._gpu.time([launch for _, launch in batch])
                for (position, _), time in zip(batch, times, strict=True):
                    seconds, runs = timings[position]
                    timings[position] = seconds + time, runs + 1
            self._check_status(walk.addresses)
        return timings

    def _execute(self, arguments: Sequence[Any], out: Sequence[Any] | None) -> Sequence[Any]:
        stream = callers_stream(self._gpu, (*arguments, *(out or ()))) if self._gpu else None
        with self._gpu.on(stream) if self._gpu else contextlib.nullcontext():
            call, _, results, _ = prepared = self._prepare(arguments, out, stream)
            replays, starts = self._lane(stream).replays, functools.partial(self._starts, call)
            with self._staged(prepared) as walk:

                def run(program: Sequence[Instruction]) -> Iterator[int]:
                    for at in walk.launches(program):
                        yield from replays.run(self._stretches[at], walk, starts)

                unchecked = 0
                for launches in run(self._fallible):
                    if (unchecked := unchecked + launches) >= _LAUNCHES_PER_CHECK:
                        self._check_status(walk.addresses)
                        unchecked = 0
                self._check_status(walk.addresses)
                collections.deque(run(self._sure), maxlen=0)
        return [results[at] for at in range(len(results))] if out is None else out

    def _prepare(
        self, arguments: Sequence[Any], out: Sequence[Any] | None, stream: Stream | None = None
    ) -> _Prepared:
        """Checks a call, and gives its numbers and its arrays."""
        signature = self.executable.signature
        inputs, donors = signature.inputs, signature.donors
        arrays = [self._input(*pair, stream) for pair in zip(inputs, arguments, strict=True)]
        sizes = signature.bind(arrays)
        if donors and _may_overlap(arrays):
            signature.check_apart(arrays, overlap=_overlap)
        arrays = [
            array if isinstance(array, DeviceArray) else contiguous(input, array)
            for input, array in zip(inputs, arrays, strict=True)
        ]
        call = self._resolve(*sizes.items())
        on_device, results = any(isinstance(x, DeviceArray) for x in arrays), dict[int, Operand]()
        for at, shape in call.output_shapes.items():
            output = self.outputs[at]
            if out is not None:
                result = self._output(output, out[at], sizes, stream)
                if at not in donors and any(
                    _overlap(result, x) for x in (*arrays, *results.values())
                ):
                    raise InputError(f"out '{output.name}' overlaps an input or another result")
            elif at in donors:
                result = arrays[donors[at]]
            else:
                result = self._empty(output, shape, on_device, stream)
            results[at] = result
        return _Prepared(call, arrays, results, stream)

    def _input(self, input: Tensor, value: Any, stream: Stream | None) -> Operand:
        array = device_array(self._gpu, value, f"argument '{input.name}'", stream)
        if array is None:
            return input.accept(value)
        if array.dtype != input.dtype or len(array.shape) != input.type.rank:
            raise input.mismatch(array.dtype, array.shape)
        if input.donate is not None and not (array.view.writable and array.is_dense):
            raise input.unfit_donation()
        return array

    def _output(
        self, output: Tensor, value: Any, sizes: Mapping[str, int], stream: Stream | None
    ) -> Operand:
        array = device_array(self._gpu, value, f"out '{output.name}'", stream)
        if array is None:
            return writable(self.executable.signature, output, value, sizes)
        check_out(
            self.executable.signature, output, array, sizes, array.view.writable and array.is_dense
        )
        return array

    def _empty(
        self, output: Tensor, shape: tuple[int, ...], on_device: bool, stream: Stream | None
    ) -> Operand:
        if self._gpu and on_device:
            return DeviceArray.empty(self._gpu, output.type.element, shape, stream)
        try:
            return np.empty(shape, output.dtype)
        except (MemoryError, ValueError):
            raise ResourceError(f"'{output.name}' does not fit in memory: {shape}") from None

    @contextlib.contextmanager
    def _staged(self, prepared: _Prepared) -> Iterator[Walk]:
        """Brings the inputs to the device, gives the walk to take, and fetches the results."""
        call, arrays, results, stream = prepared
        driver, donors, lane = self.driver, self.executable.signature.donors, self._lane(stream)
        operands = {Buffer("input", at): array for at, array in enumerate(arrays)}
        operands |= {Buffer("output", at): x for at, x in results.items() if at not in donors}
        operands |= {_STATUS: np.zeros(1, np.int32)} if self._fallible else {}
        addresses = {**self._fixed}
        copied: dict[Buffer, Operand] = {}
        for buffer, array in operands.items():
            if not (isinstance(array, DeviceArray) and array.is_dense):
                copied[buffer] = np.asarray(array)
            elif array.view.address % TENSOR_ALIGNMENT:
                copied[buffer] = array
            else:
                addresses[buffer] = array.view.address
        heap, pins = Heap(driver, exact=not self._gpu), self.executable.signature.pinned
        walk = Walk(
            {**call.sizes},
            addresses,
            functools.partial(self._checked_read, addresses),
            heap.allocate,
            pins,
        )
        lengths = {buffer: array.nbytes for buffer, array in copied.items()}
        # No kernel may outlive memory that it borrows, unless the stream's order protects that.
        is_in_order = stream and all(
            x.stream == stream for x in operands.values() if isinstance(x, DeviceArray)
        )
        settle: Callable[[], None] = (lambda: None) if is_in_order else driver.synchronize
        with lane.temporaries.lend(call, lengths) as lent, contextlib.closing(heap):
            addresses |= lent
            for buffer, array in copied.items():
                if buffer.kind != "output":
                    self._bring(array, lent[buffer])
            try:
                yield walk
            except InputError:
                self._check_status(addresses)  # a bad index came first
                raise
            finally:
                settle()
            for buffer, array in copied.items():
                is_donated = buffer.kind == "input" and buffer.index in donors.values()
                if buffer.kind == "output" or is_donated:
                    self._fetch(array, lent[buffer], settle)
            on_device = any(isinstance(array, DeviceArray) for array in arrays)
            for at in self.executable.signature.open_outputs:
                shape = self.outputs[at].type.concrete_shape(walk.sizes)
                results[at] = self._empty(self.outputs[at], shape, on_device, stream)
                self._fetch(results[at], addresses[Buffer("output", at)], settle)

    def _bring(self, array: Operand, address: int) -> None:
        if isinstance(array, DeviceArray):
            array.copy_to(address)
        else:
            self.driver.upload(address, array)

    def _fetch(self, array: Operand, address: int, settle: Callable[[], None]) -> None:
        if isinstance(array, DeviceArray):
            array.fill_from(address)
            settle()
        else:
            self.driver.download(array, address)

    def _starts(self, call: Call, positions: Iterable[int], walk: Walk) -> Iterator[Start]:
        """Each of these launches that has work to do, as the walk stands when its turn comes."""
        for position in positions:
            launch = self.executable.launches[position]
            planned = call.launches.get(position)
            blocks, sizes = planned or numbers_of(launch, walk.sizes, self._kernels.max_blocks)
            if blocks > 0:
                yield Start(launch, blocks, [walk.addresses[x] for x in launch.buffers], sizes)

    def _read(self, address: int, length: int) -> int:
        """An integer of so many bytes on the device, once the launches so far have ended."""
        number = np.zeros(1, f"i{length}")
        self.driver.download(number, address)
        return int(number[0])

    def _checked_read(self, addresses: Mapping[Buffer, int], address: int, length: int) -> int:
        """What follows a fault is unspecified, and must not steer the call."""
        self._check_status(addresses)
        return self._read(address, length)

    def _check_status(self, addresses: Mapping[Buffer, int]) -> None:
        if self._fallible and (status := self._read(addresses[_STATUS], 4)):
            launch, words = self.executable.launches[status - 1], np.zeros(WORDS, np.int64)
            if launch.details is not None:
                self.driver.download(words, addresses[launch.buffers[-1]])
            raise self.executable.failure(status, words.tolist())


def _cut_after_faults(executable: Executable) -> tuple[Sequence[Instruction], ...]:
    """The host program up to the last launch that can fail, and the rest."""
    program, launches = executable.host_program, executable.launches
    fallible = (
        at
        for at, each in enumerate(program, 1)
        if any(
            isinstance(x, Run) and _STATUS in launches[x.launch].buffers for x in flattened([each])
        )
    )
    end = max(fallible, default=0)
    return program[:end], program[end:]


def _may_overlap(arrays: Sequence[Operand]) -> bool:
    """It spares a training step the comparison of each parameter with every other."""
    spans = (
        (
            isinstance(x, DeviceArray),
            *(x.bounds() if isinstance(x, DeviceArray) else byte_bounds(x)),
        )
        for x in arrays
        if x.nbytes
    )
    return any(a[0] == b[0] and b[1] < a[2] for a, b in itertools.pairwise(sorted(spans)))


def _overlap(a: Operand, b: Operand) -> bool:
    if isinstance(a, DeviceArray):
        return isinstance(b, DeviceArray) and a.overlaps(b)
    return not isinstance(b, DeviceArray) and np.shares_memory(a, b)
