"""Users' text as C's names and strings, out of which it cannot break."""

from __future__ import annotations

import re
from collections.abc import Collection
from importlib.resources import files

from tensmith_dialect.errors import printable

# ISO C promises strings of 4095 bytes, and a message has room for far fewer.
_LONGEST_TEXT, _LONGEST_NAME = 400, 56


def fixed_text(file: str) -> str:
    return files(__package__).joinpath("fixed", file).read_text("ascii")


_RESERVED = frozenset(re.sub("#.*", "", fixed_text("reserved.txt")).split())


def identifier(text: str, stem: str, taken: Collection[str]) -> str:
    """A member's or a variable's name, also in C++. Upper case is left to macros."""
    name = "_".join(re.findall("[a-z0-9]+", text.lower()))[:_LONGEST_NAME].rstrip("_")
    if not name[:1].isalpha() or name in _RESERVED:
        name = f"{stem}_{name}".rstrip("_")
    names = (f"{name}_{count}" if count > 1 else name for count in range(1, len(taken) + 2))
    return next(x for x in names if x not in taken)


def escaped(text: str) -> str:
    """What stands between a string's quotes. Two question marks would start a trigraph."""
    data = printable(text).encode(errors="replace")[:_LONGEST_TEXT].decode(errors="ignore").encode()
    plain = "".join(chr(x) if 32 <= x < 127 and x != 92 else f"\\{x:03o}" for x in data)
    return re.sub(r'(?=["?])', r"\\", plain)


def in_format(text: str) -> str:
    return escaped(text).replace("%", "%%")
