"""The interpreter's NumPy references as capsules. They run only where the policy asks for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.capsules.capsule import ANY_SHAPES, REFERENCE, Capsule, Contract, Evidence, Numerics
from tensmith.capsules.operations import OPERATIONS, Operation
from tensmith.capsules.registry import CapsuleModule
from tensmith_dialect.definition import Concrete
from tensmith_dialect.types import TENSOR_ELEMENTS, Array, TensorType, element_of
from tensmith_runtime.devices import HOST

from .generated import CONTIGUOUS, SIZES_GUARDED

_DEFINES = Contract(
    "value",
    "It is the op's definition: exact, or computed in f64 and rounded once.",
    Evidence(
        "test", "tests/capsules/test_providers.py::test_reference_runs_what_the_interpreter_does"
    ),
)
_CONTRACTS = (SIZES_GUARDED, CONTIGUOUS, _DEFINES)


def _capsule(operation: Operation) -> Capsule:
    definition = operation.definition

    def run(
        inputs: Sequence[Array], outputs: Sequence[Array], attributes: Mapping[str, Any]
    ) -> None:
        assert definition.reference is not None
        types = [TensorType(x.shape, element) for x in outputs if (element := element_of(x.dtype))]
        with np.errstate(all="ignore"):
            results = definition.reference(Concrete(attributes, types), *inputs)
        for output, result in zip(
            outputs, results if isinstance(results, list) else [results], strict=True
        ):
            output[...] = result

    if definition.exact and operation.promise.is_exact:
        numerics = Numerics(portable=True)
    else:  # NumPy's own functions and sums differ between machines
        numerics = Numerics("none" if definition.pointwise else "unspecified", "f64", ulps=1)
    elements = tuple(TENSOR_ELEMENTS)
    return Capsule(
        "numpy",
        operation.name,
        REFERENCE,
        HOST,
        elements,
        "checked",
        numerics,
        _CONTRACTS,
        ANY_SHAPES,
        run,
    )


# A capsule fills results that it is handed, so the data cannot decide their sizes.
_OFFERED = (x for x in OPERATIONS.values() if "binds" not in x.definition.attributes)
MODULE = CapsuleModule(REFERENCE, [*map(_capsule, _OFFERED)])
