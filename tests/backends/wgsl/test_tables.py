"""The op table and the workloads, on both hosts."""

import pytest

from tensmith_dialect.types import F64
from tests.support.devices import WORKLOAD_NAMES, assert_row_agrees, assert_workload_agrees, rows


@pytest.mark.sampled(36, always=True)
@pytest.mark.parametrize("case", rows(lacks=(F64,)), ids=str)
def test_the_op_table(case, compile):
    assert_row_agrees(case, compile)


@pytest.mark.sampled(15, always=True)
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
def test_the_workloads(name, compile):
    assert_workload_agrees(name, compile, reproducible=False)
