"""A schedule that was stated or tuned is for one whole kernel, which passes then leave as it is."""

from __future__ import annotations

from tensmith.options import Options
from tensmith.passes.discardable import nodes_of
from tensmith_dialect.ir import Op

from .fingerprints import fingerprint


def is_tuned(kernel: Op, options: Options) -> bool:
    return bool(options.tuned) and fingerprint(kernel, options.target) in options.tuned


def is_scheduled(kernel: Op, scheduled_nodes: set[int], options: Options) -> bool:
    is_stated = kernel["schedule"] is not None or not scheduled_nodes.isdisjoint(nodes_of(kernel))
    return is_stated or is_tuned(kernel, options)
