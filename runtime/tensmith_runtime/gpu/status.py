"""The status word, in which a kernel reports a fault such as an index out of range."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tensmith_dialect.details import WORDS
from tensmith_runtime.executable import Buffer, Executable
from tensmith_runtime.instructions import Instruction, Run, flattened

from .driver import Driver

STATUS = Buffer("status")


def cut_after_faults(executable: Executable) -> tuple[Sequence[Instruction], ...]:
    """The host program up to the last launch that can fail, and the rest."""
    program, launches = executable.host_program, executable.launches
    fallible = (
        at
        for at, each in enumerate(program, 1)
        if any(
            isinstance(x, Run) and STATUS in launches[x.launch].buffers for x in flattened([each])
        )
    )
    end = max(fallible, default=0)
    return program[:end], program[end:]


def read_number(driver: Driver, address: int, length: int) -> int:
    """An integer of so many bytes on the device, once the launches so far have ended."""
    number = np.zeros(1, f"i{length}")
    driver.download(number, address)
    return int(number[0])


def check_status(executable: Executable, driver: Driver, addresses: Mapping[Buffer, int]) -> None:
    """Raises the fault, if there was one. A call without a status word does not wait."""
    if STATUS in addresses and (status := read_number(driver, addresses[STATUS], 4)):
        launch, words = executable.launches[status - 1], np.zeros(WORDS, np.int64)
        if launch.details is not None:
            driver.download(words, addresses[launch.buffers[-1]])
        raise executable.failure(status, words.tolist())
