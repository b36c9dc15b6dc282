"""Links an Executable's object code into this process."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from tensmith_dialect.errors import ResourceError

from . import _native, llvm_internals  # noqa: F401 (it registers the hooks for forks)
from .executable import ENTRY_POINT, Executable
from .finalizers import on_collection

_MACH_O = b"\xcf\xfa\xed\xfe"


@dataclass(frozen=True)
class Host:
    architecture: str
    triple: str
    cpu: str
    # Those that code is generated with. A saved program may also list any that LLVM reports.
    features: Mapping[str, bool]
    llvm_features: Mapping[str, bool]


@cache
def host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    try:
        reported = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot read them on every system
        reported = {}
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    return Host(architecture, triple, cpu, _native.cpu_features(), reported)


@dataclass(frozen=True)
class Library:
    """The addresses stay valid while this value lives."""

    addresses: Mapping[str, int]


def _check_runs_here(executable: Executable) -> None:
    machine = host()
    has, is_apple = {**machine.llvm_features, **machine.features}, "-apple-" in machine.triple
    if executable.architecture != machine.architecture:
        cause = f"this CPU is {machine.architecture}"
    elif any(code.startswith(_MACH_O) != is_apple for code in executable.objects.values()):
        cause = f"it is {'not ' * is_apple}for macOS. Build it on this machine"
    elif lacking := ", ".join(name for name in executable.features if not has.get(name)):
        cause = f"this CPU lacks {lacking}. Build it on this machine, or for an older target"
    else:
        return
    raise ResourceError(f"code for {executable.target} cannot run here: {cause}")


def link(executable: Executable) -> Library:
    _check_runs_here(executable)
    if not executable.objects:
        return Library({})
    addresses: dict[str, int] = {}
    library, held = Library(addresses), list[object]()
    on_collection(library, held.clear)  # an interrupt in llvmlite's `close` could free them twice
    try:
        # An engine of its own: a shared one never gives all of a library's memory back.
        # JITLink keeps an object's sections together. RuntimeDyld maps each by itself, and aborts
        # if one lands more than 2 GiB from the code.
        held.append(engine := llvm.create_lljit_compiler(use_jit_link=True))
        entries: dict[bytes, int] = {}  # kernels that are passed their sizes share their code
        for kernel, code in executable.objects.items():
            if code not in entries:
                builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
                held.append(linked := builder.export_symbol(ENTRY_POINT).link(engine, kernel))
                entries[code] = linked[ENTRY_POINT]
            addresses[kernel] = entries[code]
    except RuntimeError as error:  # damaged code, or no executable memory
        raise ResourceError(f"code for {executable.target} cannot be linked: {error}") from None
    return library
