"""Every row of the table compiles for machines that the tests may not be running on."""

import pytest

from tensmith.backends.cuda.ptxas import assemble, find_ptxas
from tensmith.driver import compile_module
from tensmith.options import Options
from tests.ops.cases import CASES
from tests.support.machine_code import undefined_symbols


def compiled_for(case, target):
    """Types matter to pointwise ops and loops to the others, so each is compiled for just that."""
    case, dims = (case, {"N": 3}) if case.pointwise else (case.in_first_element(), {})
    return compile_module(case.module, Options("default", target, dims, case.constants))


def test_a_cpu_without_fma_calls_the_library():
    (case,) = (case for case in CASES if case.name == "fma")
    assert undefined_symbols(compiled_for(case, "x86-64-v2")) == {"fma", "fmaf"}


@pytest.mark.sampled(3, 6, always=True)
@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v4", "neoverse-n1"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_objects_need_almost_no_library(case, target):
    assert undefined_symbols(compiled_for(case, target)) <= {"memset", "memcpy", "fmaf", "fma"}


@pytest.mark.sampled(3, always=True)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_ptx_assembles(case):
    if find_ptxas() is None:
        pytest.skip("ptxas is not installed")
    assert assemble(compiled_for(case, "sm_80").code.decode(), "sm_80").cubin.startswith(b"\x7fELF")
