"""A compiled program that still lacks its constants, and says how each of them is made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np

from tensmith_dialect.attributes import Dense
from tensmith_dialect.errors import Location, ResourceError
from tensmith_dialect.parameters import check_parameter
from tensmith_dialect.support.ieee import ieee_arithmetic
from tensmith_dialect.types import Array, TensorType
from tensmith_runtime import Executable, Timing
from tensmith_runtime.arrays import empty_together

from .paging import copy_evicting, evict
from .sharing import shared
from .unpacking import Layout

_WORTH_EVICTING = 256 << 10  # bytes


@dataclass(frozen=True)
class Parameter:
    name: str
    type: TensorType
    location: Location | None


@dataclass(frozen=True)
class Blueprint:
    """Each source gives the next constant, or a blueprint all its results: it runs once."""

    executable: Executable
    sources: tuple[Dense | Parameter | Blueprint, ...]
    layouts: tuple[Layout | None, ...]  # of each constant

    def walk(self) -> Iterator[Blueprint]:
        yield self
        for source in self.sources:
            if isinstance(source, Blueprint):
                yield from source.walk()

    @ieee_arithmetic()
    def filled(
        self,
        constants: Mapping[str, Array],
        timing: Timing,
        held: Sequence[Array] = (),
        allocate: Callable[[int], Array] | None = None,
    ) -> Executable:
        """The program keeps the values that it gets here, whatever happens to the caller's.
        Where one equals a `held` constant of another program, the two share that array."""
        try:
            with timing.stage("weights"):
                executable = self._filled(constants, timing, bool(held), allocate)
                return self._with(shared(executable.constants, held)) if held else executable
        except MemoryError:
            raise ResourceError("the program's constants do not fit in memory") from None

    def _filled(
        self,
        constants: Mapping[str, Array],
        timing: Timing,
        borrow: bool,
        allocate: Callable[[int], Array] | None = None,
    ) -> Executable:
        """Every call streams the weights, so they lie together, for the sake of the TLB."""
        types = (type.stored for source in self.sources for type in _types_of(source))
        outlines = [(type.concrete_shape(), type.element.dtype) for type in types]
        # What is borrowed leaves its pages untouched. The runtime would keep the others as spares.
        room = starmap(np.empty, outlines) if borrow else empty_together(outlines, allocate)
        unfilled = iter(room)
        arrays: list[Array] = []
        for source in self.sources:
            if isinstance(source, Blueprint):
                results = [next(unfilled) for _ in _types_of(source)]
                _run_into(source._filled(constants, timing, borrow=True), results, timing)
                arrays += results
            else:
                arrays.append(_array_of(source, constants, next(unfilled), borrow))
        return self._with(arrays)

    def _with(self, arrays: Sequence[Array]) -> Executable:
        for array in arrays:
            array.flags.writeable = False
        return replace(self.executable, constants=tuple(arrays))


def _run_into(setup: Executable, results: list[Array], timing: Timing) -> None:
    """A mapped weight leaves memory as soon as it is packed, so that no model is there twice."""
    from tensmith_runtime.cpu import CpuProgram  # late: it loads LLVM

    large = {at for at, array in enumerate(setup.constants) if array.nbytes >= _WORTH_EVICTING}

    def evict_read(position: int) -> None:
        for buffer in setup.launches[position].buffers:
            if buffer.kind == "constant" and buffer.index in large:
                evict(setup.constants[buffer.index])

    with timing.stage("link"):
        program = CpuProgram(setup)
    program._run((), tuple(results), 0, evict_read)  # `run` would test each pair for an overlap


def _types_of(source: Dense | Parameter | Blueprint) -> list[TensorType]:
    if isinstance(source, Blueprint):
        return [output.type for output in source.executable.signature.outputs]
    return [source.type]


def _array_of(
    source: Dense | Parameter, constants: Mapping[str, Array], copy: Array, borrow: bool
) -> Array:
    if isinstance(source, Dense):
        array = source.array()
    else:
        array = constants[source.name]
        check_parameter(source.name, array, source.type, source.location)
    # A mapped file may align nothing. Neither x86-64 nor AArch64 minds that in a kernel's loads.
    if borrow and array.dtype == copy.dtype and array.flags.c_contiguous:
        return array.view()
    copy_evicting(array, copy)
    return copy
