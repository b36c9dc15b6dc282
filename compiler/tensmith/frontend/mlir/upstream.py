"""Lets upstream read what only it can: the dialects' own syntaxes, and bytecode.

jaxlib has StableHLO, and runs in this process. mlir-python-bindings has linalg, and may belong
to another Python.
"""

from __future__ import annotations

import re
import subprocess
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensmith.mlir.run import NO_BINDINGS, bindings_python
from tensmith_dialect.errors import CompileError, Location, ResourceError

_OF_STABLEHLO = re.compile(rb"\b(stablehlo|chlo|mhlo|vhlo|jax)\.|StableHLO")
# What was StableHLO keeps JAX's attributes. Bytecode lists its dialects, after its producer.
_OF_LINALG = re.compile(rb"= linalg\.[a-z]|\AML\xefR.MLIR.*\0linalg\0", re.DOTALL)
_DIAGNOSTIC = re.compile(r'error: (?:"-":(\d+):(\d+): )?(.*)')
_NO_JAXLIB = "{what} needs jaxlib: pip install jaxlib"


def in_generic_form(given: str | bytes, file: str) -> str:
    data = given.encode(errors="replace") if isinstance(given, str) else given
    source = given if isinstance(given, str) else ""
    if _OF_LINALG.search(data) or not _OF_STABLEHLO.search(data):
        return _by_bindings(data, file, source)
    ir = _jaxlib("ir", f"{file} is not in MLIR's generic form, so reading it")
    with _context() as context:
        try:
            if not source and b"StableHLO" in data[:64]:
                module = _jaxlib("dialects.stablehlo").deserialize_portable_artifact(context, data)
            else:
                module = ir.Module.parse(data)
        except (ir.MLIRError, ValueError, RuntimeError) as error:
            raise _refusal(str(error), file, source) from None
        return _printed(module)


@cache
def decomposition(name: str, taken: tuple[str, ...], given: str) -> str:
    """A module whose function spells a CHLO op on tensors of these types in StableHLO."""
    names, types = [f"%x{at}" for at in range(len(taken))], ", ".join(taken)
    arguments = ", ".join(f"{x}: {type}" for x, type in zip(names, taken, strict=True))
    text = f"""func.func @main({arguments}) -> {given} {{
      %y = "{name}"({", ".join(names)}) : ({types}) -> {given}
      return %y : {given}
    }}"""
    ir, passes = _jaxlib("ir", name), _jaxlib("passmanager").PassManager
    with _context():
        try:
            module = ir.Module.parse(text)
            pipeline = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
            passes.parse(pipeline).run(module.operation)
        except ir.MLIRError:
            raise CompileError(f"it is not defined for {types}") from None
        return _printed(module)


def _jaxlib(name: str, what: str = "StableHLO") -> Any:
    if find_spec("jaxlib") is None:
        raise ResourceError(_NO_JAXLIB.format(what=what))
    return import_module(f"jaxlib.mlir.{name}")


@cache
def _registry() -> Any:
    registry = _jaxlib("ir").DialectRegistry()
    _jaxlib("_mlir_libs._jax_mlir_ext").register_dialects(registry)
    _jaxlib("dialects.stablehlo").register_stablehlo_passes()
    return registry


def _context() -> Any:
    context = _jaxlib("ir").Context()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True  # so that their ops are refused with all the others
    context.append_dialect_registry(_registry())
    for name in ("stablehlo", "chlo", "sdy"):
        _jaxlib(f"dialects.{name}").register_dialect(context)
    _jaxlib("dialects.mhlo").register_mhlo_dialect(context)
    return context


def _printed(module: Any) -> str:
    return str(module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True))


def _by_bindings(data: bytes, file: str, source: str) -> str:
    command = [python := bindings_python(), str(Path(__file__).with_name("printer.py"))]
    try:
        done = subprocess.run(command, input=data, capture_output=True)
    except OSError as error:
        raise ResourceError(f"cannot run {python}: {error.strerror}") from None
    said = done.stderr.decode(errors="replace")
    if "No module named 'mlir" in said:
        missing = NO_BINDINGS.format(python=python)
        raise ResourceError(f"{file} is not in MLIR's generic form, and {missing}")
    if done.returncode:
        raise _refusal(said or f"exit status {done.returncode}", file, source)
    return done.stdout.decode(errors="replace")


def _refusal(said: str, file: str, source: str) -> CompileError:
    if (found := _DIAGNOSTIC.search(said)) and found[1] and int(found[1]):
        return CompileError(found[3], Location(file, int(found[1]), int(found[2]), source))
    return CompileError(f"MLIR cannot read {file}: {found[3] if found else said.strip()[-400:]}")
