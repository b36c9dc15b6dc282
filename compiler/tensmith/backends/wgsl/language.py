"""WGSL's spellings."""

from __future__ import annotations

import importlib.resources
import re
from collections.abc import Iterator

from tensmith.backends.source import doubles
from tensmith.backends.source.language import Head, Language
from tensmith.targets import TARGETS
from tensmith_dialect.types import BF16, F16, F32, F64, I1

from . import floats, integers

FIRST_SIZE = 2  # among a launch's numbers, of which each size takes two


def launch_number(position: int, words: int = 1) -> str:
    return f"launch[{position // 4}].{'xyzw'[position % 4 :][:words]}"


def _head(head: Head) -> Iterator[str]:
    """A grid has at most 65,535 workgroups in a row, so its last row may have some too many."""
    yield (
        f"@compute @workgroup_size({head.function.attributes['loop.threads']})\n"
        f"fn {head.symbol}(\n"
        "    @builtin(workgroup_id) group: vec3u,\n"
        "    @builtin(num_workgroups) grid: vec3u,\n"
        "    @builtin(local_invocation_index) thread: u32,\n"
        ") {"
    )
    yield "let task = group.y * grid.x + group.x;"
    yield f"if task >= {launch_number(1)} {{ return; }}"
    words = 1 if head.function.attributes.get("loop.narrow_indices") else 2
    for at, name in enumerate(head.sizes):
        yield f"let {name} = {launch_number(FIRST_SIZE + 2 * at, words)};"


def _library() -> dict[str, str]:
    """Each paragraph, under the name that it declares."""
    text = (importlib.resources.files(__package__) / "library.wgsl").read_text("ascii")
    declares = re.compile(r"^(?:fn|.*var<\w+>) (\w+)", re.MULTILINE)
    return {declares.findall(part)[0]: part for part in text.strip().split("\n\n")}


WGSL = Language(
    name="WGSL",
    prelude="// Written by Tensmith. launch.json says how to launch these kernels.",
    types={
        **{x: "vec2u" if x.bits == 64 else "u32" for x in (*integers.INTEGERS, F16, BF16, F64)},
        I1: "bool",
        F32: "f32",
    },
    integer=integers.literal,
    real=floats.literal,
    head=lambda head: [*_head(head)],
    spellings={
        **integers.SPELLINGS,
        **floats.SPELLINGS,
        **doubles.spellings(TARGETS["webgpu"]),
        "select": "select($c, $b, $a)",
        # Or `a < b, c > d` would be read as a template.
        "select.bool": "select(bool($c), bool($b), $a)",
    },
    definitions=_library(),
    outer_spaces=("global", "shared", "table"),
    signed="i32($a)",
    constant="let $name = $a;",
    variable="var $name = $a;",
    unset="var $name: $T;",
    counted_loop="for (var $name = $a; $test; $step) {",
    endless_loop="loop {",
    parameter="$name: $T",
    function="fn $name($parameters) -> $T {",
)
