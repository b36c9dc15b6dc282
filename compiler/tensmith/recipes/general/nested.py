"""How a walk runs the ops that run others."""

from __future__ import annotations

from tensmith_dialect.ir import Op

from . import control, sums
from .walk import Runner


def runner_of(op: Op) -> Runner:
    return Runner(control.party, control.run) if op.regions else Runner(sums.party, sums.run)
