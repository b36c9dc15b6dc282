"""The tensors of a GGUF file, as arrays that map it.

The gguf package names the formats. Its reader is not used: it follows a damaged count or offset
past the file's end, and builds arrays for every token of the vocabulary.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensmith_dialect.types import ELEMENTS, QUANTIZED, Array, labelled_bytes
from tensmith_runtime.mapping import map_file

_VERSIONS = (2, 3)  # version 1 has 32-bit counts
_UINT32, _STRING, _ARRAY = 4, 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_USUAL_ALIGNMENT = 32


class GgufFile:
    def __init__(self, path: str) -> None:
        try:
            from gguf import GGMLQuantizationType
        except ImportError:
            raise ValueError("that needs the gguf package: pip install gguf") from None
        self.formats = {kind.value: kind.name for kind in GGMLQuantizationType}
        with open(path, "rb") as file:
            self.data, self.at = map_file(file), 4
        if bytes(self.data[:4]) != b"GGUF":
            raise ValueError("it is not a GGUF file")
        version, tensors, settings = self._read("IQQ")
        if version and not version & 0xFFFF:
            raise ValueError("its byte order is not this machine's")
        if version not in _VERSIONS:
            raise ValueError(f"it is in version {version} of GGUF, and only 2 and 3 are read")
        self.alignment = _USUAL_ALIGNMENT
        for _ in range(settings):
            if (self._string(), kind := self._read("I")[0]) == (b"general.alignment", _UINT32):
                (self.alignment,) = self._read("I")
            else:
                self._skip(kind, 1)
        if not self.alignment:
            raise ValueError("its alignment is 0")
        self.tensors: dict[str, tuple[tuple[int, ...], int, int]] = {}
        for _ in range(tensors):
            if (name := self._string().decode()) in self.tensors:
                raise ValueError(f"it has two tensors named '{name}'")
            *extents, kind, offset = self._read(f"{self._read('I')[0]}QIQ")
            self.tensors[name] = tuple(extents[::-1]), kind, offset
        self.start = self.at + -self.at % self.alignment

    def _advance(self, count: int) -> int:
        start, self.at = self.at, self.at + count
        if self.at > len(self.data):
            raise ValueError("it is cut short or damaged: its header runs past its end")
        return start

    def _read(self, layout: str) -> tuple[Any, ...]:
        size = struct.calcsize(f"<{layout}")
        return struct.unpack_from(f"<{layout}", self.data, self._advance(size))

    def _string(self) -> bytes:
        return bytes(self.data[self._advance(*self._read("Q")) : self.at])

    def _skip(self, kind: int, count: int) -> None:
        if kind in _VALUE_BYTES:
            self._advance(count * _VALUE_BYTES[kind])
        elif kind not in (_STRING, _ARRAY):
            raise ValueError(f"it is damaged: {kind} is no type of a value")
        else:
            self.at = self._advance(8 * count)  # each takes that much at least
            for _ in range(count):
                if kind == _STRING:
                    self._advance(*self._read("Q"))
                else:
                    self._skip(*self._read("IQ"))

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __getitem__(self, name: str) -> Array:
        shape, code, offset = self.tensors[name]
        kind = self.formats.get(code, f"of type {code}")
        if element := QUANTIZED.get(kind.lower()):
            if not shape or shape[-1] % element.block:
                raise ValueError(f"'{name}' does not have whole blocks of {kind}")
            shape = *shape[:-1], shape[-1] // element.block * element.bytes
            dtype = labelled_bytes(element)
        elif element := ELEMENTS.get(kind.lower()):
            dtype = element.dtype
        else:
            known = ", ".join(map(str.upper, QUANTIZED))
            raise ValueError(f"'{name}' is {kind}, and the formats that are read are {known}")
        start, count = self.start + offset, math.prod(shape)
        if offset % self.alignment or start + count * dtype.itemsize > len(self.data):
            raise ValueError(f"it is cut short or damaged: '{name}' does not lie where it says")
        return np.frombuffer(self.data, dtype, count, start).reshape(shape)
