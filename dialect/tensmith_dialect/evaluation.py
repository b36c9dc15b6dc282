"""Runs one op with NumPy, for the interpreter and for folding constants."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .attributes import substitute_in
from .definition import Concrete
from .errors import CompileError, InputError, ResourceError
from .ir import Op
from .ops import definition_of, flow
from .support.ieee import ieee_arithmetic
from .types import Array

# NumPy counts even a view's bytes in an i64.
_MAX_ELEMENTS = 2**58


def evaluate(op: Op, operands: Sequence[Array], bound: Mapping[str, int]) -> list[Array]:
    """The results of one graph or kernel op, where `bound` gives the sizes."""
    try:
        if names := flow.names_bound_by(op):  # its reference learns those from the data
            bound = {**bound, **dict.fromkeys(names, 0)}
        for result in op.results:
            if math.prod(filter(None, result.tensor.concrete_shape(bound))) >= _MAX_ELEMENTS:
                raise MemoryError
        with np.errstate(all="ignore"), ieee_arithmetic():
            if op.name == "kernel.compute":
                from .kernels.interpreter import KernelInterpreter  # late: folding needs none

                return KernelInterpreter(op, bound, evaluate).run(operands)
            reference = definition_of(op.name).reference
            if reference is None:
                raise CompileError(f"the interpreter cannot run {op.name}", op.location)
            types = [result.tensor.substitute(bound) for result in op.results]
            results = reference(Concrete(substitute_in(op.meaning, bound), types), *operands)
    except InputError as error:
        raise type(error)(f"{op.name}: {error.message}", op.location) from None
    except MemoryError:
        raise ResourceError(f"{op.name}: its result does not fit in memory", op.location) from None
    return [np.asarray(r) for r in (results if isinstance(results, list) else [results])]
