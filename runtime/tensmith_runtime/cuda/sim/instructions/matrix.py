"""The warp-level matrix instructions, `ldmatrix` and `mma`.

One rule gives every fragment's layout. A register, taken over the 32 lanes in order, is a tile of
8 rows in row-major order: four lanes hold a row. The registers of A are its tiles going down and
then across, and those of B are the tiles of its transpose. An accumulator's tiles have 8 columns,
so where its elements are 32 bits wide, two registers make a tile.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.batch import Batch, Step
from tensmith_runtime.cuda.sim.decoder import Decoder, Family
from tensmith_runtime.cuda.sim.faults import violation
from tensmith_runtime.cuda.sim.lanes import both, simplified
from tensmith_runtime.cuda.sim.rounding import narrow, widen
from tensmith_runtime.cuda.sim.types import B32, WARP, Type

from .transfer import route
from .warp import require_whole_warps

# By the type of A: the (m, k) of its n8 shapes, and the types of B and of the accumulator.
_FORMS = {
    "f16": (((16, 8), (16, 16)), ("f16",), ("f16", "f32")),
    "bf16": (((16, 8), (16, 16)), ("bf16",), ("f32",)),
    "tf32": (((16, 4), (16, 8)), ("tf32",), ("f32",)),
    "s8": (((8, 16), (16, 16), (16, 32)), ("s8", "u8"), ("s32",)),
    "u8": (((8, 16), (16, 16), (16, 32)), ("s8", "u8"), ("s32",)),
}


def _load_matrices(d: Decoder) -> Step:
    """Lanes 8i to 8i + 7 give the addresses of the rows of matrix i."""
    d.choice("sync"), d.choice("aligned"), d.choice("m8n8")
    count, transposes = int(d.choice("x1", "x2", "x4")[1]), d.flag("trans")
    destination, source = d.operands(2)
    writers = [d.target(element, B32) for element in d.elements(destination, (count,))]
    router = route(d, source, d.type("b16"), 8, "shared", "shared::cta")

    def step(batch: Batch) -> None:
        require_whole_warps(batch, "ldmatrix")
        lanes, mask = batch.lanes, batch.mask
        batch.mask = simplified(both(mask, np.arange(lanes.threads)[None] % WARP < 8 * count))
        parts, batch.mask = router(batch), mask
        for memory, access in parts:
            if memory is not batch.shared:
                message = "ldmatrix reads outside shared memory"
                raise violation("out-of-bounds", message, access.mask, access.address)
        matrices = batch.shared.load(lanes, parts[0][1]).reshape(-1, 4, 8, 8)
        for at, write in enumerate(writers):
            tile = matrices[:, at].swapaxes(1, 2) if transposes else matrices[:, at]
            write(batch, np.ascontiguousarray(tile).view(np.uint32).reshape(lanes.blocks, -1))

    return step


def _tiles(batch: Batch, registers: Sequence[Array], type: Type, per_tile: int = 1) -> list[Array]:
    """Each over (warps, 8, columns), in f64, which holds every product exactly."""
    warps, tiles = batch.lanes.blocks * batch.lanes.threads // WARP, []
    for at in range(0, len(registers), per_tile):
        words = np.stack([batch.lanes.full(r) for r in registers[at : at + per_tile]], axis=-1)
        tiles.append(widen(words.view(type.dtype), type).astype(np.float64).reshape(warps, 8, -1))
    return tiles


def _stored(total: Array, type: Type, saturates: bool) -> Array:
    if type.is_float:
        return narrow(total, type)
    exact = total.astype(np.int64)
    return (exact.clip(-(2**31), 2**31 - 1) if saturates else exact).astype(np.int32)


def _multiply(d: Decoder) -> Step:
    """Hardware leaves the order and the rounding of the sum open. Here it is rounded once."""
    d.choice("sync"), d.choice("aligned")
    if [m for m in d.modifiers if m in ("row", "col")] != ["row", "col"]:
        raise d.unknown("it takes .row.col")
    d.choice("row"), d.choice("col")
    result, left = d.type("f16", "f32", "s32"), d.type(*_FORMS)
    shapes, rights, accumulators = _FORMS[left.name]
    right, accumulator = d.type(*rights), d.type(*accumulators)
    named = {f"m{m}n8k{k}": (m // 8, k) for m, k in shapes}
    down, depth = named[d.choice(*named)]
    if result is not accumulator:
        raise d.unknown("the result has the accumulator's type")
    saturates = not result.is_float and d.flag("satfinite")
    steps, per_tile = depth * left.bits // 128, accumulator.bits // 16
    destination, *sources = d.operands(4)
    writers = [d.target(e, B32) for e in d.elements(destination, (down * per_tile,))]
    readers = [
        [d.source(e, B32) for e in d.elements(source, (count,))]
        for source, count in zip(sources, (down * steps, steps, down * per_tile), strict=True)
    ]

    def step(batch: Batch) -> None:
        require_whole_warps(batch, "mma")
        a, b, c = ([read(batch) for read in fragment] for fragment in readers)
        a, b = _tiles(batch, a, left), _tiles(batch, b, right)
        columns = np.concatenate(b, axis=2).swapaxes(1, 2)
        for half, tile in enumerate(_tiles(batch, c, accumulator, per_tile)):
            total = np.concatenate(a[half::down], axis=2) @ columns + tile
            total = _stored(total, result, saturates)
            words = total.view(np.uint32).reshape(batch.lanes.blocks, -1, per_tile)
            for at in range(per_tile):
                writers[half * per_tile + at](batch, words[..., at])

    return step


FAMILIES: dict[str, Family] = {"ldmatrix": _load_matrices, "mma": _multiply}
