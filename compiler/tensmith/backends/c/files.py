"""Puts the fixed text, the kernels and the host program together, and writes the three files."""

from __future__ import annotations

import hashlib
import re
from dataclasses import replace
from pathlib import Path

from tensmith.backends.artifacts.folder import publish
from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.backends.legalize.kernel import Legality, legalized
from tensmith.backends.source.text import comment, render
from tensmith.targets import Cpu
from tensmith_dialect.ir import Module
from tensmith_runtime import Executable
from tensmith_runtime.saved import check_savable

from . import weights
from .host import HostProgram
from .interface import check_prefix, structs
from .language import language_for
from .literals import fixed_text


def _named(file: str, name: str) -> str:
    """The fixed text is written for a program with the name `program`."""
    prefixes = {"program": name, "PROGRAM": name.upper()}
    return re.sub(r"\b(program|PROGRAM)(?=_)", lambda x: prefixes[x[0]], fixed_text(file))


def _kernels(lowered: Module, executable: Executable, legality: Legality, target: Cpu) -> str:
    """Only the C compiler knows which instructions there are, so legalization expands no op."""
    legality = replace(legality, is_native=lambda op, target: True)
    launched = {launch.kernel for launch in executable.launches}
    kernels = ((x, lowered.functions[name]) for name, x in symbols_of(lowered).items())
    legal = (
        (symbol, legalized(kernel, legality, target))
        for symbol, kernel in kernels
        if symbol in launched
    )
    return render(language_for(target), legal, lowered)


def _digest(*texts: str) -> int:
    """Of the code, less the comments and strings, which have the paths of its sources."""
    code = re.sub(r'"(\\.|[^"\\])*"|//.*', "", "".join(texts))
    return int.from_bytes(hashlib.sha256(re.sub(r"\s", "", code).encode()).digest()[:8])


def write_files(
    legality: Legality,
    lowered: Module,
    executable: Executable,
    target: Cpu,
    folder: Path,
    name: str,
) -> list[Path]:
    check_prefix(name)
    check_savable(executable)
    kernels, host = _kernels(lowered, executable, legality, target), HostProgram(executable, name)
    program, length = host.text(), weights.layout(executable.constants)[1]
    digest = _digest(kernels, program, str(length))
    numbers = {"CODE_DIGEST": f"UINT64_C({digest:#x})", "WEIGHTS_VERSION": weights.VERSION}
    numbers |= {"WEIGHTS_BYTES": f"INT64_C({length})", **host.limits()}
    numbers["TARGET_REGISTER_BYTES"] = target.vectors.bytes
    made = comment(
        f"Made by Tensmith, and scheduled for {target.name}. It is right on any little-endian "
        f"machine, and fast on that one if the compiler is told of it: cc -O2 -march=native "
        f"-pthread {name}.c ... -lm"
    )
    source = [
        f"{made}\n",
        fixed_text("configuration.c"),
        f'#include "{name}.h"\n',
        "".join(f"#define {macro} {number}\n" for macro, number in numbers.items()),
        kernels,
        *(_named(file, name) for file in ("memory.c", "weights.c", "pool.c", "call.c")),
        program,
        _named("session.c", name),
    ]
    header = _named("interface.h", name).replace(
        "/* @tensors */", structs(executable.signature, name)
    )
    files: dict[str, list[bytes | memoryview]] = {
        f"{name}.c": ["\n".join(source).encode()],
        f"{name}.weights": weights.weights_file(executable.constants, digest),
        f"{name}.h": [f"{made}\n{header}".encode()],
    }
    return publish(files, folder)
