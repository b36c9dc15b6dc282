"""The back end for Apple's GPUs."""

from __future__ import annotations

from tensmith.backends.from_source import source_backend
from tensmith.backends.legalize.kernel import Legality
from tensmith_dialect.ops.block import VECTOR_BYTES

from .language import is_native, language_for

_LEGALITY = Legality(is_native, aligned_bytes=VECTOR_BYTES, has_vectors=False)
BACKEND = source_backend("metal", language_for, _LEGALITY, lambda device: "apple7")
