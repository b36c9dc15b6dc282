"""The emitted Metal under Clang's check of address spaces. Apple's compiler needs a Mac."""

import re
import subprocess
from pathlib import Path

import pytest

import tensmith
from tensmith.targets import TARGETS
from tests.recipes.gpu_programs import workload
from tests.support.devices import WORKLOAD_NAMES, rows
from tests.support.shim import CLANG, needs_clang, source_for

pytestmark = needs_clang

# OpenCL would infer the space of a pointer that states none, which Metal refuses.
_UNPLACED = re.compile(
    r"(?<!device )(?<!threadgroup )(?<!constant )(?<!thread )\b[uif]\d+(x\d+)? [*&]"
)


def errors_in(source):
    language = "-xclcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "--target=spir64"
    command = [CLANG, *language, "-fsyntax-only", "-w", "-I", Path(__file__).parent, "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr + "".join(
        f"{x[0]} has no address space\n" for x in _UNPLACED.finditer(source)
    )


@pytest.mark.sampled(40, always=True)
@pytest.mark.parametrize("case", rows(TARGETS["apple7"].lacks), ids=str)
def test_the_op_table(case):
    assert errors_in(source_for(case.module, "apple7", case.constants)) == ""


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
def test_workloads(name):
    assert errors_in(source_for(tensmith.parse(workload(name)), "apple7")) == ""


def test_planted_errors_are_found():
    source = source_for(tensmith.parse(workload("matmul")), "apple7")
    assert errors_in(source) == ""
    for old, new, error in [
        ("(const device f32x4 *)", "(const threadgroup f32x4 *)", "address space|casting"),
        ("(const device f32x4 *)", "(const f32x4 *)", "has no address space"),
        ("    device f32 *out", "    constant f32 *out", "address space|read-only|casting"),
    ]:
        assert old in source and re.search(error, errors_in(source.replace(old, new, 1)))
