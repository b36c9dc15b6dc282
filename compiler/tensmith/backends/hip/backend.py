"""The back end for AMD's GPUs."""

from __future__ import annotations

from tensmith.backends.from_source import source_backend
from tensmith.backends.legalize.kernel import Legality
from tensmith_dialect.ops.block import VECTOR_BYTES

from .language import is_native, language_for


def _default_target(device: str) -> str:
    if device == "hip-sim":
        return "gfx1100"
    from tensmith_runtime.hip.native import current_device

    return current_device().target


_LEGALITY = Legality(is_native, aligned_bytes=VECTOR_BYTES, has_vectors=False)
BACKEND = source_backend("hip", language_for, _LEGALITY, _default_target)
