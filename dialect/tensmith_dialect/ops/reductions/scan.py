"""Running sums, products and extremes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensmith_dialect.attributes import BOOL, INTEGER, choice
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.ir import Attributes
from tensmith_dialect.numerics import ROWS, ErrorModel, Probe, Promise, by_choice, exact
from tensmith_dialect.ops.arithmetic import convert, extremes, widen
from tensmith_dialect.ops.elementwise.complex import by_parts
from tensmith_dialect.site import Site, normal_axis
from tensmith_dialect.types import F64, NUMBERS, ORDERED, Array, DType, TensorType

from .derivatives import of_scan
from .reduction import BLOCK, accumulation_bound, identity

_IN_TILES, _EXACT = Promise("scan", "prefix", 0), exact("scan")
_PROMISES = {"sum": _IN_TILES, "prod": _IN_TILES, "max": _EXACT, "min": _EXACT}
SCAN_KINDS = tuple(_PROMISES)
# What `graph.scan` and `kernel.scan` share: everything but the axis.
SCANNING = {
    "kind": choice(*SCAN_KINDS),
    "exclusive": BOOL.optional(False),
    "reverse": BOOL.optional(False),
    "block": BLOCK,
    "restart": BOOL.optional(False),
}


def scanned_element(site: Site) -> DType:
    return site.element(site.tensors, NUMBERS if site["kind"] in ("sum", "prod") else ORDERED)


def _infer_scan(site: Site) -> TensorType:
    (x,) = site.tensors
    if not (x.element.is_complex and site["kind"] == "sum"):
        scanned_element(site)
    normal_axis(site["axis"], x.rank)
    return x


def _running(kind: str, rows: Array) -> Array:
    """The inclusive scan along the last axis."""
    if kind in ("sum", "prod"):
        return np.asarray((np.cumsum if kind == "sum" else np.cumprod)(rows, -1, rows.dtype))
    return extremes(kind, lambda join, x: join.accumulate(x, -1), rows)


def scan_along(x: Array, axis: int, attributes: Attributes, element: DType) -> Array:
    kind, order = attributes["kind"], slice(None, None, -1 if attributes["reverse"] else 1)
    rows = np.moveaxis(widen(x) if element.is_float else x, axis, -1)[..., order]
    start = np.full((*rows.shape[:-1], 1), identity(kind, element), rows.dtype)
    cuts = range(0, rows.shape[-1], attributes["block"])[1:] if attributes["restart"] else ()
    ends = slice(None, -1) if attributes["exclusive"] else slice(1, None)
    parts = [
        _running(kind, np.concatenate([start, part], -1))[..., ends]
        for part in np.split(rows, list(cuts), -1)
    ]
    return convert(np.moveaxis(np.concatenate(parts, -1)[..., order], -1, axis), element)


def _scan(op: Concrete, x: Array) -> Array:
    if op.element.is_complex:
        return by_parts(_scan, op, x)
    return scan_along(x, op["axis"], op.attributes, op.element)


def _bound(e: ErrorModel) -> Array:
    """Each result is a reduction of its prefix, by no longer a chain than the whole row's."""
    axis = e.attributes["axis"]

    def over(function: Any, values: Array) -> Array:
        return scan_along(values, axis, {**e.attributes, "kind": function.__name__}, F64)

    return accumulation_bound(e, e.inputs[0].shape[axis], over)


# fmt: off
OPS = (
    Definition("graph.scan",
               "Each element reduced with all those before it along an axis: without itself if "
               "`exclusive`, and counting from the end if `reverse`. `block` is the length of the "
               "blocks in the fixed order. With `restart`, each block is scanned on its own.",
               ("x",), _infer_scan, _scan,
               {"kind": SCANNING["kind"], "axis": INTEGER.optional(0), **SCANNING},
               form="reduction", promises=by_choice("kind", _PROMISES), bound=_bound,
               derivative=of_scan,
               probes=[Probe(["M N"], {"axis": 1}, ROWS[:-1]),
                       Probe(["M N"], {"exclusive": True, "reverse": True, "block": 33},
                             ROWS[:-2])]),
)
# fmt: on
