"""The program of a module that changes its buffers or its arguments."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensmith_dialect.errors import InputError
from tensmith_dialect.signature import Signature, Tensor, as_array
from tensmith_dialect.types import Array
from tensmith_runtime import Program


class StatefulProgram(Program):
    """It keeps the buffers between calls, and gives only what the module returns. What is saved
    of it is the program within, which takes the buffers and gives all that has changed too."""

    def __init__(
        self, program: Program, state: Mapping[str, Array], changed: Sequence[str]
    ) -> None:
        self._program, self._changed = program, changed
        self.state = {name: np.array(array, order="C") for name, array in state.items()}
        self._one_call = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(x for x in self._program.inputs if x.name not in self.state)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._program.outputs[: -len(self._changed)]

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if positional:
            by_position = Signature(self.inputs[: len(positional)])
            given = zip(by_position.inputs, by_position.arrange(positional, {}), strict=True)
            for input, value in given:
                if named.setdefault(input.name, value) is not value:
                    raise InputError(f"argument '{input.name}' was given twice")
        return self.run(named)

    def run(self, inputs: Mapping[str, Any], out: Any = None) -> Any:
        if not isinstance(inputs, Mapping):
            raise InputError(f"expected a mapping of names to arrays, not {type(inputs).__name__}")
        if out is not None:
            raise InputError("a program that changes buffers or arguments takes no out")
        with self._one_call:
            arguments = {**self.state, **inputs}
            changed = {
                name: as_array(arguments[name], f"argument '{name}'")
                for name in self._changed
                if name in arguments
            }
            # One that is read-only stays as it is, to be refused.
            laid_out = {
                name: np.require(x, requirements=["C", "A"])
                for name, x in changed.items()
                if x.flags.writeable
            }
            returned = self._program.run(arguments | laid_out)
            returned = returned if isinstance(returned, tuple) else (returned,)
            results = returned[: -len(self._changed)]
            for name, result in zip(self._changed, returned[len(results) :], strict=True):
                if result is not changed[name]:  # it was not donated
                    changed[name][...] = result
        return results[0] if len(results) == 1 else results

    def _measure(self, inputs: Mapping[str, Any]) -> Sequence[tuple[float, int]]:
        copies = {name: array.copy() for name, array in self.state.items()}
        return self._program._measure({**copies, **inputs})
