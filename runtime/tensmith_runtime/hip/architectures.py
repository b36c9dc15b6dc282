"""Which target's source runs on which of AMD's architectures, and the limit that all share."""

from __future__ import annotations

import re

from tensmith_runtime.executable import Launch

# Those of one pattern have the same waves and the same matrix instructions.
_RUNS_ON = {"gfx1100": r"gfx11[05]\d", "gfx1201": r"gfx120\d", "gfx942": r"gfx942|gfx950"}


def target_of(architecture: str) -> str | None:
    return next((x for x, pattern in _RUNS_ON.items() if re.fullmatch(pattern, architecture)), None)


def generation_macro(target: str) -> str:
    """What Clang defines for it, such as `__GFX11__`."""
    return f"__{target[:-2].upper()}__"


def max_blocks(launch: Launch) -> int:
    """A dispatch counts its grid in threads, in 32 bits."""
    return (2**32 - 1) // launch.threads
