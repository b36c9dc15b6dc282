"""What each opcode does, by family."""

from __future__ import annotations

from tensmith_runtime.cuda.sim.batch import Step
from tensmith_runtime.cuda.sim.decoder import Decoder, Family
from tensmith_runtime.cuda.sim.types import TYPES

from . import bits, comparison, conversion, floating, integer, matrix, transfer, warp


def _arithmetic(d: Decoder) -> Step:
    is_float = any(name in TYPES and TYPES[name].is_float for name in d.modifiers)
    return (floating.FAMILIES if is_float else integer.FAMILIES)[d.opcode](d)


FAMILIES: dict[str, Family] = {
    **integer.FAMILIES,
    **floating.FAMILIES,
    **dict.fromkeys(integer.FAMILIES.keys() & floating.FAMILIES.keys(), _arithmetic),
    **bits.FAMILIES,
    **comparison.FAMILIES,
    **conversion.FAMILIES,
    **transfer.FAMILIES,
    **warp.FAMILIES,
    **matrix.FAMILIES,
}
# These may find that threads are missing, which they do before they have any effect.
COLLECTIVE = {*warp.FAMILIES, *matrix.FAMILIES}
