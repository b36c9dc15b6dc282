"""The op table as upstream MLIR has it."""

import subprocess
from functools import cache

import numpy as np
import pytest

from tensmith.mlir.run import bindings_python

# Rewrites make these, and an export is of the graph before them.
REFUSED = ("quantized_matmul", "matmul_nbits", "winograd")


@cache
def _has_bindings():
    command = [bindings_python(), "-c", "import mlir.ir"]
    return not subprocess.run(command, capture_output=True).returncode


def skip_without_bindings():
    if not _has_bindings():
        pytest.skip("TENSMITH_MLIR_PYTHON names no Python with mlir-python-bindings")


def inputs_of(case):
    # MLIR's complex formulas have their own answers at infinities.
    return case.inputs(case.dims[-1], edges=case.pointwise and "complex" not in case.name)


def assert_row_agrees(case, actual, expected):
    for use, got, wanted in zip(case.use_of_each_result, actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), use
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(got, wanted, err_msg=str(use))
            continue
        # MLIR sums in one chain, and a sum may cancel.
        bits = wanted.real.dtype.itemsize * 8
        tolerance = {16: 1e-2, 32: 1e-5, 64: 1e-13}[bits]
        got, wanted = got.astype(complex), wanted.astype(complex)
        scale = 1 if case.pointwise else np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * scale, err_msg=str(use))
