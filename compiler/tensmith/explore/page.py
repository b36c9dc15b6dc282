"""Puts the files of `web/` and a record into one page, which may load nothing else.

The data is compressed and in base64, so no name in it can end its element. The scripts give the
browser names only as text.
"""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
import json
import string
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_STYLES = ("colors", "layout", "code", "trail", "passes", "graph", "launches", "popups")
# They share one scope, and each may use those before it as it loads.
_SCRIPTS = (
    *("dom", "data", "state", "model", "choice", "syntax", "code_view", "ir_rows"),
    *("source", "trail", "passes", "graph_layout", "graph", "launch_table", "launch", "search"),
    "main",
)


def _file(name: str) -> str:
    return (importlib.resources.files(__package__) / "web" / name).read_text("utf-8")


def _allowing(texts: Iterable[str]) -> str:
    digests = (hashlib.sha256(text.encode()).digest() for text in texts)
    return " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)


def _packed(name: str, data: object) -> str:
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    packed = base64.b64encode(zlib.compress(text.encode())).decode()
    return f'<script type="application/octet-stream" id="{name}">{packed}</script>'


def page_of(index: Mapping[str, Any], chunks: Sequence[object]) -> str:
    styles, scripts = (
        [f"\n{_file(f'{name}.{suffix}')}" for name in names]
        for names, suffix in ((_STYLES, "css"), (_SCRIPTS, "js"))
    )
    policy = (
        f"default-src 'none'; style-src {_allowing(styles)}; script-src {_allowing(scripts)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    # A capsule's bound may be infinite, for which JSON has no number.
    data = [_packed("index", json.loads(json.dumps(index), parse_constant=str))]
    data += (_packed(f"chunk{number}", chunk) for number, chunk in enumerate(chunks))
    return string.Template(_file("page.html")).substitute(
        policy=policy,
        styles="\n".join(f"<style>{text}</style>" for text in styles),
        data="\n".join(data),
        scripts="\n".join(f"<script>{text}</script>" for text in scripts),
    )
