"""Assembles PTX with NVIDIA's `ptxas`, which needs no GPU, and reads its report."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tensmith_dialect.errors import CompileError, ResourceError

_WHEELS = ("nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12")


@dataclass(frozen=True)
class Resources:
    """What one kernel uses: registers and local memory for a thread, shared memory for a block."""

    registers: int
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class Assembly:
    cubin: bytes
    resources: Mapping[str, Resources]  # by kernel


def _folders() -> Iterator[str | None]:
    for wheel in _WHEELS:
        try:
            files = importlib.metadata.files(wheel) or ()
        except importlib.metadata.PackageNotFoundError:
            continue
        yield from (str(Path(file.locate()).parent) for file in files if file.stem == "ptxas")
    yield None  # the PATH
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(name):
            yield os.path.join(home, "bin")


def find_ptxas() -> Path | None:
    """The first `ptxas` in the nvidia-cuda-nvcc wheel, on the PATH, or under CUDA_HOME."""
    found = (shutil.which("ptxas", path=folder) for folder in _folders())
    return next((Path(path) for path in found if path), None)


def assemble(ptx: str, target: str) -> Assembly:
    """The machine code for an architecture such as `sm_80`, and what each kernel uses."""
    if (ptxas := find_ptxas()) is None:
        raise ResourceError("a cubin needs NVIDIA's ptxas: pip install nvidia-cuda-nvcc")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        source.write_text(ptx, encoding="utf-8")
        command = [os.path.abspath(ptxas), "-v", f"-arch={target}", "-o", cubin.name, source.name]
        try:
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise ResourceError(f"{ptxas} cannot be run: {error.strerror}") from error
        report = (done.stdout + done.stderr).strip()
        if done.returncode != 0:
            raise CompileError(f"{ptxas} cannot assemble the code for {target}:\n{report}")
        return Assembly(cubin.read_bytes(), _read_report(report))


def _read_report(report: str) -> dict[str, Resources]:
    _, *parts = re.split(r"Compiling entry function '([^']+)'", report)
    units = (
        "registers",
        "bytes spill stores",
        "bytes spill loads",
        "bytes stack frame",
        "bytes smem",
    )
    return {
        kernel: Resources(*(_count(text, unit) for unit in units))
        for kernel, text in zip(parts[::2], parts[1::2], strict=True)
    }


def _count(text: str, unit: str) -> int:
    """ptxas does not mention what a kernel has none of."""
    found = re.search(rf"(\d+) {unit}", text)
    return int(found[1]) if found else 0
