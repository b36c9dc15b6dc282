"""The callable that users hold, whatever device it runs on."""

from __future__ import annotations

import itertools
import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith_dialect.errors import CompileError, InputError, ResourceError, did_you_mean
from tensmith_dialect.signature import Signature, Tensor, as_array
from tensmith_dialect.types import Array

from .allocations import count_while_alive
from .devices import DEVICES, first_device
from .executable import Executable
from .finalizers import interruptible
from .timing import Timing

if TYPE_CHECKING:
    from .conversation import Conversation


class _Counted:
    """The constants that came with one program, which its siblings may go on holding."""


class Program:
    """A compiled program. Its code never changes, and any number of threads may call it at once."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.timing = Timing()  # of compiling or loading it
        self._loaded_with: tuple[str | None, int | None] = None, None
        self._calls = itertools.count()  # without a seed; `next` is atomic

    def _count_constants(self, siblings: Sequence[Program]) -> None:
        """For the census, in which an array that several programs share counts once."""
        known = {key: counted for other in siblings for key, counted in other._counted.items()}
        arrays, own = {id(array): array for array in self.executable.constants}, _Counted()
        self._counted: dict[int, _Counted] = {key: known.get(key, own) for key in arrays}
        count_while_alive(
            own, "constants", sum(arrays[key].nbytes for key in arrays.keys() - known)
        )

    def __reduce__(self) -> tuple[object, ...]:
        from .saved import to_parts

        return _unpickled, (to_parts(self.executable), *self._loaded_with)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the code, weights and plan as one file for `tensmith_runtime.load`."""
        from .saved import save

        save(self.executable, path)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{input.name}: {input.type}" for input in self.inputs)
        outputs = ", ".join(str(output.type) for output in self.outputs)
        return f"<tensmith.Program ({inputs}) -> ({outputs}) for {self.executable.target}>"

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.executable.signature.required

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.executable.signature.outputs

    @property
    def plan(self) -> Mapping[str, Any]:
        return self.executable.plan

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Takes arguments by position or name. Gives one array, or a tuple of several."""
        return self._call_converted(positional, named)

    def run(self, inputs: Mapping[str, Any], out: Any = None) -> Any:
        """A call by name. `out` is an array, or a sequence or mapping of them, to write into."""
        arguments = self._by_name(inputs)
        buffers = None if out is None else self._arrange_out(out, arguments)
        if buffers is None or not self.executable.signature.open_outputs:
            return self._results(arguments, buffers)
        # Only the run gives the results' sizes, so they are copied once it has.
        signature, results = self.executable.signature, self._execute(arguments, None)
        copies = []
        for at, (output, result) in enumerate(zip(self.outputs, results, strict=True)):
            if at not in signature.donors:
                sized = replace(output, type=output.type.with_shape(result.shape))
                copies.append((writable(signature, sized, buffers[at], {}), result))
        for buffer, result in copies:
            buffer[...] = result
        return buffers[0] if len(buffers) == 1 else tuple(buffers)

    def conversation(self, past: Mapping[str, Any] | None = None) -> Conversation:
        """For a program compiled with `keep_past`: a callable that holds one past of its own."""
        from .conversation import Conversation  # late: it imports ctypes

        return Conversation(self, past)

    def _on_device(self, array: Array) -> Any:
        """The array, or a copy where calls find it without a transfer."""
        return array

    def time_launches(self, inputs: Mapping[str, Any]) -> list[float]:
        """The seconds that each launch takes in one call, over all the steps of its loops."""
        return [seconds for seconds, _ in self._measure(inputs)]

    def count_launches(self, inputs: Mapping[str, Any]) -> list[int]:
        """How often each launch runs in one call."""
        return [runs for _, runs in self._measure(inputs)]

    def _measure(self, inputs: Mapping[str, Any]) -> Sequence[tuple[float, int]]:
        raise CompileError("launches cannot be timed on this device")

    def _execute(self, arguments: Sequence[Any], out: Sequence[Any] | None) -> Sequence[Any]:
        """The results for arguments in the inputs' order, which are not checked yet."""
        raise NotImplementedError

    def _call_converted(self, positional: Sequence[Any], named: Mapping[str, Any] | None) -> Any:
        arguments = self.executable.signature.arrange(positional, named or {}, self._calls)
        return self._results(arguments, None)

    def _results(self, arguments: Sequence[Any], out: Sequence[Any] | None) -> Any:
        results = list(self._execute(arguments, out))
        for position, donor in self.executable.signature.donors.items():
            results[position] = arguments[donor]  # the caller's own object, not a view of it
        return results[0] if len(results) == 1 else tuple(results)

    def _by_name(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        if not isinstance(inputs, Mapping):
            raise InputError(f"expected a mapping of names to arrays, not {type(inputs).__name__}")
        return self.executable.signature.arrange((), inputs, self._calls)

    def _arrange_out(self, out: Any, arguments: Sequence[Any]) -> list[Any]:
        names = [output.name for output in self.outputs]
        donors = self.executable.signature.donors
        if isinstance(out, Mapping):
            if unknown := [name for name in out if name not in names]:
                hint = did_you_mean(str(unknown[0]), names)
                raise InputError(f"the program has no result '{unknown[0]}'{hint}")
            given = {**{names[at]: arguments[donor] for at, donor in donors.items()}, **out}
            out = [given[name] for name in names if name in given]
        buffers = list(out) if isinstance(out, list | tuple) else [out]
        if len(buffers) != len(names):
            raise InputError(f"out needs a buffer for each of: {', '.join(names)}")
        for position, donor in donors.items():
            if buffers[position] is not arguments[donor]:
                donated = self.executable.signature.inputs[donor].name
                raise InputError(
                    f"out '{names[position]}' must be the donated argument '{donated}'"
                )
        return buffers


def contiguous(input: Tensor, value: Any) -> Array:
    """An argument as kernels read it: row-major, aligned and in the machine's byte order."""
    try:
        return np.require(input.accept(value), input.dtype, ["C", "A", "E"])
    except MemoryError:
        raise ResourceError(f"a contiguous copy of '{input.name}' does not fit in memory") from None


def writable(signature: Signature, output: Tensor, value: Any, sizes: Mapping[str, int]) -> Array:
    """A caller's buffer for a result, checked."""
    array = as_array(value, f"out '{output.name}'")
    check_out(
        signature, output, array, sizes, array.flags.carray and not isinstance(value, np.generic)
    )
    return array


def check_out(
    signature: Signature, output: Tensor, array: Any, sizes: Mapping[str, int], is_writable: bool
) -> None:
    """For an array on any device."""
    shape = output.type.concrete_shape(sizes)
    if array.dtype != output.dtype or array.shape != shape:
        wrong = (at for at, (a, b) in enumerate(zip(array.shape, shape, strict=False)) if a != b)
        raise InputError(
            f"out '{output.name}': expected an array of {output.dtype} with shape {shape}, "
            f"got {array.dtype} with shape {array.shape}",
            notes=signature.pins_on((output, axis) for axis in wrong),
        )
    if not is_writable:
        raise InputError(f"out '{output.name}' must be writable, aligned and C-contiguous")


@interruptible
def load(
    source: Executable | str | os.PathLike[str],
    device: str | None = None,
    threads: int | None = None,
) -> Program:
    """Makes a saved program callable on `device`, by default the one that it was compiled for.

    The file is executable code: load only one that you trust.
    """
    timing = Timing()
    if isinstance(source, str | os.PathLike):
        from .saved import read

        with timing.stage("read"):
            source = read(source)
    elif not isinstance(source, Executable):
        raise CompileError(f"expected a saved program's path, not {type(source).__name__}")
    return make_program(source, device, threads, timing)


@interruptible
def make_program(
    executable: Executable,
    device: str | None = None,
    threads: int | None = None,
    timing: Timing | None = None,
    siblings: Sequence[Program] = (),
) -> Program:
    """`timing` has the stages that led to `executable`, and becomes the program's. `siblings` are
    programs for the same device that may have some of the same arrays as constants."""
    timing, found = timing or Timing(), DEVICES.get(device or first_device(executable.device))
    if found is None or found.backend != executable.device:
        raise CompileError(f"code for {executable.target} cannot run on the device '{device}'")
    with timing.stage("link"):
        program: Program = pkgutil.resolve_name(found.loader)(executable, threads, siblings)
    program.timing, program._loaded_with = timing, (device, threads)
    if siblings:
        program._calls = siblings[0]._calls
    return program


def _unpickled(
    parts: tuple[int, bytes, list[Array]], device: str | None, threads: int | None
) -> Program:
    from .saved import from_parts

    return make_program(from_parts(*parts), device, threads)
