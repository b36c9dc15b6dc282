"""Rope's tables on a target that has to emulate f64.

A shader compiler inlines every call, so an emulated sine becomes some 50,000 instructions, and
takes it minutes. Only the angle needs f64, and only until its whole turns are gone.
"""

from __future__ import annotations

import math
from functools import partial

from tensmith_dialect.ir import Value
from tensmith_dialect.ops.layers.rotary import turned_pairs
from tensmith_dialect.types import F32, F64
from tensmith_dialect.views import OpBuilder

_TURN = (math.tau, 2.4492935982947064e-16)  # in two parts


def _waves(b: OpBuilder, angles: Value) -> list[Value]:
    """What is left of an angle is head + tail in f32, and the tail counts to first order."""
    turns = b.graph("round", b.graph("mul", angles, 1 / math.tau))
    for part in _TURN:
        angles = b.graph("fma", turns, -part, angles)
    angles = b.graph("materialize", angles)
    head = b.graph("cast", angles, to=F32)
    tail = b.graph("cast", b.graph("sub", angles, b.graph("cast", head, to=F64)), to=F32)
    cosine, sine = b.graph("cos", head), b.graph("sin", head)
    return [
        b.graph("sub", cosine, b.graph("mul", tail, sine)),
        b.graph("add", sine, b.graph("mul", tail, cosine)),
    ]


with_f32_waves = partial(turned_pairs, waves=_waves)
