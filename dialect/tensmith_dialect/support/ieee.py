"""IEEE arithmetic for what Python computes: literals, folded constants and the interpreter.

A library built with -ffast-math leaves flush-to-zero on in the thread that loaded it, and NumPy
would then turn a subnormal constant into 0.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ENVIRONMENT_BYTES = 64  # a fenv_t has at most 32


@contextmanager
def ieee_arithmetic() -> Iterator[None]:
    """Keeps subnormals inside the block, and leaves the thread as it was."""
    if sys.float_info.min / 2 > 0:
        yield
        return
    import ctypes

    libm, before = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    libm.fegetenv(before)
    libm.fesetenv(getattr(libm, "_FE_DFL_ENV", ctypes.c_void_p(-1)))  # macOS's, or Linux's
    try:
        yield
    finally:
        libm.fesetenv(before)
