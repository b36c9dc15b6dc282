"""Small programs that exercise one operation, at awkward sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensmith.capsules.operations import Operation
from tensmith_dialect.ops.products.quantized import CODES
from tensmith_dialect.types import ELEMENTS, I1, I8, I64, QUANTIZED, UI8, DType


@dataclass(frozen=True)
class Probe:
    """One op. A shape is a string of sizes, and `runs` gives the names' values for each call."""

    shapes: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    runs: Sequence[Mapping[str, int]] = ()
    # The operands whose element type is not the one under test.
    elements: Mapping[int, DType] = field(default_factory=dict)
    result: str | None = None  # the shape of an op that has no operand to give it


def _runs(names: str, *values: tuple[int, ...]) -> list[dict[str, int]]:
    return [dict(zip(names, row, strict=True)) for row in values]


PROBED = tuple(ELEMENTS.values())
# Empty, one element, primes, and one past a vector, a register tile and each kind of block.
_PLAIN = _runs("MN", (0, 3), (1, 1), (3, 17), (31, 67))
_FILLED = _PLAIN[1:]
_ROWS = _runs("MN", (2, 0), (0, 2), (1, 1), (7, 33), (37, 5), (2, 4097), (1, 12301))
_PRODUCTS = _runs("MKN", (0, 3, 2), (3, 0, 5), (1, 1, 1), (1, 300, 70), (7, 257, 17), (67, 19, 65))
_IMAGES = _runs("NHW", (0, 4, 4), (1, 3, 3), (2, 7, 19))
_LENGTHS = _runs("MN", (0, 3), (1, 12))
_BATCHES = _runs("M", (0,), (1,), (19,))
_BYTES = {0: UI8, 1: I8, 2: UI8, 3: I8}
_POOLING = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": True}

_BY_NAME: Mapping[str, Sequence[Probe]] = {
    "iota": [Probe(["M N"], {"axis": 1}, _PLAIN, result="M N")],
    "size": [Probe(["M N"], {"of": "M*N+1"}, _PLAIN, result="")],
    "cast": [Probe(["M N"], {"to": to}, _PLAIN) for to in PROBED],
    "bitcast": [Probe(["M N"], {"to": to}, _PLAIN) for to in PROBED],
    "dequantize": [
        Probe([f"M {element.bytes}*N"], {"format": name}, _runs("MN", (0, 1), (3, 2)), {0: UI8})
        for name, element in QUANTIZED.items()
    ],
    "quantized_matmul": [
        Probe(
            [
                f"{'M' if name == 'q8_0' else 1} {e.block}*N",
                f"2 N {len(CODES[name]) // 4} 32 4",
                f"2 N {e.bytes - len(CODES[name])} 32",
            ],
            {"format": name, "columns": 37},
            _runs("MN", (0, 1), (1, 0), (7, 2)),
            {1: UI8, 2: UI8},
        )
        for name, e in QUANTIZED.items()
    ],
    "select": [Probe(["M N", "N", "M 1"], {}, _PLAIN, {0: I1})],
    "check_index": [Probe(["M N"], {"size": 3}, _PLAIN)],
    "reshape": [Probe(["M N"], {"shape": ["N", "M"]}, _PLAIN)],
    "squeeze": [Probe(["M 1 N"], {"axes": [1]}, _PLAIN)],
    "unsqueeze": [Probe(["M N"], {"axes": [1]}, _PLAIN)],
    "flatten": [Probe(["M N 2"], {}, _PLAIN)],
    "transpose": [Probe(["M N"], {}, _PLAIN)],
    "broadcast": [Probe(["M 1 N"], {"shape": ["M", 3, "N"]}, _PLAIN)],
    "slice": [Probe(["M N"], {"starts": [1, -1], "ends": [99, -99], "steps": [2, -3]}, _PLAIN)],
    "split": [Probe(["M N+2"], {"axis": 1, "split": [2, "N"]}, _PLAIN)],
    "concat": [Probe(["M N", "M 3", "M N"], {"axis": 1}, _PLAIN)],
    "pad": [Probe(["M N"], {"pads": [1, 9, 2, 0]}, _FILLED)],
    "gather": [Probe(["M+3 N", "N"], {}, _PLAIN, {1: I64})],
    "gather_elements": [Probe(["M+3 N", "M N"], {}, _PLAIN, {1: I64})],
    "gather_nd": [Probe(["M+3 3 2", "N 2"], {}, _PLAIN, {1: I64})],
    "scatter": [Probe(["4 N", "M", "M N"], {"kind": k}, _PLAIN, {1: I64}) for k in ("add", "max")],
    "scatter_elements": [Probe(["M 3", "M N", "M N"], {"axis": 1}, _PLAIN, {1: I64})],
    "scatter_nd": [Probe(["3 4 N", "M 2", "M N"], {"reduction": "mul"}, _PLAIN, {1: I64})],
    "resize": [Probe(["M N"], {"scales": [1.5, 0.4]}, _PLAIN)],
    "einsum": [Probe(["M K", "N K", "M 2"], {"equation": "ik,jk,il->ji"}, _PRODUCTS)],
    "quantize_linear": [Probe(["M N", "N", "N"], {}, _PLAIN, {2: I8})],
    "dequantize_linear": [Probe(["M N", "N", "N"], {}, _PLAIN, {0: UI8, 2: UI8})],
    "dynamic_quantize_linear": [Probe(["M N"], {}, _PLAIN)],
    "matmul_integer": [Probe(["M K", "K N", "", "N"], {}, _PRODUCTS, _BYTES)],
    "conv_integer": [Probe(["N 4 H W", "6 4 3 3", "", "6"], {"pads": [1] * 4}, _IMAGES, _BYTES)],
    "dynamic_slice": [Probe(["M+3 N", ""], {"size": 1}, _PLAIN, {1: I64})],
    "dynamic_update": [Probe(["M+3 N", "1 N", ""], {}, _PLAIN, {2: I64})],
    "rope": [
        Probe(["M N 8", ""], {}, _PLAIN, {1: I64}),
        Probe(["M N 9", "M N"], {"pairs": "interleaved", "width": 6}, _PLAIN, {1: I64}),
    ],
    "stencil": [
        Probe(["M N"], {"kind": "laplacian", "spacing": [0.3, 2]}, _PLAIN),
        Probe(["M N", "2 1 N"], {"kind": "advection", "boundary": "periodic"}, _PLAIN),
    ],
    "frame": [Probe(["M N+4"], {"size": 3, "step": 2, "dilation": 2}, _PLAIN)],
    "materialize": [Probe(["M N"], {}, _PLAIN)],
    "softmax": [Probe(["M N"], {"axis": axis}, _ROWS) for axis in (0, 1)],
    "log_softmax": [Probe(["M N"], {"axis": axis}, _ROWS) for axis in (0, 1)],
    "layer_norm": [Probe(["M N", "N", "N"], {}, _ROWS)],
    "rms_norm": [Probe(["M N", "N"], {}, _ROWS)],
    "scan": [
        Probe(["M N"], {"axis": 1}, _ROWS[:-1]),
        Probe(["M N"], {"exclusive": True, "reverse": True, "block": 33}, _ROWS[:-2]),
    ],
    "sort": [Probe(["M N"], {}, _ROWS[:-2])],
    "top_k": [Probe(["N+3 M"], {"axis": 0, "k": 3}, _runs("MN", (0, 2), (1, 0), (3, 300)))],
    "neighbor": [Probe([f"N {d}", f"M {d}"], {"k": 5}, _PLAIN) for d in (3, 4)],
    "matmul": [Probe(["M K", "K N"], {}, _PRODUCTS), Probe(["2 M K", "K"], {}, _PRODUCTS)],
    "attend": [Probe(["M K", "K N", "M K"][:n], {}, _PRODUCTS, {2: I1}) for n in (2, 3)],
    "winograd": [Probe(["N 5 H W", f"{(m + 2) ** 2} 5 3"], {"tile": m}, _IMAGES) for m in (2, 4)],
    "conv": [
        Probe(
            ["N 4 H W", "6 2 3 3", "6"],
            {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]},
            _IMAGES,
        )
    ],
    "conv_transpose": [
        Probe(["N 4 H W", "4 3 4 3", "6"], {"group": 2, "strides": [2, 2]}, _IMAGES)
    ],
    "fft": [Probe(["M 37"], {}, _BATCHES), Probe(["M N"], {"inverse": True}, _LENGTHS)],
    "rfft": [Probe(["50 M"], {"axis": 0, "norm": "ortho", "n": 64}, _BATCHES)],
    "irfft": [Probe(["M 31"], {}, _BATCHES)],
    "max_pool": [Probe(["N 3 H W"], _POOLING, _IMAGES)],
    "average_pool": [Probe(["N 3 H W"], _POOLING, _IMAGES)],
    "global_max_pool": [Probe(["N 3 H W"], {}, _IMAGES)],
    "global_average_pool": [Probe(["N 3 H W"], {}, _IMAGES)],
    "batch_norm": [Probe(["M N 2", "N", "N", "N", "N"], {}, _PLAIN)],
}


def probes_of(operation: Operation) -> Sequence[Probe]:
    definition = operation.definition
    short = definition.name.removeprefix("graph.")
    if short == "reduce":
        runs = [run for run in _ROWS if 0 not in run.values() or "arg" not in operation.name]
        return [Probe(["M N"], {"axes": [axis]}, runs) for axis in (0, 1)]
    if short in _BY_NAME:
        return _BY_NAME[short]
    assert definition.pointwise, f"{definition.name} needs a probe"
    return [
        Probe(
            [
                ("M N", "N", "M 1")[at]
                for at, name in enumerate(definition.operands)
                if name[-1] != "*"
            ],
            {},
            _PLAIN,
        )
    ]
