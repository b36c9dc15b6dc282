"""What a workload is: a program, its data, and the form that each peer runs it in."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
import platformdirs

import tensmith
from examples.minilm.embed import download
from tensmith_dialect.ir import Module
from tensmith_dialect.types import Array

Draw: TypeAlias = Callable[[np.random.Generator], Array]
Form: TypeAlias = Callable[..., Any]

# XLA copies an argument that is less aligned than this.
_ALIGNMENT = 64
# Of the largest reference value: about a hundred roundings in f32.
TOLERANCE = 1e-5
CACHE = platformdirs.user_cache_path("tensmith-benchmarks")


def normal(*shape: int, scale: float = 1.0) -> Draw:
    return lambda random: random.standard_normal(shape, np.float32) * scale


def complex_normal(*shape: int) -> Draw:
    return lambda random: normal(*shape, 2)(random).view(np.complex64).reshape(shape)


def integers(*shape: int, low: int = 0, high: int) -> Draw:
    return lambda random: random.integers(low, high, shape)


def aligned(array: Array) -> Array:
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy


def greatest_error(result: Array, reference: Array) -> float:
    """Over the greatest reference value."""
    return float(np.abs(result - reference).max() / np.abs(reference).max())


def distance(result: Array, reference: Array) -> float:
    """In the 2-norm, over the reference's."""
    wide = reference.astype(np.float64)
    return float(np.linalg.norm(result - wide) / np.linalg.norm(wide))


@dataclass(frozen=True)
class Check:
    """How a result's error is measured, and what the reference is called."""

    error: Callable[[Array, Array], float] = greatest_error
    against: str = "float64"


@dataclass(frozen=True)
class HubFile:
    repository: str
    file: str

    def path(self) -> str:
        return download(self.repository, self.file)


@runtime_checkable
class ModelFile(Protocol):
    def path(self) -> str:
        """Where the model is, once it has been downloaded or exported."""


@dataclass(frozen=True)
class Data:
    """A workload's arrays. Every process draws the same ones."""

    inputs: dict[str, Array]
    constants: dict[str, Array]


@dataclass(frozen=True)
class Workload:
    """`source` is a file, or IR text. `target` is the goal for the fastest peer's time over ours.

    A form takes the inputs by position and the constants by name; `torch` and `jax` get their
    package first, and `scipy` and `ducc0` theirs and the number of threads. `onnx` is a model, or
    nodes in ONNX's text syntax that compute `y`, and `transformer` is that model's kind for ONNX
    Runtime's offline optimizer. A peer with no form does not take part.
    """

    name: str
    source: Path | ModelFile | str
    target: float
    inputs: Mapping[str, Draw]
    constants: Mapping[str, Draw] = field(default_factory=dict)
    numpy: Form | None = None
    torch: Form | None = None
    jax: Form | None = None
    scipy: Form | None = None
    ducc0: Form | None = None
    onnx: str | ModelFile | None = None
    transformer: str | None = None
    module: Any = None  # loads it as a PyTorch module
    trained: Any = None  # the model, where a call is a step of its training
    peer: str | None = None  # the engine that the ratio is taken against, if not the fastest
    jax_x64: bool = False
    traces: bool = False  # whether `tensmith.jit` takes the NumPy form as it is written
    checked: int = 1  # how many of its results are compared with the reference
    check: Check = field(default_factory=Check)
    tolerance: float = TOLERANCE
    peer_tolerance: float | None = None  # keeps less accurate peers in the race; never ours

    @property
    def jit(self) -> Form | None:
        return self.numpy if self.traces else None

    @property
    def model_file(self) -> ModelFile | None:
        return self.onnx if isinstance(self.onnx, ModelFile) else None

    def draw(self) -> Data:
        random = np.random.default_rng(0)
        return Data(
            {name: aligned(draw(random)) for name, draw in self.inputs.items()},
            {name: aligned(draw(random)) for name, draw in self.constants.items()},
        )

    def program(self) -> Path | Module:
        return tensmith.parse(self.source) if isinstance(self.source, str) else self.path()

    def path(self) -> Path:
        assert not isinstance(self.source, str)
        return self.source if isinstance(self.source, Path) else Path(self.source.path())

    def to_check(self, results: Array | Sequence[Array]) -> list[Array]:
        return [*results[: self.checked]] if isinstance(results, Sequence) else [results]

    def first_results(self, call: Form, arguments: Sequence[Array]) -> list[Array]:
        return self.to_check(call(*arguments))

    def limit(self, reference: list[Array]) -> float:
        """The greatest error of a result that is timed."""
        return self.tolerance

    def reference(self) -> list[Array]:
        """The results in float64: NumPy's form or SciPy's, or else the interpreter's."""
        data = self.draw()
        wide = Data(widened(data.inputs), widened(data.constants))
        if self.numpy:
            return self.to_check(self.numpy(*wide.inputs.values(), **wide.constants))
        if self.scipy:
            return self.to_check(self.scipy(import_module("scipy"), 1, *wide.inputs.values()))
        if isinstance(self.source, ModelFile):
            path = self.path()
            return _kept(path, wide.inputs, lambda: self._interpreted(wide.inputs, path))
        return self._interpreted(wide.inputs, wide.constants)

    def _interpreted(self, inputs: Mapping[str, Array], constants: Any) -> list[Array]:
        program = self.program()
        module = program if isinstance(program, Module) else tensmith.load(program)
        module = tensmith.parse(str(module).replace("f32", "f64"))
        return self.to_check(tensmith.interpret(module, inputs, constants=constants))


def _kept(model: Path, inputs: Mapping[str, Array], run: Callable[[], list[Array]]) -> list[Array]:
    """Interpreting a whole model is slow, so its results for these inputs stay on the disk."""
    given = {name: (x.dtype.str, x.shape, x.tobytes()) for name, x in inputs.items()}
    key = repr((str(model), model.stat().st_mtime_ns, given))
    file = CACHE / "references" / f"{hashlib.sha256(key.encode()).hexdigest()}.npz"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(new := file.with_suffix(f".{os.getpid()}.npz"), *run())
        new.replace(file)
    with np.load(file) as results:
        return [*results.values()]


def widened(arrays: Mapping[str, Array]) -> dict[str, Array]:
    wide = {"f": np.float64, "c": np.complex128}
    return {name: a.astype(wide.get(a.dtype.kind, a.dtype)) for name, a in arrays.items()}
