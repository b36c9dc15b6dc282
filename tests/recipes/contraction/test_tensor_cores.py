"""Which matrix instruction serves, what the plan says of it, and what its capsules promise."""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith.audit.certify import certify
from tensmith.backends.cuda.capsules import MODULE as PTX
from tensmith.capsules.operations import OPERATIONS
from tensmith.options import Options
from tensmith.targets.matrix_instructions import BY_NAME, matrix_instruction
from tensmith_dialect.types import BF16, ELEMENTS, F16, F32, F64, I8
from tests.recipes.gpu_programs import attention, inputs_of, matmul, scheduled, simulated, workload
from tests.support.bits import assert_same_bits
from tests.support.programs import module_of

CAPSULES = [capsule for capsule in PTX.capsules if capsule.numerics.instruction]
GPUS = ["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(
    ("operand", "setting", "capability", "name"),
    [
        (F16, "half", 75, "mma.m16n8k8.f16"),
        (F16, "half", 80, "mma.m16n8k16.f16"),
        (F16, "tf32", 120, "mma.m16n8k16.f16"),
        (F16, "off", 90, "fma.f32"),
        (BF16, "half", 75, "fma.f32"),
        (BF16, "half", 86, "mma.m16n8k16.bf16"),
        (F32, "half", 90, "fma.f32"),
        (F32, "tf32", 75, "fma.f32"),
        (F32, "tf32", 80, "mma.m16n8k8.tf32"),
        (F64, "tf32", 90, "fma.f64"),
        (I8, "tf32", 90, "mad.i8"),
    ],
)
def test_the_plan_and_the_code_have_the_chosen_instruction(operand, setting, capability, name):
    assert matrix_instruction(operand, setting, capability).name == name
    options = {"target": f"sm_{capability}", "settings": {"tensor-cores": setting}}
    program = simulated(matmul(16, 32, 16, operand), **options)
    (launch,), (group,) = program.plan["launches"], program.plan["groups"]
    assert launch["instructions"] == [name]
    assert group["capsule"].endswith(name if name in BY_NAME else "contraction")
    shape, code = name.split(".")[1], program.executable.code.decode()
    assert (f"mma.sync.aligned.{shape}" in code) == ("mma.sync" in code) == (name in BY_NAME)
    assert "cp.async" not in code or capability >= 80


def test_the_plan_shows_a_scalar_fallback():
    depthwise = """
    func.func @main(%x: tensor<1x8x6x6xf16>, %w: tensor<8x1x3x3xf16>) -> tensor<1x8x4x4xf16> {
      %y = graph.conv %x, %w {group = 8}
      return %y
    }"""
    launches = simulated(depthwise).plan["launches"]
    assert [name for launch in launches for name in launch["instructions"]] == ["fma.f32"]


def test_text_for_tensor_cores_is_refused_where_they_may_not_or_cannot_run():
    passes = "select-capsules,group-kernels"
    planned = tensmith.run_passes(tensmith.parse(matmul(16, 32, 16, "f16")), passes, target="sm_80")
    with pytest.raises(tensmith.CompileError, match="'reproducible' forbids"):
        simulated(str(planned), profile="reproducible")
    with pytest.raises(tensmith.CompileError, match=r"on sm_75, f16 takes mma\.m16n8k8\.f16"):
        simulated(str(planned), target="sm_75")


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("loop.commit", "sm_75 has no asynchronous copies"),
        (
            '%d:4 = loop.mma %w, %w, %w, %w, %w, %w, %x, %x, %x, %x {format = "bf16", depth = 16}',
            r"mma\.m16n8k16\.bf16 needs sm_80",
        ),
        ('%d:4 = loop.mma %w, %w, %x {format = "f16", depth = 8}', "2 i32 of A, 1 of B, and 4 f32"),
    ],
)
def test_loop_ops_that_the_card_lacks_never_reach_llvm(op, message):
    text = f"""
    func.func @k(%out: !loop.buffer<1xf32>) attributes {{loop.tasks = 1, loop.threads = 32}} {{
      %w = loop.constant {{value = dense<0> : tensor<i32>}} : i32
      %x = loop.constant {{value = dense<0.0> : tensor<f32>}} : f32
      {op}
      loop.store %out, %x {{at = 0, where = ["-$thread"]}}
      return
    }}
    func.func @main() -> tensor<f32> {{
      %y = loop.launch {{kernel = @k}} : tensor<f32>
      return %y
    }}"""
    with pytest.raises(tensmith.CompileError, match=message):
        simulated(text, target="sm_75")


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize(
    "capsule",
    # A convolution differs from a matmul only in its indices, so one instruction will do.
    [c for c in CAPSULES if "conv" not in c.operation or c.name.endswith("k16.f16")],
    ids=lambda capsule: f"{capsule.operation}-{capsule.name}",
)
def test_capsules_keep_their_bounds(capsule, device, request, monkeypatch):
    if device == "cuda":
        request.getfixturevalue("gpu")
    else:  # the simulator takes one probe, at its last sizes
        operation = OPERATIONS[capsule.operation]
        probe = operation.definition.probes[
            {"attend": 1, "attend.statistics": 3}.get(operation.name, 0)
        ]
        one = replace(operation.definition, probes=[probe._replace(runs=probe.runs[-1:])])
        monkeypatch.setitem(OPERATIONS, operation.name, replace(operation, definition=one))
    instruction = BY_NAME[capsule.numerics.instruction]
    settings = {"tensor-cores": "tf32", "bf16-dots": capsule.needs_bf16_dots}
    options = Options(machine=f"sm_{instruction.capability}", settings=settings)
    entry = certify(capsule, [ELEMENTS[capsule.elements[0]]], options, device)
    assert entry["holds"], entry["elements"]


@pytest.mark.parametrize(
    ("text", "dims", "settings"),
    [
        (
            matmul("[M]", 72, 40, "f16"),
            {"M": 35},
            {"block_rows": 64, "block_columns": 16, "warp_columns": 16, "slab": 16, "stages": 2},
        ),
        (matmul(40, 72, 40, "f32", transposed=True), {}, {"slab": 8, "asynchronous": False}),
        (attention("f16", 32), {"S": 70}, {"warps": 1, "warp_rows": 32, "resident": False}),
    ],
    ids=["f16", "tf32", "attention"],
)
def test_schedules_change_no_bit(text, dims, settings):
    plain, other = (
        simulated(x, profile="approximate") for x in (text, scheduled(text, **settings))
    )
    assert settings.items() <= other.plan["launches"][0]["schedule"].items()
    inputs = inputs_of(plain, **dims)
    assert_same_bits(other.run(inputs), plain.run(inputs))


@pytest.mark.parametrize("element", ["f16", "f32"])
def test_an_excluded_key_contributes_nothing_on_tensor_cores(element):
    program = simulated(attention(element, 16), profile="approximate")
    assert all(name in BY_NAME for name in program.plan["launches"][0]["instructions"])
    inputs = inputs_of(program, S=70)
    expected = program.run(inputs)
    inputs["v"][..., 40, 3], inputs["v"][..., 66, 5] = -np.inf, np.nan
    expected[..., 40:, 3], expected[..., 66:, 5] = -np.inf, np.nan
    assert_same_bits(program.run(inputs), expected)


def test_winograd_gives_way_to_tensor_cores():
    plan = simulated(workload("conv3x3", "128", "16", "56", "6"), profile="approximate").plan
    (remark,) = (each for each in plan["rewrites"] if each["name"] == "winograd")
    assert not remark["applied"] and "tensor cores" in remark["reason"]
    assert ["mma.m16n8k8.tf32"] in [launch["instructions"] for launch in plan["launches"]]


@pytest.mark.parametrize(
    ("filters", "group", "on_tensor_cores"), [(1, 1, False), (8, 8, False), (8, 2, True)]
)
def test_a_convolution_names_tensor_cores_only_if_it_uses_them(filters, group, on_tensor_cores):
    module = module_of(
        f"%y = graph.conv %x, %w {{group = {group}}}; return %y",
        f"1x{filters}x32x32xf32",
        x="1x8x32x32xf32",
        w=f"{filters}x{8 // group}x1x1xf32",
    )
    plan = tensmith.compile(module, device="cuda-sim", target="sm_80", profile="approximate").plan
    used = [name for launch in plan["launches"] for name in launch["instructions"]]
    assert any("mma" in key for key in plan["capsules"]) == on_tensor_cores
    assert any("tf32" in name for name in used) == on_tensor_cores
