"""A whole model as a workload: where its file comes from, and how its result is checked."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from benchmarks.engines import onnxruntime_session
from benchmarks.exports import export_folder, written
from benchmarks.workload import Check, Draw, Workload, distance
from tensmith_dialect.types import Array

Writer: TypeAlias = Callable[[Path], None]

# It carries `--folder` to the engines' processes.
FOLDER_VARIABLE = "TENSMITH_BENCHMARK_MODELS"
# From one input to the next, the distances of two equally accurate engines differ by so much.
_AS_NEAR = 1.15


@dataclass(frozen=True)
class ZooFile:
    """NAME.onnx in the folder of models. One that is not there yet is written."""

    name: str
    write: Writer
    suffix: str = ".onnx"

    def path(self) -> str:
        folder = Path(os.environ.get(FOLDER_VARIABLE) or export_folder() / "zoo")
        return written(folder / f"{self.name}{self.suffix}", "benchmarks.zoo", self.name)


@dataclass(frozen=True)
class Model(Workload):
    """Most models have no float64 form, so the reference is ONNX Runtime's first result."""

    def reference(self) -> list[Array]:
        return self.result_of(str(self.path()))

    def result_of(self, path: str) -> list[Array]:
        inputs = self.draw().inputs
        return self.to_check(onnxruntime_session(path, (*inputs,), 1)(*inputs.values()))


@dataclass(frozen=True, kw_only=True)
class QuantizedModel(Model):
    """Two engines round to different integers here and there, and the layers amplify that. So each
    is held against the float `original`, and `tolerance` counts in ONNX Runtime's distances."""

    original: Model

    def reference(self) -> list[Array]:
        return self.result_of(str(self.original.path()))

    def limit(self, reference: list[Array]) -> float:
        return self.tolerance * max(map(distance, super().reference(), reference))


def model(
    name: str,
    write: Writer,
    inputs: Mapping[str, Draw],
    target: float,
    tolerance: float = 1e-4,
    error: Callable[[Array, Array], float] = distance,
) -> Model:
    file, check = ZooFile(name, write), Check(error, "ONNX Runtime")
    return Model(name, file, target, inputs, onnx=file, check=check, tolerance=tolerance)


def quantized(
    original: Model, suffix: str, write: Writer, target: float, inputs: Mapping[str, Draw] = {}
) -> Model:
    file = ZooFile(f"{original.name}_{suffix}", write)
    return QuantizedModel(
        file.name,
        file,
        target,
        inputs or original.inputs,
        onnx=file,
        check=Check(distance, "the float model"),
        tolerance=_AS_NEAR,
        original=original,
    )
