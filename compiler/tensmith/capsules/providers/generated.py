"""The capsules of generated code. Every back end's comes from the same kernels and the same math,
so they make the same promises, on evidence of their own."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Literal

from tensmith.capsules.capsule import ANY_SHAPES, GENERATED, Capsule, Contract, Evidence, Numerics
from tensmith.capsules.operations import OPERATIONS, Operation
from tensmith.targets import TARGETS
from tensmith.targets.matrix_instructions import MATRIX_INSTRUCTIONS, MatrixInstruction
from tensmith_dialect.numerics import Order
from tensmith_dialect.types import ELEMENTS, TENSOR_ELEMENTS

# The operations that a matrix instruction can serve.
PRODUCTS = ("matmul", "conv", "conv_transpose", "conv_filter_gradient", "attend", "einsum")
_ATTENDS = ("attend", "attend.statistics")
_UNLESS_SPLIT = ", unless `online-softmax` is on and shares the keys of few queries among blocks"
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


@cache  # each operation of each back end repeats the same few
def _tested(kind: Literal["shape", "layout", "value"], claim: str, test: str) -> Contract:
    return Contract(kind, claim, Evidence("test", test))


# The tests of every size, and of the bounds: for LLVM's code, and for source that the shim runs.
_LLVM_TESTS = (
    "tests/ops/test_ops.py::test_symbolic_sizes",
    "tests/audit/test_certify.py::test_generated_capsules_keep_their_bounds",
)
_REPRODUCIBLE = "tests/plan/test_reproducible.py"
SHIM_TESTS = (
    "tests/backends/test_on_the_shim.py::test_the_op_table",
    "tests/backends/test_on_the_shim.py::test_capsules_keep_their_bounds",
)
_SPREADS = _tested(
    "value",
    "A NaN or an infinity in the image may spread over the tiles whose patches hold it.",
    "tests/graph/rewrite/test_winograd.py::test_a_nan_stays_inside_its_tiles",
)


@cache
def _elements_on(device: str, with_blocks: bool) -> tuple[str, ...]:
    """Without those that a back end's targets lack. Inside an op it emulates them, but slowly."""
    lacked = {x for target in TARGETS.values() if target.device == device for x in target.lacks}
    known = TENSOR_ELEMENTS if with_blocks else ELEMENTS
    return tuple(name for name, element in known.items() if element.part not in lacked)


@lru_cache(maxsize=None, typed=True)
def _numerics(order: Order, ulps: float, flushes: bool) -> Numerics:
    return Numerics(order, ulps=ulps, portable=not flushes, subnormals=not flushes)


def _capsule(
    operation: Operation, device: str, flushes: bool, shared: Sequence[Contract]
) -> Capsule:
    name, promise = operation.promise.method, operation.promise
    indexed = [_INDEXED] * (operation.definition.index_operand is not None)
    contracts = (*shared, *indexed, *[_SPREADS] * (operation.name == "winograd"))
    return Capsule(
        name,
        operation.name,
        GENERATED,
        device,
        _elements_on(device, with_blocks=operation.definition.form == "blocks"),
        "checked",
        _numerics(promise.order, promise.ulps, flushes),
        contracts,
        ANY_SHAPES,
    )


def product_capsule(
    name: str,
    operation: str,
    device: str,
    elements: Sequence[str],
    numerics: Numerics,
    tests: str,
    where: str = "",
) -> Capsule:
    """One whose instruction promises a bound and no portable bits. `tests` has its evidence."""
    claims = {
        f"Results lie within the bound{where}.": "test_capsules_keep_their_bounds",
        "The bits are the same under every schedule.": "test_schedules_change_no_bit",
    }
    tested = (_tested("value", claim, f"{tests}::{test}") for claim, test in claims.items())
    taken = (*elements, *["i1"] * (operation in _ATTENDS))
    contracts = (SIZES_GUARDED, CONTIGUOUS, *tested)
    return Capsule(name, operation, GENERATED, device, taken, "checked", numerics, contracts)


def generated_capsules(
    device: str,
    same_bits: Mapping[str, str],
    flushes: bool = False,
    tests: tuple[str, str] = _LLVM_TESTS,
) -> list[Capsule]:
    """One for each operation. `same_bits` says where they are the same, and which test shows it.
    A device that `flushes` subnormal numbers has no portable bits. `tests` are those of every
    size and of the bounds."""
    shared = (
        SIZES_GUARDED,
        _tested("shape", "It takes every size, 0 and 1 included.", tests[0]),
        CONTIGUOUS,
        _tested("value", "Results lie within the bound, special values included.", tests[1]),
    )
    has_blocks = any(x.multiprocessors for x in TARGETS.values() if x.device == device)

    def contracts(operation: str) -> Iterator[Contract]:
        unless = _UNLESS_SPLIT * (has_blocks and operation in _ATTENDS)
        yield from shared
        for where, test in same_bits.items():
            claim = f"The bits are the same {where}{unless}."
            yield _tested("value", claim, f"{_REPRODUCIBLE}::{test}")

    return [_capsule(x, device, flushes, [*contracts(x.name)]) for x in OPERATIONS.values()]


def matrix_capsules(
    device: str,
    units: Collection[str],
    tests: str,
    where: str,
    exp2_ulps: float = 2,
    flushes: bool = False,
) -> list[Capsule]:
    """One for each product and each instruction of these matrix units. They come before those of
    `generated_capsules`, so that they serve where the policy admits them."""

    def capsule(name: str, operation: str, element: str, instruction: MatrixInstruction) -> Capsule:
        sums, ulps = instruction.accumulator.name, exp2_ulps if operation in _ATTENDS else 0
        numerics = Numerics(
            "tiles", sums, ulps, instruction=instruction.name, subnormals=not flushes
        )
        return product_capsule(name, operation, device, (element,), numerics, tests, where)

    own = [x for x in MATRIX_INSTRUCTIONS if x.unit in units]
    bf16_dots = (
        capsule(f"f32.{x.name}", op, "f32", x) for op in PRODUCTS for x in own if x.format == "bf16"
    )
    whole = (op for op in dict.fromkeys((*PRODUCTS, *_ATTENDS)) if op != "einsum")
    return [*bf16_dots, *(capsule(x.name, op, x.operand.name, x) for op in whole for x in own)]
