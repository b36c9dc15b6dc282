"""The shape of a CPU's tile of accumulators. Recipes fill it, and weights are packed for it."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType

from .description import Target
from .dot_instructions import DotInstruction, multiply_add

# Two FMA units with a latency of four need eight chains, and a set of L1 has room for eight rows.
# With eight rows of two vectors or three, LLVM loads so far ahead in a convolution that it spills.
_MOST_ROWS = (8, 7, 7, 6, 5)  # for tiles of one vector, two, and so on
_FEWEST_ROWS = 4
# A load beside the FMAs takes about so much of one's time.
_LOAD_TIME = 0.25
# Layers that share a tile share more of their code, and its epilogue runs in wider vectors.
_WORTH_ANOTHER_TILE = 0.94


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int
    lanes: int
    instruction: DotInstruction

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def word_lanes(self) -> int:
        """So many of an operand's elements fill a vector."""
        return self.lanes * max(4 // self.instruction.left.bytes, 1)

    @property
    def slowness(self) -> float:
        """The time of a step, over that of its FMAs alone."""
        return 1 + _LOAD_TIME * (self.rows + self.vectors) / (self.rows * self.vectors)

    @property
    def is_one_vector(self) -> bool:
        """Whether the loop dialect has a vector as long as a row, which LLVM then splits."""
        return self.columns in (2, 4, 8, 16, 32, 64)

    @property
    def joined(self) -> RegisterTile:
        """With each row of FMAs as one vector. LLVM splits that into the same instructions, and the
        kernel has half as many ops to make and to print."""
        is_plain = self.instruction.depth == 1 and self.instruction.left.is_float
        if not (is_plain and self.is_one_vector):
            return self
        return RegisterTile(self.rows, 1, self.columns, self.instruction)


def register_tile(
    target: Target, element: DType | DotInstruction, columns: Size | None = None
) -> RegisterTile:
    """The tile with the most FMAs for each load, unless the `columns` fill another better.

    A step holds rows * vectors accumulators, a row of B and one element of A, and loads
    rows + vectors values. That gives 6 x 2 vectors for 16 registers and 6 x 4 for 32. A power of
    two of vectors divides the usual layer widths.
    """
    instruction = multiply_add(element) if isinstance(element, DType) else element
    lanes, registers = target.vectors.lanes(instruction.accumulator), target.vectors.registers
    tiles = [
        RegisterTile(min((registers - 1) // vectors - 1, rows), vectors, lanes, instruction)
        for vectors, rows in enumerate(_MOST_ROWS, 1)
    ]
    usual = min((tiles[vectors - 1] for vectors in (1, 2, 4)), key=lambda tile: tile.slowness)
    if not isinstance(columns, int) or columns <= 0:
        return usual

    def time(tile: RegisterTile) -> float:
        return -(-columns // tile.columns) * tile.columns * tile.slowness

    # A tile of one vector waits for its loads, so it is only for columns that fit into one.
    best = min((x for x in tiles[columns > lanes :] if x.rows >= _FEWEST_ROWS), key=time)
    return best if time(best) < _WORTH_ANOTHER_TILE * time(usual) else usual
