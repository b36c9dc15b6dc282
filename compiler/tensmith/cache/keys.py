"""Digests of everything that can change a program's code."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from operator import attrgetter

import numpy as np

import tensmith_dialect
import tensmith_runtime
from tensmith.backends.llvm.codegen import generator_version
from tensmith.options import Options
from tensmith.targets import host_cpu
from tensmith_dialect.attributes import identity
from tensmith_dialect.ir import Block, Module, Value

_PACKAGES = (
    os.path.dirname(os.path.dirname(__file__)),
    *tensmith_dialect.__path__,
    *tensmith_runtime.__path__,
)


def digest(*parts: object) -> str:
    """Of values whose `repr` tells them apart."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def _sources() -> Iterator[str]:
    folders = list(_PACKAGES)
    while folders:
        for file in sorted(os.scandir(folders.pop()), key=attrgetter("name")):
            if file.name.endswith((".py", ".lark", ".wgsl")):
                yield file.path
            elif file.name != "__pycache__" and file.is_dir():
                folders.append(file.path)


@cache
def _source_digest() -> tuple[str, list[str]]:
    """And the files that it covers."""
    whole, paths = hashlib.sha256(), list(_sources())
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            whole.update(b"\0%s\0%s" % (os.fsencode(os.path.basename(path)), file.read()))
    return whole.hexdigest(), paths


def compiler_digest() -> str | None:
    """None once the compiler's files have changed under this process, which then runs a mixture
    that no digest describes. NumPy is a part of the compiler, since it folds constants."""
    try:
        source, paths = _source_digest()
        changed_at = max([os.stat(path).st_ctime_ns for path in paths])
    except (OSError, ValueError):  # a file is being replaced, or the package ships none
        return None
    versions = generator_version(), np.__version__, sys.version_info[:2]
    return digest(source, versions) if changed_at < tensmith_dialect.IMPORTED_AT else None


def module_digest(module: Module) -> str:
    """With names, locations and their text, since the plan and a call's errors quote them."""
    numbers: dict[Value, int] = {}
    texts: dict[str, int] = {}

    def described(block: Block) -> Iterator[object]:
        for value in block.arguments:
            yield numbers.setdefault(value, len(numbers)), value.name, value.type
        for op in block.ops:
            yield op.name, [numbers[x] for x in op.operands], identity(dict(op.attributes))
            if op.location is not None:
                yield str(op.location), texts.setdefault(op.location.source, len(texts))
            yield [list(described(region)) for region in op.regions]
            for value in op.results:
                yield numbers.setdefault(value, len(numbers)), value.name, value.type

    functions = [
        (f.name, f.inputs, f.outputs, dict(f.attributes), f.location, list(described(f.body)))
        for f in module.functions.values()
    ]
    return digest(dict(module.attributes), functions, list(texts))


def options_digest(options: Options) -> str:
    """Of every field, so that a new one cannot be forgotten. Of the constants, only the names."""
    stated = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    # This machine computes the constants, whatever the target.
    stated |= {"machine": (options.target, host_cpu()), "constants": list(options.constants)}
    return digest({k: dict(v) if isinstance(v, Mapping) else v for k, v in stated.items()})
