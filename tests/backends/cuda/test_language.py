"""The emitted CUDA C++, compiled by NVRTC and run on the simulator."""

import pytest

from tensmith.options import Options
from tests.ops.agreement import assert_agrees
from tests.ops.cases import CASES
from tests.support.nvrtc import through_nvrtc


@pytest.mark.sampled(8, always=True)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_op_table(case):
    program = through_nvrtc(case.module, Options("default", "sm_80", {}, case.constants))
    for inputs in case.calls():
        assert_agrees(case, program, inputs)
