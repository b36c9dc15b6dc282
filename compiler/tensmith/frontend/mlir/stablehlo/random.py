"""The bits of JAX's `rbg` keys. Its default keys need nothing here: it spells Threefry out."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.frontend.mlir.bits import as_bits
from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.nodes import Node
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import UI32, UI64
from tensmith_dialect.views import resized

from .shapes import result_shape

# Of Philox-4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
_ROUNDS, _FACTORS, _BUMPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def _halves(g: Broadcasting, x: Value) -> list[Value]:
    return [g.to(x, UI32), g.to(g.right_shift(x, 32), UI32)]


def _philox(g: Broadcasting, key: Sequence[Value], words: Sequence[Value]) -> Sequence[Value]:
    for _ in range(_ROUNDS):
        pairs = zip(words[::2], _FACTORS, strict=True)
        (low0, high0), (low1, high1) = (_halves(g, g.mul(g.to(x, UI64), n)) for x, n in pairs)
        words = (
            g.xor(g.xor(high1, words[1]), key[0]),
            low1,
            g.xor(g.xor(high0, words[3]), key[1]),
            low0,
        )
        key = [g.add(x, bump) for x, bump in zip(key, _BUMPS, strict=True)]
    return words


def _counted_on(g: Broadcasting, counter: Sequence[Value], steps: Value) -> list[Value]:
    low, high = counter
    later = g.add(low, g.to(steps, UI64))
    return [later, g.add(high, g.to(g.compare(later, low, kind="lt"), UI64))]


@importer("stablehlo.rng_bit_generator", "the custom call @stablehlo.dynamic_rng_bit_generator")
def _rng_bit_generator(
    t: Translator, n: Node, state: Value, given: Value | None = None
) -> list[Value]:
    """The state is a key and a counter of 128 bits, whose upper half may be the key again."""
    g, element = t.g, n.results[1].type.dtype
    if n.word("rng_algorithm") == "THREE_FRY":
        raise CompileError("of its algorithms, only DEFAULT and PHILOX are supported")
    shape, length = result_shape(t, n, given, 1), g.number(state.tensor.count)
    key, *counter = (g.gather(state, at % length) for at in range(3))
    count, each = sizes.product(shape), 2 if element.bits == 64 else 4
    blocks = sizes.ceildiv(count, each)
    counters = _counted_on(g, counter, g.positions(blocks, 0, 2))
    words = _philox(g, _halves(g, key), [half for x in counters for half in _halves(g, x)])
    if element.bits == 64:
        pairs = zip(words[::2], words[1::2], strict=True)
        words = [g.or_(g.to(low, UI64), g.left_shift(g.to(high, UI64), 32)) for low, high in pairs]
    flat = resized(g, g.reshaped(g.concat(*words, axis=1), [blocks * each]), 0, count)
    following = [key, *_counted_on(g, counter, g.size(blocks))][:length]
    drawn = as_bits(g, g.to(flat, element.unsigned), element)
    return [g.concat(*(g.reshaped(x, [1]) for x in following), axis=0), g.reshaped(drawn, shape)]
