"""The plan says how each launch really sums its products."""

import pytest

import tensmith
from tensmith.driver import plan_module
from tensmith.options import Options
from tests.recipes.gpu_programs import attention, matmul, workload
from tests.support.programs import module_of

TILE, UNIT, SCALAR = "register tile", "matrix unit", "scalar"
DEPTHWISE = module_of(
    "%y = graph.conv %x, %w {group = 8}; return %y",
    "1x8x4x4xf16",
    x="1x8x6x6xf16",
    w="8x1x3x3xf16",
)
TINY = module_of("%y = graph.matmul %x, %x; return %y", "5000x3x3xf32", x="5000x3x3xf32")


@pytest.mark.parametrize(
    ("text", "target", "ways"),
    [
        (matmul(64, 64, 64), "haswell", {TILE}),
        (matmul(1, 512, 512), "haswell", {TILE}),
        (attention(), "neoverse-n1", {TILE}),
        (DEPTHWISE, "haswell", {SCALAR}),
        (DEPTHWISE, "sm_80", {SCALAR}),
        (TINY, "gfx942", {SCALAR}),
        (matmul(1, 512, 512), "apple7", {SCALAR}),
        (matmul("[M]", 512, 512), "webgpu", {SCALAR, TILE}),  # the call's rows decide
        (matmul(64, 64, 64, "bf16"), "sm_75", {TILE}),
        (attention("f16"), "sm_75", {UNIT}),
        (workload("softmax"), "gfx1100", set()),
    ],
    ids=range(11),
)
def test_each_way(text, target, ways):
    plan = plan_module(tensmith.parse(str(text)), Options(machine=target))
    assert {way for launch in plan["launches"] for way in launch["products"]} == ways
