"""A CPU program for a C or C++ host: one object file with its code, tables and constants, and a
header that names it. `tsm_image` in tensmith.h says what the object defines."""

from __future__ import annotations

import ctypes
import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tensmith.backends.artifacts.constants import laid_out
from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.backends.llvm.codegen import generate
from tensmith.backends.llvm.text import bytes_literal
from tensmith.backends.registry import source_of
from tensmith.targets import Target
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module
from tensmith_dialect.signature import Tensor
from tensmith_runtime import Executable
from tensmith_runtime.executable import ALIGNMENT
from tensmith_runtime.saved import check_savable
from tensmith_runtime.tables import THREADS_REGISTER, describe, explanations

VERSION = 2  # TSM_IMAGE_VERSION
# Code reaches the host's other data by 32-bit offsets, across the constants.
_MAX_CONSTANT_BYTES = 2**31 - 2**27


class _Data:
    """The native runtime's tables as LLVM globals."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def define(self, type: str, initializer: str) -> str:
        self.lines.append(
            f"@data{len(self.lines)} = private constant {type} {initializer}, align 8"
        )
        return f"ptr @data{len(self.lines) - 1}"

    def words(self, words: Sequence[str]) -> str:
        """Every field of every table is an i64 or a pointer, so none needs nesting or padding."""
        types = ", ".join(word.partition(" ")[0] for word in words)
        return self.define(f"{{{types}}}", f"{{{', '.join(words)}}}")

    def string(self, text: str) -> str:
        data = text.encode(errors="replace") + b"\0"
        return self.define(f"[{len(data)} x i8]", bytes_literal(data))

    def flattened(self, value: Any, pointers: Sequence[str], constants: str) -> Iterator[str]:
        """In `value`, an address is a position in `pointers`, from 1."""
        if isinstance(value, int):
            yield f"i64 {value}"
        elif isinstance(value, ctypes.Array | list):
            for item in value:
                yield from self.flattened(item, pointers, constants)
        else:
            before = 0
            for name, type in value._fields_:
                field = getattr(value, name)
                if name == "constants":
                    yield constants
                elif type is ctypes.c_void_p:
                    yield pointers[field - 1]
                elif hasattr(type, "contents"):  # its count is the field before it
                    yield self.words([*self.flattened(field[:before], pointers, constants)])
                else:
                    yield from self.flattened(field, pointers, constants)
                before = field


def object_file(lowered: Module, executable: Executable, target: Target, name: str) -> bytearray:
    check_savable(executable)
    offsets, length = laid_out(executable.constants)
    if length > _MAX_CONSTANT_BYTES:
        raise CompileError(
            f"{length} bytes of constants are too many for an object file: use tensmith build"
        )
    symbols = list(symbols_of(lowered).values())
    places = {symbol: at for at, symbol in enumerate(symbols, 1)}
    table, data = describe(executable, [places[x.kernel] for x in executable.launches], 1), _Data()
    constants = data.words([f"ptr getelementptr (i8, ptr @constants, i64 {at})" for at in offsets])
    faults = [executable.failure(at + 1) for at in range(table.fault_count)]
    places_of_faults = (f"{fault.location}: " if fault.location else "" for fault in faults)
    explained = map(str.__add__, places_of_faults, explanations(executable, table))
    image = [
        f"i64 {VERSION}",
        data.words([*data.flattened(table, [f"ptr @{s}" for s in symbols], constants)]),
        f"i64 {THREADS_REGISTER}",
        data.words([*map(data.string, executable.features), "ptr null"]),
        data.words([data.string(str(fault).partition("\n")[0]) for fault in faults]),
        data.words([*map(data.string, explained)]),
    ]
    # Private kernels let several programs link into one host.
    code = re.sub(
        r"^define (?!internal|private)", "define internal ", source_of(lowered, target), flags=re.M
    )
    # Constants never enter LLVM IR. It leaves room for them, after a mark that finds the room.
    mark = hashlib.sha512("".join([code, *data.lines]).encode()).digest()
    room, head = f"[{length} x i8]", f"[{len(mark)} x i8]"
    lines = [
        f"@constants = private constant {{{head}, {room}}} "
        f"{{{head} {bytes_literal(mark)}, {room} zeroinitializer}}, align {ALIGNMENT}",
        f"@{name}_image = constant {{i64, ptr, i64, ptr, ptr, ptr}} "
        f"{{{', '.join(image)}}}, align 8",
    ]
    made = bytearray(generate("\n".join([code, *data.lines, *lines]), target, assembly=False))
    start = made.index(mark) if offsets else 0
    for offset, array in zip(offsets, executable.constants, strict=True):
        made[start + offset : start + offset + array.nbytes] = array.tobytes()
    return made


def _enumerated(prefix: str, tensors: Sequence[Tensor]) -> Iterator[str]:
    taken = {"COUNT"}
    yield "enum {"
    for at, tensor in enumerate(tensors):
        word = re.sub(r"[^A-Z0-9]+", "_", tensor.name.upper()).strip("_")
        while word in taken:
            word += f"_{at}"
        taken.add(word)
        binds = "" if tensor.size is None else f", which is {tensor.size}"
        yield f"    {prefix}_{word}, // {tensor.type}{binds}"
    yield f"    {prefix}_COUNT\n}};"


def header(executable: Executable, name: str) -> str:
    macro, signature = name.upper(), executable.signature
    donations = (
        f"// Output {output} is left in input {donor}, which is written."
        for output, donor in signature.donors.items()
    )
    lines = [
        f"// Made by Tensmith for {executable.target}. Link {name}.o and the runtime library, and",
        f"// pass {name}_image to tsm_open.",
        f"#ifndef {macro}_IMAGE_H\n#define {macro}_IMAGE_H\n",
        '#include "tensmith.h"\n',
        f"#if TSM_IMAGE_VERSION != {VERSION}",
        f'#error "{name}.o was emitted for another version of the runtime"\n#endif\n',
        *_enumerated(f"{macro}_INPUT", signature.inputs),
        *_enumerated(f"{macro}_OUTPUT", signature.outputs),
        *donations,
        '\n#ifdef __cplusplus\nextern "C"\n#else\nextern\n#endif',
        f"const tsm_image {name}_image;\n\n#endif\n",
    ]
    return "\n".join(lines)
