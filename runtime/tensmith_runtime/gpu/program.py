"""Runs an Executable through a Driver. Every GPU and every simulator share all of this code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensmith_dialect.dlpack import View
from tensmith_dialect.errors import InputError, ResourceError
from tensmith_dialect.ops.details import WORDS
from tensmith_dialect.signature import Tensor
from tensmith_dialect.types import Array, element_of
from tensmith_runtime.allocations import count_while_alive
from tensmith_runtime.executable import Buffer, Executable
from tensmith_runtime.instructions import Walk
from tensmith_runtime.program import Program, check_out, contiguous, writable

from .array import DeviceArray, device_array
from .call import Call, numbers_of, resolve
from .driver import TENSOR_ALIGNMENT, Device, Driver, Kernels
from .memory import Allocation, Apart, Arena, Fenced, Heap

Operand: TypeAlias = Array | DeviceArray

_STATUS = Buffer("status")
_REMEMBERED_SIZES = 64
# A long loop ends soon after a fault. The wait for the status word is lost in this many launches.
_LAUNCHES_PER_CHECK = 1024


class GpuProgram(Program):
    """A call returns once its results are complete, since it has to read the status word."""

    def __init__(
        self,
        executable: Executable,
        driver: Driver,
        kernels: Kernels,
        siblings: Sequence[Program] = (),
    ) -> None:
        super().__init__(executable)
        self.driver, self._kernels = driver, kernels
        self._gpu = driver if isinstance(driver, Device) else None
        lender = Fenced if self._gpu is None else Apart if self._gpu.lends_apart else Arena
        self._temporaries: Arena | Apart | Fenced = lender(driver)
        self._can_fail = any(_STATUS in launch.buffers for launch in executable.launches)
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
        call, arrays, results = self._prepare(self._by_name(inputs), None)
        timings = [(0.0, 0)] * len(self.executable.launches)
        with self._staged(call, arrays, results) as launches:
            # An instruction may need a launch before it, and then nothing is prepared ahead.
            is_straight = not (self.executable.instructions or self.executable.loops)
            for batch in [[*launches]] if is_straight else ([x] for x in launches):
                work()
                times = self._gpu.time([launch for _, launch in batch])
                for (position, _), time in zip(batch, times, strict=True):
                    seconds, runs = timings[position]
                    timings[position] = seconds + time, runs + 1
        return timings

    def _execute(self, arguments: Sequence[Any], out: Sequence[Any] | None) -> Sequence[Any]:
        call, arrays, results = self._prepare(arguments, out)
        with self._staged(call, arrays, results) as launches:
            for _, launch in launches:
                launch()
        return [results[at] for at in range(len(results))] if out is None else out

    def _prepare(
        self, arguments: Sequence[Any], out: Sequence[Any] | None
    ) -> tuple[Call, list[Operand], dict[int, Operand]]:
        """Checks a call, and gives its numbers, its inputs and the arrays for those results
        whose sizes are known."""
        inputs = self.executable.signature.inputs
        arrays = [self._input(*pair) for pair in zip(inputs, arguments, strict=True)]
        sizes, donors = self.executable.signature.bind(arrays), self.executable.signature.donors
        self.executable.signature.check_apart(arrays, overlap=_overlap)
        arrays = [
            array if isinstance(array, DeviceArray) else contiguous(input, array)
            for input, array in zip(inputs, arrays, strict=True)
        ]
        call = self._resolve(*sizes.items())
        on_device, results = any(isinstance(x, DeviceArray) for x in arrays), dict[int, Operand]()
        for at, shape in call.output_shapes.items():
            output = self.outputs[at]
            if out is None:
                result = (
                    arrays[donors[at]] if at in donors else self._empty(output, shape, on_device)
                )
            else:
                result = self._output(output, out[at], sizes)
                if at not in donors and any(
                    _overlap(result, x) for x in (*arrays, *results.values())
                ):
                    raise InputError(f"out '{output.name}' overlaps an input or another result")
            results[at] = result
        return call, arrays, results

    def _input(self, input: Tensor, value: Any) -> Operand:
        array = device_array(self._gpu, value, f"argument '{input.name}'")
        if array is None:
            return input.accept(value)
        if array.dtype != input.dtype or len(array.shape) != input.type.rank:
            raise input.mismatch(array.dtype, array.shape)
        if input.donate is not None and not (array.view.writable and array.is_dense):
            raise input.unfit_donation()
        return array

    def _output(self, output: Tensor, value: Any, sizes: Mapping[str, int]) -> Operand:
        array = device_array(self._gpu, value, f"out '{output.name}'")
        if array is None:
            return writable(self.executable.signature, output, value, sizes)
        check_out(
            self.executable.signature, output, array, sizes, array.view.writable and array.is_dense
        )
        return array

    def _empty(self, output: Tensor, shape: tuple[int, ...], on_device: bool) -> Operand:
        if self._gpu and on_device:
            return DeviceArray.empty(self._gpu, output.type.element, shape)
        try:
            return np.empty(shape, output.dtype)
        except (MemoryError, ValueError):
            raise ResourceError(f"'{output.name}' does not fit in memory: {shape}") from None

    @contextlib.contextmanager
    def _staged(
        self, call: Call, arrays: Sequence[Operand], results: dict[int, Operand]
    ) -> Iterator[Iterator[tuple[int, Callable[[], None]]]]:
        """Brings the inputs to the device, gives the launches to run, and fetches the results."""
        driver, donors = self.driver, self.executable.signature.donors
        operands = {Buffer("input", at): array for at, array in enumerate(arrays)}
        operands |= {Buffer("output", at): x for at, x in results.items() if at not in donors}
        operands |= {_STATUS: np.zeros(1, np.int32)} if self._can_fail else {}
        addresses = {Buffer("constant", at): c.address for at, c in enumerate(self._constants)}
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
        with self._temporaries.lend(call, lengths) as lent, contextlib.closing(heap):
            addresses |= lent
            for buffer, array in copied.items():
                if buffer.kind != "output":
                    self._bring(array, lent[buffer])
            try:
                yield self._launches(call, walk)
            except InputError:
                self._check_status(addresses)  # a bad index came first
                raise
            finally:
                driver.synchronize()  # no kernel may outlive the memory that it borrows
            self._check_status(addresses)
            for buffer, array in copied.items():
                is_donated = buffer.kind == "input" and buffer.index in donors.values()
                if buffer.kind == "output" or is_donated:
                    self._fetch(array, lent[buffer])
            on_device = any(isinstance(array, DeviceArray) for array in arrays)
            for at in self.executable.signature.open_outputs:
                shape = self.outputs[at].type.concrete_shape(walk.sizes)
                results[at] = self._empty(self.outputs[at], shape, on_device)
                self._fetch(results[at], addresses[Buffer("output", at)])

    def _bring(self, array: Operand, address: int) -> None:
        if isinstance(array, DeviceArray):
            array.copy_to(address)
        else:
            self.driver.upload(address, array)

    def _fetch(self, array: Operand, address: int) -> None:
        if isinstance(array, DeviceArray):
            array.fill_from(address)
        else:
            self.driver.download(array, address)

    def _launches(self, call: Call, walk: Walk) -> Iterator[tuple[int, Callable[[], None]]]:
        """Each launch that has work to do, with its position, as often as it is to run."""
        for done, position in enumerate(walk.launches(self.executable.host_program), 1):
            if done > len(self.executable.launches) and done % _LAUNCHES_PER_CHECK == 0:
                self._check_status(walk.addresses)
            launch = self.executable.launches[position]
            planned = call.launches.get(position)
            blocks, sizes = planned or numbers_of(launch, walk.sizes, self._kernels.max_blocks)
            if blocks > 0:
                addresses = [walk.addresses[buffer] for buffer in launch.buffers]
                start = functools.partial(self._kernels.launch, launch, blocks, addresses, sizes)
                yield position, start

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
        if self._can_fail and (status := self._read(addresses[_STATUS], 4)):
            launch, words = self.executable.launches[status - 1], np.zeros(WORDS, np.int64)
            if launch.details is not None:
                self.driver.download(words, addresses[launch.buffers[-1]])
            raise self.executable.failure(status, words.tolist())


def _overlap(a: Operand, b: Operand) -> bool:
    if isinstance(a, DeviceArray):
        return isinstance(b, DeviceArray) and a.overlaps(b)
    return not isinstance(b, DeviceArray) and np.shares_memory(a, b)
