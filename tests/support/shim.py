"""HIP and Metal on the host, for which the tests need a C++ compiler."""

import shutil
from functools import partial

import numpy as np
import pytest

import tensmith
from tensmith.backends.registry import source_of
from tensmith.driver import lower_module
from tensmith.options import Options
from tensmith_runtime.gpu.shim.build import find_compiler
from tensmith_runtime.gpu.shim.driver import MEMORY

# The device that runs each target.
SHIMS = {"gfx1100": "hip-sim", "gfx1201": "hip-sim", "gfx942": "hip-sim", "apple7": "metal-sim"}
AMD = [target for target, device in SHIMS.items() if device == "hip-sim"]
CLANG = shutil.which("clang++-22")


def _why_not():
    try:
        find_compiler()
    except tensmith.ResourceError as error:
        return error.message
    return ""


needs_compiler = pytest.mark.skipif(bool(_why_not()), reason=_why_not())
needs_clang = pytest.mark.skipif(CLANG is None, reason="needs clang++-22: apt install clang-22")


def compiler_for(target):
    return partial(tensmith.compile, device=SHIMS[target], target=target)


def source_for(module, target, constants=None, profile="default"):
    options = Options(profile, target, {}, constants or {})
    return source_of(lower_module(module, options), options.target)


def launched(library, kernel, blocks, threads, *arrays):
    """The arrays as a kernel leaves them, which takes them in this order."""
    addresses, results = [MEMORY.allocate(x.nbytes) for x in arrays], [*map(np.copy, arrays)]
    try:
        for address, x in zip(addresses, results, strict=True):
            MEMORY.upload(address, x)
        library.launch(kernel, blocks, threads, addresses, MEMORY.regions(addresses))
        for address, x in zip(addresses, results, strict=True):
            MEMORY.download(x, address)
    finally:
        for address in addresses:
            MEMORY.free(address)
    return results
