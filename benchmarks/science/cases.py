"""What the numerical programs' workloads have in common."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workload import Draw, Workload

# Of the largest reference value, for programs in f64: some thousands of roundings.
F64_TOLERANCE = 1e-12


def uniform(*shape: int, dtype: Any = np.float64) -> Draw:
    return lambda random: random.random(shape, dtype)


def given(value: Any) -> Draw:
    return lambda random: np.asarray(value)


def program(name: str, inputs: Mapping[str, Draw], **fields: Any) -> Workload:
    path = Path(__file__).with_name("programs") / f"{name}.mlir"
    fields.setdefault("tolerance", F64_TOLERANCE)
    return Workload(name, path, 1.0, inputs, peer="xla", jax_x64=True, **fields)
