"""Runs an export through MLIR, in a process of its own: a fault there is an error here."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensmith_dialect.errors import Error, ResourceError
from tensmith_dialect.parameters import check_given, fit_parameter
from tensmith_dialect.types import Array
from tensmith_runtime.program import contiguous

from .export import Export

NO_BINDINGS = (
    "{python} cannot import mlir. Install it with `conda create --prefix DIR --channel conda-forge "
    "mlir-python-bindings`, and set TENSMITH_MLIR_PYTHON to DIR/bin/python"
)


def bindings_python() -> str:
    return os.environ.get("TENSMITH_MLIR_PYTHON") or sys.executable


def run_in_mlir(
    export: Export, inputs: Mapping[str, Any], constants: Mapping[str, Array]
) -> list[Array]:
    signature, python = export.signature, bindings_python()
    arrays = list(map(contiguous, signature.inputs, signature.arrange((), inputs)))
    signature.bind(arrays)
    check_given((name for name, _ in export.parameters), constants)
    arrays += [fit_parameter(n, constants[n], type, None) for n, type in export.parameters]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        call = {
            "arguments": [array.shape for array in arrays],
            "results": [(x.type.rank, x.dtype.itemsize) for x in signature.outputs],
        }
        (folder / "call.json").write_text(json.dumps(call))
        (folder / "main.mlir").write_text(export.text, encoding="utf-8")
        for at, array in enumerate(arrays):
            (folder / f"argument{at}").write_bytes(array.tobytes())
        command = [python, str(Path(__file__).with_name("engine.py")), name]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise ResourceError(f"cannot run {python}: {error.strerror}") from None
        if "No module named 'mlir" in done.stderr:
            raise ResourceError(NO_BINDINGS.format(python=python))
        if done.returncode:
            said = "\n".join((done.stdout + done.stderr).strip().splitlines()[-12:])
            raise Error(f"MLIR failed with exit status {done.returncode}:\n{said}")
        shapes = json.loads((folder / "shapes.json").read_text())
        return [
            np.frombuffer((folder / f"result{at}").read_bytes(), x.dtype).reshape(shapes[at])
            for at, x in enumerate(signature.outputs)
        ]
