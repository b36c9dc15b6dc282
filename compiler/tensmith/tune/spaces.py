"""The schedules that are worth a try for a kernel, and what can be said of them without one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import cast

from tensmith.analysis.kernel import Kernel
from tensmith.lower.schedules import Settings, default_schedule, schedule_of
from tensmith.recipes.contraction.cpu.panels import comes_from_panels
from tensmith.recipes.contraction.cpu.recipe import typed_matrices
from tensmith.recipes.contraction.cpu.windows import Windows
from tensmith.targets import Cpu, Target
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError

from .peaks import Peaks
from .search import Space

# A measured peak is at most the true one, so a bound allows for a machine this much faster.
_HEADROOM = 1.05
_TILE_VECTORS, _TILE_ROWS = (1, 2, 3, 4, 5, 6), (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14)
_BLOCKS = (24, 48, 96, 144, 192, 288, 384, 512, 768, 1024, 2048)
# These are decided first, since they settle the register file and most of the bound.
_FIRST = ("tile_vectors", "tile_rows", "pack_a")


def space_of(
    kernel: Kernel, target: Target, bound: Mapping[str, int], peaks: Peaks | None
) -> Space:
    """Any recipe's space follows from its schedule's fields. `bound` gives the sizes."""
    schedule = default_schedule(kernel, target)
    default = asdict(schedule)
    settings = sorted(fields(schedule), key=lambda x: (*_FIRST, x.name).index(x.name))
    choices = {x.name: x.metadata.get("choices") or _around(default[x.name]) for x in settings}

    def is_legal(settings: Settings) -> bool:
        try:
            schedule_of(kernel, target, settings)
        except CompileError:
            return False
        return True

    space = Space(default, choices, is_legal)
    if not target.packs_panels or peaks is None:
        return space
    target = cast(Cpu, target)
    if "tile_rows" in default:
        space = _with_register_tiles(space, target)
    if kernel.family == "contraction" and sizes.names_of(kernel.extents.values()) <= bound.keys():
        return _of_product(space, kernel, target, bound, peaks)
    return space


def _around(value: int) -> Sequence[int | str]:
    if isinstance(value, bool):
        return (False, True)
    if value == 0:  # a setting that does not apply to this kernel
        return (0,)
    return sorted({max(value // 4, 1), max(value // 2, 1), value, 2 * value, 4 * value})


def _with_register_tiles(space: Space, target: Cpu) -> Space:
    """A tile is made of whole registers, and one that spills is not worth timing."""

    def fits(partial: Settings) -> bool:
        vectors = int(partial.get("tile_vectors", _TILE_VECTORS[0]))
        rows = int(partial.get("tile_rows", _TILE_ROWS[0]))
        return (rows + 1) * vectors + 1 <= target.vectors.registers

    tiles = {"tile_vectors": _TILE_VECTORS, "tile_rows": _TILE_ROWS, "lanes": ()}
    choices = {name: sorted({*tiles[name], int(space.default[name])}) for name in tiles}
    return replace(space, choices={**space.choices, **choices}, fits=fits)


def _blocks(default: int, extent: int) -> list[int]:
    """Blocks longer than their axis are all alike."""
    whole = default if default >= extent else next((n for n in _BLOCKS if n >= extent), default)
    return sorted({*(n for n in _BLOCKS if n < extent), whole, default})


def _of_product(
    space: Space, kernel: Kernel, target: Cpu, bound: Mapping[str, int], peaks: Peaks
) -> Space:
    """The bound counts what a core must issue: the tiles' FMAs and loads, and packing's loads."""
    matrices, instruction = typed_matrices(kernel, target)
    tile = RegisterTile(1, 1, lanes := int(space.default["lanes"]), instruction)
    # A strip is too small to count.
    copies_rows = Windows.of(kernel, matrices, tile, target) is None
    kernel = kernel.regroup(**matrices.groups)
    g, m, n, k = (sizes.evaluate(extent, bound) for extent in kernel.extents.values())
    choices = {
        **space.choices,
        "block_rows": _blocks(int(space.default["block_rows"]), m),
        "part_rows": _blocks(int(space.default["part_rows"]), m),
        "block_columns": _blocks(int(space.default["block_columns"]), n),
    }
    if m <= 1:  # one row is streamed, with no tile and no packing
        unused = ("tile_rows", "part_rows", "pack_a")
        return replace(space, choices=choices | {name: [space.default[name]] for name in unused})
    tiles = (replace(tile, vectors=vectors) for vectors in _TILE_VECTORS)
    in_place = {x.vectors for x in tiles if comes_from_panels(kernel, matrices.b, x, "k", "n")}
    fmas = peaks.flops / (2 * target.vectors.bytes // 4)

    def floor(partial: Settings) -> float:
        def most(name: str) -> int:
            return int(partial.get(name, max(choices[name])))

        def with_vectors(vectors: int) -> float:
            rows, columns = most("tile_rows"), vectors * lanes
            panels = -(-n // columns)
            steps = g * k * panels * m / rows
            tiles = steps * max(rows * vectors / fmas, (rows + vectors) / peaks.loads)
            # A block is a whole number of tiles, so it is less than a tile longer than its setting.
            packs_a = copies_rows and bool(partial.get("pack_a"))
            packs_of_a = -(-n // (most("block_columns") + columns)) * packs_a
            packs_of_b = -(-m // (most("block_rows") + rows)) * (vectors not in in_place)
            packing = g * k * (m * packs_of_a + n * packs_of_b) / lanes / peaks.loads
            return (tiles + packing) / peaks.threads / _HEADROOM

        decided = [partial["tile_vectors"]] if partial else choices["tile_vectors"]
        return min(with_vectors(int(vectors)) for vectors in decided)

    is_measured = instruction.name == "fma"
    return replace(space, choices=choices, floor=floor if is_measured else space.floor)
