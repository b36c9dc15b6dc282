"""The front end for IR text, which hands upstream MLIR on to the front end for that."""

from __future__ import annotations

import json
import os

from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module
from tensmith_dialect.limits import MAX_TEXT_BYTES, too_long
from tensmith_dialect.text.parser import parse
from tensmith_runtime.executable import MAGIC

from .source import Finished, Source
from .table import MLIR_BYTECODE, UPSTREAM, is_upstream, read_stream


def parsed(text: str, name: str) -> Module | Source:
    """Text that our parser refuses is upstream MLIR if it has only upstream's ops."""
    try:
        return parse(text, name, max_errors=1)
    except CompileError:
        is_theirs = len(text) <= MAX_TEXT_BYTES and is_upstream(text)
    return UPSTREAM.read(text, name) if is_theirs else parse(text, name)  # for all of its errors


def read(given: object, name: str) -> Source:
    data = given if isinstance(given, bytes) else _contents(name)
    if data.startswith(MLIR_BYTECODE):
        return UPSTREAM.read(data, name)
    if data.startswith(MAGIC):
        raise CompileError(
            f"{name} is a saved program, which holds no IR: open it with tensmith_runtime.load"
        )
    try:
        # A comment may hold any byte. Anywhere else, the parser refuses an escaped one.
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise CompileError(f"{name} is binary, or not whole {error.encoding} text") from None
    if "\0" in text:
        raise CompileError(f"{name} is a binary file, not IR text")
    return Finished(found) if isinstance(found := parsed(text, name), Module) else found


def _contents(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
                raise too_long(path)
            return read_stream(file, path)
    except (OSError, ValueError) as error:
        if "func.func" in path:
            raise CompileError(
                "this is IR text, not a path: pass it to tensmith.parse first"
            ) from None
        raise CompileError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
