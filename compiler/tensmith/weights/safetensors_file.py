"""The tensors of a safetensors file, as arrays that map it. The library would copy each."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensmith_dialect.types import ELEMENTS, Array
from tensmith_runtime.mapping import map_file

_SPELLINGS = {"BOOL": "i1", "C64": "complex<f32>"} | {f"U{n}": f"ui{n}" for n in (8, 16, 32, 64)}


class SafetensorsFile:
    def __init__(self, path: str) -> None:
        from safetensors import safe_open

        with open(path, "rb") as file, safe_open(path, "numpy"):  # the library checks the header
            self.data = map_file(file)
        self.start = 8 + int.from_bytes(self.data[:8], "little")
        self.tensors: dict[str, Any] = json.loads(bytes(self.data[8 : self.start]))
        self.tensors.pop("__metadata__", None)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __getitem__(self, name: str) -> Array:
        tensor = self.tensors[name]
        kind, (start, end) = tensor["dtype"], tensor["data_offsets"]
        if (element := ELEMENTS.get(_SPELLINGS.get(kind, kind.lower()))) is None:
            raise ValueError(f"'{name}' has the element type {kind}, which is not supported")
        data = np.frombuffer(self.data, np.uint8, end - start, self.start + start)
        return data.view(element.dtype).reshape(tensor["shape"])
