"""Rows that are one thread's each, on their way through shared memory.

Threads that walk rows of their own lie a row apart in every access. So the block copies all its
rows as one contiguous run, and each thread walks the copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith.kernel.gpu.banks import padding_for
from tensmith.kernel.gpu.threads import barrier, shared_out
from tensmith.kernel.point import Frame
from tensmith.loop.builder import Buffer
from tensmith.targets.description import KIB
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size

# With more, a multiprocessor would hold too few blocks to hide their barriers.
MOST_BYTES = 32 * KIB


@dataclass(frozen=True)
class OwnRows:
    """A tensor of which each item uses one whole row. That of a result is all written, unless it
    is an operand's too."""

    buffer: Buffer
    width: Size
    capacity: int  # the elements of the copy
    row_of: Callable[[Size], Size]

    @property
    def fitting(self) -> Size:
        """Rows, each with a cell of padding at most."""
        return self.capacity // (self.width + 1)


def rows_that_fit(tensors: Sequence[OwnRows]) -> Size:
    return functools.reduce(sizes.minimum, (x.fitting for x in tensors))


def staged_items(
    frame: Frame, tensors: Sequence[OwnRows], count: Size, share: Size, threads: int
) -> Iterator[tuple[Frame, Size]]:
    """This thread's item, if it has one, and the frame in which those tensors are their copies.
    A block has `share` of the items."""
    b = frame.b
    (block,) = b.split(TASK, block=sizes.ceildiv(count, share))
    (thread,) = b.split(THREAD, item=threads)
    first = block * (share := b.let("share", share, 1, threads))
    present = b.let("present", sizes.minimum(share, count - first), 1, threads)
    copies = [(x, b.alloc(x.capacity, x.buffer.element, "rows", "shared")) for x in tensors]

    def cells(x: OwnRows) -> Iterator[tuple[Size, Size]]:
        """This thread's, in the tensor and in the copy."""
        padding = padding_for(b, x.width, x.buffer.element)
        for cell in shared_out(b, present * x.width, thread, threads):
            row = b.let("row", cell // x.width, 0, present - 1)
            yield cell + (x.row_of(first + row) - row) * x.width, cell + padding(row)

    read = [(x, copy) for x, copy in copies if x.buffer in frame.inputs.values()]
    for x, copy in read:
        for outside, inside in cells(x):
            b.store(copy, inside, b.load(x.buffer, outside))
    if read:
        barrier(b)
    for _ in b.when(present - 1 - thread):
        moved = {}
        for x, copy in copies:
            start = thread * x.width + padding_for(b, x.width, copy.element)(thread)
            moved[x.buffer] = replace(copy, shift=start - x.row_of(first + thread) * x.width)
        inputs = {value: moved.get(x, x) for value, x in frame.inputs.items()}
        outputs = [moved.get(x, x) for x in frame.outputs]
        yield replace(frame, inputs=inputs, outputs=outputs), first + thread
    written = [(x, copy) for x, copy in copies if x.buffer in frame.outputs]
    if written:
        barrier(b)
    for x, copy in written:
        for outside, inside in cells(x):
            b.store(x.buffer, outside, b.load(copy, inside))
