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


@dataclass(frozen=True)
class ZooFile:
    """NAME.onnx in the folder of models. One that is not there yet is written."""

    name: str
    write: Writer

    def path(self) -> str:
        folder = Path(os.environ.get(FOLDER_VARIABLE) or export_folder() / "zoo")
        return written(folder / f"{self.name}.onnx", "benchmarks.zoo", self.name)


@dataclass(frozen=True)
class Model(Workload):
    """Quantized models have no float64 form, so the reference is ONNX Runtime's first result."""

    def reference(self) -> list[Array]:
        inputs = self.draw().inputs
        return self.to_check(onnxruntime_session(str(self.path()), (*inputs,), 1)(*inputs.values()))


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
