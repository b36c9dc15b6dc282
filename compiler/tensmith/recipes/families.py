"""Every family of kernels, and where its recipes are. Back ends of one kind share them."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any, Literal

from tensmith.kernel.recipe import Recipe

_PLACES = {
    "map": "map.{}:RECIPE",
    "reduction": "reduction.{}.recipe:RECIPE",
    "general": "general.{}:RECIPE",
    "scan": "scan.{}:RECIPE",
    "contraction": "contraction.{}.recipe:RECIPE",
    "ranged": "ranged.{}:RECIPE",
    "direct": "direct.{}:RECIPE",
    "attention": "attention.{}.recipe:RECIPE",
    "tiled": "tiled.{}:RECIPE",
    "winograd": "winograd.{}:RECIPE",
    "quantized_matmul": "quantized.{}:RECIPE",
    "scatter": "scatter.{}:RECIPE",
    "sort_runs": "sort.{}:SORT_RUNS",
    "merge_runs": "sort.{}:MERGE_RUNS",
    "build_tree": "neighbors.{}:BUILD_TREE",
    "search_tree": "neighbors.{}:SEARCH_TREE",
    "search_panels": "neighbors.{}:SEARCH_PANELS",
    "compact": "compact.{}:RECIPE",
    "suppress": "suppress.{}:RECIPE",
    "fft": "fft.{}:RECIPE",
    "planned_fft": "fft.planned.{}:RECIPE",
}


class _Recipes(dict[str, Recipe[Any]]):
    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __missing__(self, family: str) -> Recipe[Any]:
        self[family] = resolve_name(f"{__package__}.{_PLACES[family].format(self.kind)}")
        return self[family]


def recipes_for(kind: Literal["cpu", "gpu"]) -> dict[str, Recipe[Any]]:
    """By family. Each is imported when a kernel first needs it."""
    return _Recipes(kind)
