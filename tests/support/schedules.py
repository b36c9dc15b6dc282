"""Random legal schedules."""

import contextlib
from dataclasses import replace

import tensmith
from tensmith.analysis.kernel import Kernel
from tensmith.lower.schedules import schedule_of
from tensmith.passes.discardable import STATED, is_node
from tensmith_dialect.builder import rewrite_graphs

# Every number that some recipe takes for the setting. A flag needs no entry.
SETTINGS = {
    "task_blocks": (1, 3, 32),
    "lanes": (1, 2, 4, 8, 16, 32, 64),
    **dict.fromkeys(("task_elements", "task_points", "block_elements"), (1, 7, 100, 8192)),
    **dict.fromkeys(("tile_rows", "pixels", "rows", "queries", "blocks"), (1, 2, 3, 5, 8)),
    **dict.fromkeys(("tile_vectors", "vectors"), (1, 2, 3)),
    **dict.fromkeys(("block_rows", "block_columns", "part_rows"), (1, 7, 8, 16, 20, 32, 64, 100)),
    **dict.fromkeys(("warp_rows", "warp_columns", "task_columns"), (16, 32, 64)),
    **dict.fromkeys(("registers", "tiles", "warps"), (1, 2, 4, 8)),
    "short_rows": (0, 3, 24, 128),
    "small_side": (0, 4, 8),
    "threads": (32, 96, 128, 256),
    "layout": ("packets", "rows", "apart", "tiles"),
    "team": (0, 32, 96, 128),
    "slab": (8, 16, 32),
    "stages": (2, 3),
    "block_keys": (64, 128, 256),
}


def rescheduled(module, target, random):
    """A scheduled module with each setting drawn anew, as far as its recipe accepts that."""

    def redraw(builder, op, operands):
        if op.name != "kernel.compute":
            return None
        kernel, settings = Kernel.of(op), dict(op["schedule"])
        for name in random.sample(list(settings), len(settings)):
            choices = (False, True) if isinstance(settings[name], bool) else SETTINGS[name]
            drawn = {**settings, name: random.choice(choices)}
            with contextlib.suppress(tensmith.CompileError):
                schedule_of(kernel, target, drawn)
                settings = drawn
        return builder.keep(op, operands, schedule=settings)

    return rewrite_graphs(module, redraw)


def with_stated_schedule(module, random):
    """One of the entry's nodes states a setting, which its kernel may well not have."""
    nodes = [op for op in module.entry.ops if is_node(op)]
    chosen = random.choice(nodes[-3:] or [None])
    name = random.choice(("lanes", "lanes", "lanes", "task_elements", "threads", "tile_rows"))
    stated = {STATED: {name: random.choice(SETTINGS[name])}}
    return rewrite_graphs(
        module, lambda b, op, operands: b.keep(op, operands, **stated) if op is chosen else None
    )


def spread(module):
    """A lowered module whose launches all use the pool, as small ones otherwise would not."""
    parallel = (f for f in module.functions.values() if f.attributes.get("loop.cycles", 0) != 0)
    return module.with_functions(
        *(replace(f, attributes={**f.attributes, "loop.cycles": 10**9}) for f in parallel)
    )
