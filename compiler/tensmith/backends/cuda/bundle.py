"""A bundle for NVIDIA's GPUs, with PTX, a cubin or CUDA C++ as its code."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, replace
from pathlib import Path

from tensmith.backends.artifacts import bundle
from tensmith.backends.artifacts.bundle import MANIFEST, Code
from tensmith_runtime.cuda.driver import dynamic_part
from tensmith_runtime.executable import Executable

from .ptxas import Resources, assemble

_PTX, _CUBIN, _SOURCE = "kernels.ptx", "kernels.cubin", "kernels.cu"


def write_bundle(
    executable: Executable, directory: str | os.PathLike[str], cubin: bool = False
) -> list[Path]:
    """With `cubin`, ptxas assembles the PTX too, and each kernel in the manifest gets its
    `resources`, which `resources_in` reads back."""
    code = Code({"ptx": (_PTX, executable.code)}, dynamic_part=dynamic_part, stale=[_CUBIN])
    if cubin:
        assembly = assemble(executable.code.decode(), executable.target)
        code = replace(
            code,
            files={**code.files, "cubin": (_CUBIN, assembly.cubin)},
            kernel=lambda launch: {"resources": asdict(assembly.resources[launch.kernel])},
        )
    return bundle.write_bundle(executable, code, Path(directory))


def write_source(executable: Executable, source: str, directory: Path) -> list[Path]:
    code = Code({"source": (_SOURCE, source.encode())}, dynamic_part=dynamic_part)
    return bundle.write_bundle(executable, code, directory)


def resources_in(directory: str | os.PathLike[str]) -> dict[str, Resources]:
    """What ptxas reported for each kernel of a written bundle: nothing, if it has no cubin."""
    kernels = json.loads(Path(directory, MANIFEST).read_bytes())["kernels"]
    return {k["name"]: Resources(**k["resources"]) for k in kernels if "resources" in k}
