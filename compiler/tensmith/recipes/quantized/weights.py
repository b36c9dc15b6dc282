"""The weights of an integer product, as vectors with a column of the result in each lane."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensmith.analysis.blocks import LAYOUTS, Reader
from tensmith.kernel.point import Point
from tensmith.kernel.routine import Tensors
from tensmith.kernel.scalar import apply
from tensmith.loop.builder import Buffer, Var, lane, run_from
from tensmith.targets.dot_instructions import DotInstruction, code_instruction
from tensmith_dialect import sizes
from tensmith_dialect.ops.products.quantized import CODES, PANEL, RUN, WORD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I8, I32, QUANTIZED, UI8, with_lanes

_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Place:
    """A vector of columns, and the group that starts at element `k` of a block."""

    panel: Size
    column: Size  # in the panel
    lanes: int
    block: Size
    k: Size


class Factors(NamedTuple):
    """A group's weights are scale * (code - zero) - minimum."""

    scale: Var
    minimum: Var | None = None
    zero: Var | None = None  # where it is not the format's


class Weights(ABC):
    """A `block` is a whole number of groups, each of which is one integer sum. A `run` of
    activations, which shares a step, is a whole number of them too."""

    block: int
    group: int
    run: int
    instruction: DotInstruction
    zero: int
    has_minimum = has_zeros = False

    def __init__(self, tensors: Tensors) -> None:
        self.tensors, self.b = tensors, tensors.frame.b

    @abstractmethod
    def codes(self, at: Place, word: Size) -> Var:
        """Four of the group's codes in each lane, a byte each."""

    @abstractmethod
    def factors(self, at: Place) -> Factors: ...

    def streams(self, panel: Size, block: Size) -> Iterator[tuple[Buffer, Size, int]]:
        """For each operand in panels: its buffer, a block's offset, and a block's elements."""
        frame = self.tensors.frame
        for operand in self.tensors.op.operands[1:]:
            read = (table := operand.op) and table.operands[0].op
            assert table and read
            inner = operand.tensor.shape[2:]
            index = dict(zip(table["axes"], (panel, block, *[0] * len(inner)), strict=True))
            offset = Point(frame, index).access(read)[0]
            yield frame.inputs[read.operands[0]], offset, sizes.evaluate(sizes.product(inner), {})

    def _instruction(self, bits: int, biased: bool) -> DotInstruction:
        return code_instruction(self.b.target, UI8 if bits < 8 or biased else I8, (1 << bits) - 1)

    def _word(self, at: Place, number: Size) -> Var:
        index = [at.panel, at.block, number, at.column + lane // WORD, lane % WORD]
        return as_words(self.tensors.read(1, index, WORD * at.lanes))


class Blocks(Weights):
    """GGUF's formats. If it is `biased`, a signed code is read as an unsigned one, 128 greater."""

    def __init__(self, tensors: Tensors, biased: bool) -> None:
        super().__init__(tensors)
        format = tensors.op["format"]
        self.layout, self.bytes = LAYOUTS[format], CODES[format]
        self.block, self.group, self.run = QUANTIZED[format].block, min(self.layout.group, RUN), RUN
        self.has_minimum = self.layout.has_minimum
        if self.layout.zero is None:
            self.instruction, self.zero = self._instruction(8, biased), 128 * biased
        else:
            bits = sum(field.bits for field in self.layout.fields(0))
            self.instruction, self.zero = self._instruction(bits, biased), self.layout.zero

    def codes(self, at: Place, word: Size) -> Var:
        def load(offset: Size) -> Var:
            return self._word(at, (offset - self.bytes.start) // WORD)

        k = at.k + word * WORD
        if self.layout.zero is not None:
            unsigned: Var = self.layout.code(self._reader(at), k, load, _EACH_BYTE)
            return unsigned
        codes = load(self.layout.fields(k)[0].offset)
        return codes ^ 128 * _EACH_BYTE if self.zero else codes

    def factors(self, at: Place) -> Factors:
        return Factors(*self.layout.scales(self._reader(at), at.k))

    def _reader(self, at: Place) -> Reader:
        first, own = 0 if self.bytes.start else self.bytes.stop, run_from(at.column, at.lanes)
        return Reader(
            apply,
            lambda offset: self.tensors.read(
                2, [at.panel, at.block, offset - first, own], at.lanes
            ),
            lambda size: self.b.index(size, I32),
        )


class Codes(Weights):
    """`graph.matmul_nbits`. Unless it is `biased`, a byte is read as a signed one, 128 less."""

    def __init__(self, tensors: Tensors, biased: bool) -> None:
        super().__init__(tensors)
        op, self.bits = tensors.op, tensors.op["bits"]
        words = sizes.evaluate(op.operands[1].tensor.shape[2], {})
        self.block = self.group = self.run = words * WORD * 8 // self.bits
        self.instruction = self._instruction(self.bits, biased)
        self.is_signed = self.bits == 8 and not biased
        self.zero = op["offset"] - 128 * self.is_signed
        self.has_zeros = len(op.operands) > 3

    def codes(self, at: Place, word: Size) -> Var:
        fields = 8 // self.bits
        data = self._word(at, word // fields)
        shift: int = sizes.evaluate(word % fields, {}) * self.bits
        if self.bits == 8:
            return data ^ 128 * _EACH_BYTE if self.is_signed else data
        mask: int = _EACH_BYTE * ((1 << self.bits) - 1)
        return (data >> shift if shift else data) & mask

    def factors(self, at: Place) -> Factors:
        index = [at.panel, at.block, run_from(at.column, at.lanes)]
        scale = self.tensors.read(2, index, at.lanes).convert(F32)
        if not self.has_zeros:
            return Factors(scale)
        zero = self.tensors.read(3, index, at.lanes).convert(I32)
        return Factors(scale, zero=zero + self.zero if self.zero else zero)


class Decoded(Weights):
    """So many blocks of a panel in scratch, with a byte for each code. Its blocks are groups."""

    def __init__(self, source: Weights, blocks: int) -> None:
        super().__init__(source.tensors)
        self.source, self.block, self.group = source, source.group, source.group
        self.run, self.instruction, self.zero = source.run, source.instruction, source.zero
        self.has_minimum, self.has_zeros = source.has_minimum, source.has_zeros
        self.words = self.b.alloc(blocks * source.block // WORD * PANEL, I32, "codes")
        count = blocks * source.block // source.group * PANEL
        needs = (
            ("scales", F32, True),
            ("minima", F32, self.has_minimum),
            ("zeros", I32, self.has_zeros),
        )
        self.buffers = [
            self.b.alloc(count, type, name) if is_needed else None
            for name, type, is_needed in needs
        ]

    def fill(self, panel: Size, first: Size, blocks: Size, lanes: int) -> None:
        b, source, groups = self.b, self.source, self.source.block // self.group
        for block in b.range(blocks, hint="block"):
            for group in b.range(groups, hint="group"):
                for column in range(0, PANEL, lanes):
                    at = Place(panel, column, lanes, first + block, group * self.group)
                    own = Place(panel, column, lanes, block * groups + group, 0)
                    for word in range(self.group // WORD):
                        b.store(self.words, self._offset(own, word), source.codes(at, word))
                    for buffer, factor in zip(self.buffers, source.factors(at), strict=True):
                        if buffer and factor is not None:
                            b.store(buffer, own.block * PANEL + column + lane, factor)

    def _offset(self, at: Place, word: Size) -> Size:
        return (at.block * (self.group // WORD) + word) * PANEL + at.column + lane

    def codes(self, at: Place, word: Size) -> Var:
        return self.b.load(self.words, self._offset(at, word), at.lanes)

    def factors(self, at: Place) -> Factors:
        offset = at.block * PANEL + at.column + lane
        scale, *others = (self.b.load(x, offset, at.lanes) if x else None for x in self.buffers)
        assert scale is not None
        return Factors(scale, *others)


def weights_of(tensors: Tensors, biased: bool) -> Weights:
    return (Codes if tensors.op.name == "graph.matmul_nbits" else Blocks)(tensors, biased)


def as_words(data: Var) -> Var:
    return data.b.pure("bitcast", [data], with_lanes(I32, data.lanes // WORD))
