"""The capsules of generated code. CPU code and PTX come from the same kernels and the same math,
so they make the same promises, on evidence of their own."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from tensmith.capsules.capsule import GENERATED, Capsule, Contract, Evidence, Numerics
from tensmith.capsules.operations import OPERATIONS, Operation
from tensmith.capsules.registry import CapsuleModule
from tensmith_dialect.ops import DEFINITIONS
from tensmith_dialect.ops.elementwise.complex import COMPLEX_ULPS
from tensmith_dialect.types import ELEMENTS, TENSOR_ELEMENTS

from .tensor_cores import tensor_core_capsules

SIZES_GUARDED = Contract(
    "shape",
    "The sizes meet the op's shape rule.",
    Evidence("guard", "what inference cannot prove is checked before the first launch"),
)
CONTIGUOUS = Contract(
    "layout",
    "Tensors are row-major and aligned, and no result overlaps an operand.",
    Evidence("guard", "the call converts any other argument, and refuses any other out buffer"),
)
_INDEXED = Contract(
    "value",
    "An index out of range fails the call, and touches no memory outside the tensor.",
    Evidence("guard", "a launch of its own checks every index and sets the status word"),
)


def _tested(kind: Literal["shape", "layout", "value"], claim: str, test: str) -> Contract:
    return Contract(kind, claim, Evidence("test", test))


_SHARED = (
    SIZES_GUARDED,
    _tested(
        "shape",
        "It takes every size, 0 and 1 included.",
        "tests/ops/test_ops.py::test_symbolic_sizes",
    ),
    CONTIGUOUS,
    _tested(
        "value",
        "Results lie within the bound, special values included.",
        "tests/audit/test_certify.py::test_generated_capsules_keep_their_bounds",
    ),
)
_SPREADS = _tested(
    "value",
    "A NaN or an infinity in the image may spread over the tiles whose patches hold it.",
    "tests/graph/rewrite/test_winograd.py::test_a_nan_stays_inside_its_tiles",
)
_SAME_BITS = {
    "cpu": [
        ("for any number of threads", "test_threads_change_no_bit"),
        ("for a row in any batch", "test_batch_changes_no_bit"),
        ("on every CPU target", "test_cpu_target_changes_no_bit"),
    ],
    "cuda": [("as the CPU's, on the PTX interpreter", "test_ptx_has_the_bits_of_the_cpu")],
}


_EXP, _RSQRT = DEFINITIONS["graph.exp"].ulps, DEFINITIONS["graph.rsqrt"].ulps
# Operations, the name of their capsule, and their order of summation and ulps.
_PROMISES: tuple[tuple[str, str, Numerics], ...] = (
    ("matmul conv conv_transpose einsum", "contraction", Numerics("blocks")),
    ("matmul_integer conv_integer", "contraction", Numerics()),
    ("quantized_matmul", "integers", Numerics("groups")),
    ("winograd", "tiles", Numerics("blocks")),
    ("attend", "online", Numerics("blocks", ulps=_EXP)),
    ("softmax log_softmax", "reduction", Numerics("lanes", ulps=_EXP)),
    ("layer_norm rms_norm", "reduction", Numerics("lanes", ulps=_RSQRT)),
    ("reduce.sum reduce.prod reduce.mean reduce.l2 matvec", "reduction", Numerics("lanes")),
    ("reduce.max reduce.min reduce.fmax reduce.argmax reduce.argmin", "reduction", Numerics()),
    ("average_pool global_average_pool", "reduction", Numerics("lanes")),
    ("max_pool global_max_pool", "reduction", Numerics()),
    ("scan.sum scan.prod", "scan", Numerics("prefix")),
    ("scan.max scan.min", "scan", Numerics()),
    ("fft rfft irfft", "stockham", Numerics("stages")),
    ("scatter scatter_elements scatter_nd", "in_order", Numerics()),
    ("sort top_k", "merges", Numerics()),
    ("neighbor", "search", Numerics()),
    ("resize.linear resize.cubic", "separable", Numerics("lanes")),
    ("quantize_linear dequantize_linear dynamic_quantize_linear", "map", Numerics()),
    ("batch_norm", "map", Numerics(ulps=5)),  # of the product, before the bias
    ("rope", "tables", Numerics(ulps=2)),  # of its two products' magnitudes
    ("stencil", "map", Numerics(ulps=4)),  # of the terms' magnitudes, beside one for each term
)
_BY_OPERATION = {
    operation: (name, numerics)
    for operations, name, numerics in _PROMISES
    for operation in operations.split()
}


def _name_and_numerics(operation: Operation) -> tuple[str, Numerics]:
    """A pointwise op declares its own error. Any other that has no row only moves elements."""
    if operation.name in _BY_OPERATION:
        return _BY_OPERATION[operation.name]
    if operation.is_complex:
        return "parts", Numerics(ulps=COMPLEX_ULPS[operation.definition.name])
    if operation.definition.pointwise:
        ulps = 0 if operation.floats is False else operation.definition.ulps
        return "polynomial" if ulps else "map", Numerics(ulps=ulps)
    return "index", Numerics()


def _capsule(operation: Operation, device: Literal["cpu", "cuda"]) -> Capsule:
    name, numerics = _name_and_numerics(operation)
    numerics = replace(numerics, portable=True)
    same_bits = (
        _tested(
            "value", f"The bits are the same {where}.", f"tests/plan/test_reproducible.py::{test}"
        )
        for where, test in _SAME_BITS[device]
    )
    indexed = [_INDEXED] * (operation.definition.index_operand is not None)
    contracts = (*_SHARED, *same_bits, *indexed, *[_SPREADS] * (operation.name == "winograd"))
    elements = tuple(TENSOR_ELEMENTS if operation.name == "dequantize" else ELEMENTS)
    return Capsule(
        name, operation.name, GENERATED, device, elements, "checked", numerics, contracts
    )


CPU = CapsuleModule("cpu", [_capsule(operation, "cpu") for operation in OPERATIONS.values()])
PTX = CapsuleModule(
    "ptx",
    [
        *tensor_core_capsules((SIZES_GUARDED, CONTIGUOUS)),  # first, where the policy admits them
        *(_capsule(operation, "cuda") for operation in OPERATIONS.values()),
    ],
)
