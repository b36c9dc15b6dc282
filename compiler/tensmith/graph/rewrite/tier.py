"""Runs the rewrites together, since one can bring another's pattern to light."""

from __future__ import annotations

import itertools

from tensmith.options import Options
from tensmith.passes.discardable import REMARK
from tensmith.passes.manager import define_pass
from tensmith_dialect.ir import Module

from .algebra import fp_algebra
from .integer_dots import integer_dots
from .online_softmax import online_softmax
from .prefix_scan import prefix_scan
from .qdq import qdq
from .winograd import winograd

# The algebra goes last, or it would take apart the patterns that these look for.
STRUCTURAL = (online_softmax, prefix_scan, integer_dots, qdq)
# Winograd waits for it, so that scales and batch norms are in the filters that it transforms.
ALGEBRAIC = (fp_algebra, winograd)


def _applied(module: Module) -> int:
    return sum(len(op["nodes"]) for op in module.entry.ops if op.name == REMARK and op["applied"])


@define_pass("rewrite")
def rewrite(module: Module, options: Options) -> Module:
    """Runs all the rewrites that the settings allow to a fixed point, with the algebra last."""
    applied = _applied(module)
    for stage in (STRUCTURAL, ALGEBRAIC):
        members, settled = itertools.cycle(stage), 0  # how many have nothing left to do
        while settled < len(stage):
            module = next(members).run(module, options)
            settled = 1 + settled * (applied == (applied := _applied(module)))
    return module
