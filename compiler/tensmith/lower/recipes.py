"""Every recipe, by device and family of kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensmith.kernel.recipe import Recipe
from tensmith.recipes.attention.cpu import recipe as cpu_attention
from tensmith.recipes.attention.gpu import recipe as gpu_attention
from tensmith.recipes.contraction.cpu import recipe as cpu_contraction
from tensmith.recipes.contraction.gpu import recipe as gpu_contraction
from tensmith.recipes.direct import cpu as cpu_direct
from tensmith.recipes.direct import gpu as gpu_direct
from tensmith.recipes.fft import cpu as cpu_fft
from tensmith.recipes.fft import gpu as gpu_fft
from tensmith.recipes.fft.planned import cpu as cpu_planned_fft
from tensmith.recipes.fft.planned import gpu as gpu_planned_fft
from tensmith.recipes.map import cpu as cpu_map
from tensmith.recipes.map import gpu as gpu_map
from tensmith.recipes.neighbors import cpu as cpu_neighbors
from tensmith.recipes.neighbors import gpu as gpu_neighbors
from tensmith.recipes.quantized import cpu as cpu_integer_dots
from tensmith.recipes.quantized import gpu as gpu_integer_dots
from tensmith.recipes.reduction.cpu import recipe as cpu_reduction
from tensmith.recipes.reduction.gpu import recipe as gpu_reduction
from tensmith.recipes.scan import cpu as cpu_scan
from tensmith.recipes.scan import gpu as gpu_scan
from tensmith.recipes.scatter import cpu as cpu_scatter
from tensmith.recipes.scatter import gpu as gpu_scatter
from tensmith.recipes.sort import cpu as cpu_sort
from tensmith.recipes.sort import gpu as gpu_sort
from tensmith.recipes.winograd import cpu as cpu_winograd
from tensmith.recipes.winograd import gpu as gpu_winograd

_ON_CPU_AND_GPU: Mapping[str, tuple[Recipe[Any], Recipe[Any]]] = {
    "map": (cpu_map.RECIPE, gpu_map.RECIPE),
    "reduction": (cpu_reduction.RECIPE, gpu_reduction.RECIPE),
    "scan": (cpu_scan.RECIPE, gpu_scan.RECIPE),
    "contraction": (cpu_contraction.RECIPE, gpu_contraction.RECIPE),
    "direct": (cpu_direct.RECIPE, gpu_direct.RECIPE),
    "attention": (cpu_attention.RECIPE, gpu_attention.RECIPE),
    "winograd": (cpu_winograd.RECIPE, gpu_winograd.RECIPE),
    "quantized_matmul": (cpu_integer_dots.RECIPE, gpu_integer_dots.RECIPE),
    "scatter": (cpu_scatter.RECIPE, gpu_scatter.RECIPE),
    "sort_runs": (cpu_sort.SORT_RUNS, gpu_sort.SORT_RUNS),
    "merge_runs": (cpu_sort.MERGE_RUNS, gpu_sort.MERGE_RUNS),
    "build_tree": (cpu_neighbors.BUILD_TREE, gpu_neighbors.BUILD_TREE),
    "search_tree": (cpu_neighbors.SEARCH_TREE, gpu_neighbors.SEARCH_TREE),
    "search_panels": (cpu_neighbors.SEARCH_PANELS, gpu_neighbors.SEARCH_PANELS),
    "fft": (cpu_fft.RECIPE, gpu_fft.RECIPE),
    "planned_fft": (cpu_planned_fft.RECIPE, gpu_planned_fft.RECIPE),
}
RECIPES: Mapping[tuple[str, str], Recipe[Any]] = {
    (device, family): recipe
    for family, recipes in _ON_CPU_AND_GPU.items()
    for device, recipe in zip(("cpu", "cuda"), recipes, strict=True)
}
