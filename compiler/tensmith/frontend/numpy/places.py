"""Tells the user's code from that of libraries, and finds the line that is running."""

from __future__ import annotations

import functools
import itertools
import linecache
import sys
import sysconfig
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

from tensmith_dialect.errors import Location

_OURS = ("tensmith", "tensmith_dialect", "tensmith_runtime", "numpy")
_INSTALLED = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")})


def package_of(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_users(namespace: Mapping[str, Any], home: str) -> bool:
    """Whether a module is no library's. `home` is the package of the function that is traced."""
    package = package_of(namespace)
    if package in _OURS or package == home:
        return package not in _OURS
    file = str(namespace.get("__file__"))
    is_installed = file.startswith(_INSTALLED) or "-packages" in file
    return not (is_installed or package in sys.builtin_module_names)


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, file: str, instruction: int) -> Location:
    line, _, column, _ = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return Location(file, line or code.co_firstlineno, (column or 0) + 1, _text(code, file))


@functools.lru_cache(maxsize=64)
def _text(code: CodeType, file: str) -> str:
    return "".join(linecache.getlines(file))


def running_line(home: str) -> Location | None:
    """The innermost place on the stack that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_globals, home):
        frame = frame.f_back
    return _position(frame.f_code, frame.f_code.co_filename, frame.f_lasti) if frame else None
