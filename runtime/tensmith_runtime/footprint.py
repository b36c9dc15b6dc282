"""Gives back what compiling and linking have made resident, where a program has large weights.

Otherwise the process would peak at the sum of the two, and stay there.
"""

from __future__ import annotations

import ctypes
import mmap
import re
from functools import cache
from pathlib import Path

# The pages take about 10 ms to come back for the next compilation, which a small one would notice.
LARGE_WEIGHTS = 32 << 20  # bytes
# A read-only mapping of a library that no call needs, and what smaps says of it.
_TOOL = re.compile(rb"\n(\w+)-(\w+) r-.p .*/(?:libllvmlite|libLLVM|onnx_cpp2py).*((?:\n[A-Z].*)+)")
_WRITTEN = re.compile(rb"\n(?:Anonymous|Swap): +[1-9]")


@cache
def _tool_pages() -> list[tuple[int, int]]:
    """Those that are just as in their file, which leaves out what the loader has relocated."""
    try:
        mappings = _TOOL.findall(Path("/proc/self/smaps").read_bytes())
    except OSError:  # only Linux has it
        return []
    return [
        (int(start, 16), int(end, 16))
        for start, end, figures in mappings
        if b"\nAnonymous:" in figures and not _WRITTEN.search(figures)
    ]


def shed_tools() -> None:
    """The code of LLVM and ONNX comes back from its files when it is needed again."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # glibc keeps what LLVM's threads have freed
        libc.malloc_trim(ctypes.c_size_t(0))
    for start, end in _tool_pages():
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
