"""Every workload on the simulator at reduced sizes, and through ptxas at its own.

`python -m benchmarks.assemble` has all architectures and the models. Here they take turns.
"""

from functools import partial

import numpy as np
import pytest

import tensmith
from tensmith.audit.check import check
from tensmith.backends.cuda.ptxas import assemble, find_ptxas
from tensmith.driver import compile_module
from tensmith.options import Options
from tests.recipes.gpu_programs import attention, matmul, workload
from tests.support.devices import WORKLOAD_NAMES, assert_workload_agrees


@pytest.mark.parametrize("name", WORKLOAD_NAMES)
def test_it_has_the_bits_of_the_cpu_and_agrees_with_the_interpreter(name):
    assert_workload_agrees(name, partial(tensmith.compile, device="cuda-sim"))


def test_flash_attention_has_the_bits_of_its_separate_nodes():
    """Each of which is within its capsule's bound."""
    module, random = tensmith.parse(attention("f16", 16)), np.random.default_rng(0)
    inputs = {name: random.normal(size=(1, 1, 70, 16)).astype(np.float16) for name in "qkv"}
    report = check(module, Options("default", "sm_80"), "cuda-sim", inputs)
    assert report.failure is None
    used = {node.capsule for node in report.nodes}
    assert {f"generated/cuda/{op}/mma.m16n8k16.f16" for op in ("matmul", "attend")} <= used


@pytest.mark.parametrize(
    ("text", "target", "profile"),
    [
        (matmul(4096, 4096, 4096, "f16"), "sm_75", "default"),
        (matmul(4096, 4096, 4096, "bf16"), "sm_90", "default"),
        (matmul(4096, 4096, 4096), "sm_86", "default"),
        (workload("ffn"), "sm_89", "approximate"),
        (attention("f16", heads=32), "sm_80", "default"),
        (attention("f16", 128), "sm_75", "default"),
        (workload("attention"), "sm_120", "reproducible"),
        (workload("layer_norm"), "sm_100", "default"),
    ],
    ids=range(8),
)
def test_it_assembles_without_spills(text, target, profile):
    if find_ptxas() is None:
        pytest.skip("needs ptxas: pip install nvidia-cuda-nvcc")
    code = compile_module(tensmith.parse(text), Options(profile, target)).code.decode()
    assert "f32x2" not in code  # ptxas would fuse such products and sums
    assert {used.spill_store_bytes for used in assemble(code, target).resources.values()} == {0}
