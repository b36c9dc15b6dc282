"""What `check` has to say of an op."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.passes.discardable import nodes_of, spans
from tensmith_dialect.errors import Location
from tensmith_dialect.ir import Op

from .verdicts import Verdict

LLVM = "llvm"  # the stage after the last pass


@dataclass(frozen=True)
class Finding:
    op: Op | None  # the node or launch; None where only the program's result is known to differ
    verdict: Verdict
    capsule: str = ""  # whose bound it was held to, if any
    stage: str = "lower"  # the pass whose output first shows it
    steps: tuple[int, ...] = ()  # of the loops around the op, the outermost first
    fewest_steps: int = 0  # that loops have to take for it to show, where no step is known
    is_certain: bool = True  # or else a later stage may be at fault

    @property
    def location(self) -> Location | None:
        return None if self.op is None else self.op.location


def subject_of(op: Op) -> str:
    name = f"the launch of @{op['kernel']}" if op.name == "loop.launch" else op.name
    return f"node {spans(nodes_of(op))} ({name})" if nodes_of(op) else name
