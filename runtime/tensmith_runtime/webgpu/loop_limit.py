"""Notices where a driver has cut a kernel's loops short.

Older releases of Mesa's software GPU give each thread 65,535 loop steps in all. After those, every
loop ends after one step, and nothing says so. A last loop of two steps therefore shows it.
"""

from __future__ import annotations

import re
from typing import Any

MESSAGE = (
    "a kernel needs more than the 65,535 loop steps after which this release of Mesa's llvmpipe "
    "ends a thread's loops, so its results are wrong: use a GPU, or Mesa 26 or later"
)
_WITNESS = "@group(0) @binding(1) var<storage, read_write> was_cut_short: u32;\n"
_LAST_LOOP = """
    var last_steps = 0u;
    loop { last_steps = 2u * last_steps + 1u; if last_steps > 2u + launch[0].x { break; } }
    if last_steps != 3u { was_cut_short = 1u; }"""


def may_cut_loops(adapter: Any) -> bool:
    release = re.search(r"Mesa (\d+)", adapter.info["description"])
    return "llvmpipe" in adapter.info["device"] and (release is None or int(release[1]) < 26)


def watched(source: str) -> str:
    """With that loop at the end of each kernel."""
    return _WITNESS + re.sub(r"(?ms)^@compute.*?(?=\n\}$)", lambda x: x[0] + _LAST_LOOP, source)
