"""Gives each of a call's tensors an address on the device, and brings the results back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tensmith_dialect.errors import InputError
from tensmith_runtime.executable import Buffer, Executable
from tensmith_runtime.instructions import Walk

from .arguments import Arguments, Operand
from .array import DeviceArray
from .call import Call
from .driver import TENSOR_ALIGNMENT, Driver
from .memory import Apart, Arena, Fenced, Heap
from .status import STATUS, check_status, read_number


@dataclass(frozen=True)
class Staging:
    """For the calls on one stream, whose order lets them share the `temporaries`."""

    executable: Executable
    driver: Driver
    constants: Mapping[Buffer, int]
    temporaries: Arena | Apart | Fenced
    is_fallible: bool

    @contextlib.contextmanager
    def staged(
        self, call: Call, arguments: Arguments, results: dict[int, Operand]
    ) -> Iterator[Walk]:
        """Brings the inputs to the device, gives the walk to take, and fetches the results. It adds
        those to `results` whose sizes only the run gives."""
        executable, driver, signature = self.executable, self.driver, self.executable.signature
        donors, stream = signature.donors, arguments.stream
        operands = {Buffer("input", at): array for at, array in enumerate(arguments.inputs)}
        operands |= {Buffer("output", at): x for at, x in results.items() if at not in donors}
        operands |= {STATUS: np.zeros(1, np.int32)} if self.is_fallible else {}
        in_place, copied = _by_place(operands)
        addresses, heap = {**self.constants, **in_place}, Heap(driver, exact=not arguments.gpu)

        def read(address: int, length: int) -> int:
            """What follows a fault is unspecified, and must not steer the call."""
            check_status(executable, driver, addresses)
            return read_number(driver, address, length)

        walk = Walk({**call.sizes}, addresses, read, heap.allocate, signature.pinned)
        lengths = {buffer: array.nbytes for buffer, array in copied.items()}
        # No kernel may outlive memory that it borrows, unless the stream's order protects that.
        is_in_order = stream and all(
            x.stream == stream for x in operands.values() if isinstance(x, DeviceArray)
        )
        settle: Callable[[], None] = (lambda: None) if is_in_order else driver.synchronize
        with self.temporaries.lend(call, lengths) as lent, contextlib.closing(heap):
            addresses |= lent
            for buffer, array in copied.items():
                if buffer.kind != "output":
                    self._bring(array, lent[buffer])
            try:
                yield walk
            except InputError:
                check_status(executable, driver, addresses)  # a bad index came first
                raise
            finally:
                settle()
            for buffer, array in copied.items():
                is_donated = buffer.kind == "input" and buffer.index in donors.values()
                if buffer.kind == "output" or is_donated:
                    self._fetch(array, lent[buffer], settle)
            for at in signature.open_outputs:
                shape = signature.outputs[at].type.concrete_shape(walk.sizes)
                results[at] = arguments.empty(at, shape)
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


def _by_place(
    operands: Mapping[Buffer, Operand],
) -> tuple[dict[Buffer, int], dict[Buffer, Operand]]:
    """The addresses of those that kernels can use as they lie, and the others."""
    addresses, copied = dict[Buffer, int](), dict[Buffer, Operand]()
    for buffer, array in operands.items():
        if not (isinstance(array, DeviceArray) and array.is_dense):
            copied[buffer] = np.asarray(array)
        elif array.view.address % TENSOR_ALIGNMENT:
            copied[buffer] = array
        else:
            addresses[buffer] = array.view.address
    return addresses, copied
