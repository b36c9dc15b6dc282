"""Checks a call's arguments, which may lie on the host or the device, and makes its results."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensmith_dialect.errors import InputError, ResourceError
from tensmith_dialect.signature import Signature, Tensor
from tensmith_dialect.types import Array
from tensmith_runtime.program import check_out, contiguous, writable

from .array import DeviceArray, device_array
from .driver import Device
from .streams import Stream

Operand: TypeAlias = Array | DeviceArray


@dataclass(frozen=True)
class Arguments:
    """Those of one call. `gpu` is None for a simulator, which takes only the host's arrays."""

    signature: Signature
    gpu: Device | None
    stream: Stream | None
    inputs: Sequence[Operand]
    sizes: Mapping[str, int]

    @staticmethod
    def checked(
        signature: Signature, gpu: Device | None, stream: Stream | None, values: Sequence[Any]
    ) -> Arguments:
        arrays = [_input(gpu, stream, *pair) for pair in zip(signature.inputs, values, strict=True)]
        sizes = signature.bind(arrays)
        if signature.donors and _may_overlap(arrays):
            signature.check_apart(arrays, overlap=_overlap)
        arrays = [
            array if isinstance(array, DeviceArray) else contiguous(input, array)
            for input, array in zip(signature.inputs, arrays, strict=True)
        ]
        return Arguments(signature, gpu, stream, arrays, sizes)

    def results(
        self, shapes: Mapping[int, tuple[int, ...]], out: Sequence[Any] | None
    ) -> dict[int, Operand]:
        """An array for each of these results: the caller's, a donated one or a new one."""
        donors, results = self.signature.donors, dict[int, Operand]()
        for at, shape in shapes.items():
            if out is None:
                results[at] = self.inputs[donors[at]] if at in donors else self.empty(at, shape)
                continue
            output = self.signature.outputs[at]
            result, others = self._output(output, out[at]), (*self.inputs, *results.values())
            if at not in donors and any(_overlap(result, x) for x in others):
                raise InputError(f"out '{output.name}' overlaps an input or another result")
            results[at] = result
        return results

    def empty(self, position: int, shape: tuple[int, ...]) -> Operand:
        """A new result. It lies on the device if any input does."""
        output = self.signature.outputs[position]
        if self.gpu and any(isinstance(x, DeviceArray) for x in self.inputs):
            return DeviceArray.empty(self.gpu, output.type.element, shape, self.stream)
        try:
            return np.empty(shape, output.dtype)
        except (MemoryError, ValueError):
            raise ResourceError(f"'{output.name}' does not fit in memory: {shape}") from None

    def _output(self, output: Tensor, value: Any) -> Operand:
        array = device_array(self.gpu, value, f"out '{output.name}'", self.stream)
        if array is None:
            return writable(self.signature, output, value, self.sizes)
        check_out(self.signature, output, array, self.sizes, array.view.writable and array.is_dense)
        return array


def _input(gpu: Device | None, stream: Stream | None, input: Tensor, value: Any) -> Operand:
    array = device_array(gpu, value, f"argument '{input.name}'", stream)
    if array is None:
        return input.accept(value)
    if array.dtype != input.dtype or len(array.shape) != input.type.rank:
        raise input.mismatch(array.dtype, array.shape)
    if input.donate is not None and not (array.view.writable and array.is_dense):
        raise input.unfit_donation()
    return array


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
