"""For tests that replace a part of the compiler, which no key covers and no worker sees."""

from contextlib import contextmanager
from unittest import mock

from tensmith.backends.llvm.code_cache import KernelCache


@contextmanager
def compiling_afresh():
    """Meanwhile each kernel is lowered, and in this process. The disk cache works as it is set."""
    with (
        mock.patch("tensmith.cache.kernels.KERNELS", KernelCache(0)),
        mock.patch("tensmith.codegen.workers.MOST_WORKERS", 0),
    ):
        yield
