"""What fusion knows of an op: its form, and more if it has an algorithm of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from .ir import Op
from .sizes import Size

Form: TypeAlias = Literal[
    "structure",  # it has no kernel: data, control flow, a condition or a line of the plan
    "generator",  # a function of the index alone
    "pointwise",
    "reshape",
    "transpose",
    "view",  # any other choice of its operand's elements, at indices that no data decides
    "piecewise",  # views of several operands, side by side
    "gather",
    "blocks",  # an element is decoded from a block of bytes
    "store",  # its result always lies in memory
    "reduction",  # or a scan
    "contraction",
    "routine",  # it stays whole inside a kernel, and has a recipe of its own
    "composite",  # fusion sees only its parts
    "layer",  # a composite whose parts need a layout, or may run once on constants
]


class Routine(NamedTuple):
    """All that fusion and the cost model know of an op with an algorithm of its own."""

    operations: Callable[[Op], Size]
    # The operands whose elements it reads about once, so that their producers may fuse into it.
    # It finds each of the others in memory.
    prologues: tuple[int, ...] = ()
    # Whether it writes each element of its results once and never reads it back, and gives all
    # results at an index together. Its consumers may then fuse into it.
    epilogue: bool = False
    # The operand of which its first result is a changed copy. The recipe finds that operand's
    # elements in the result's buffer, which is the operand's own wherever that is dead. It is not
    # among the prologues, and there is no epilogue.
    into: int | None = None
    # Which recipe it needs, where its name does not say.
    family: Callable[[Op], str] = lambda op: op.name.partition(".")[2]
