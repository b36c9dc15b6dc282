"""AMD's and Apple's matrix units. The shim emulates their builtins from the vendors' documents, and
so checks the dialect's table of layouts, which the recipes and the loop interpreter follow."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith.audit.certify import admitted, certify
from tensmith.audit.check import check
from tensmith.backends.registry import source_of
from tensmith.capsules.operations import OPERATIONS
from tensmith.driver import lower_module, plan_module
from tensmith.options import Options
from tensmith.targets.matrix_instructions import BY_NAME
from tensmith_dialect.fragments import FRAGMENTS
from tensmith_dialect.types import ELEMENTS
from tests.backends.hip.test_clang import clang
from tests.recipes.gpu_programs import attention, inputs_of, matmul, scheduled, workload
from tests.support.bits import assert_same_bits
from tests.support.shim import AMD, SHIMS, compiler_for, needs_clang, needs_compiler, source_for

EVERY_UNIT = {"tensor-cores": "tf32"}
CAPSULES = [
    pytest.param(target, capsule, id=f"{capsule.operation}-{capsule.name}")
    for target in SHIMS
    for capsule in admitted(Options(machine=target, settings={**EVERY_UNIT, "bf16-dots": True}))
    if capsule.numerics.instruction
]
each_target = pytest.mark.parametrize("target", SHIMS)


@pytest.mark.parametrize("key", FRAGMENTS, ids=str)
def test_a_layout_gives_every_element_a_place(key):
    threads, a, b, sums = FRAGMENTS[key]
    assert [x.extent for x in sums] == [a.rows.extent, b.rows.extent]
    assert a.columns.extent == b.columns.extent
    for layout in a, b, sums:
        held = [(t, e) for t in range(threads) for e in range(layout.elements)]
        places = {tuple(x.part("t", t) + x.part("e", e) for x in layout) for t, e in held}
        assert places == {*np.ndindex(*(x.extent for x in layout))}


@pytest.mark.parametrize(
    ("target", "element", "setting", "name"),
    [
        ("gfx1100", "f16", "half", "wmma11.m16n16k16.f16"),
        ("gfx1100", "f32", "tf32", "fma.f32"),
        ("gfx1201", "bf16", "half", "wmma12.m16n16k16.bf16"),
        ("gfx1201", "f16", "off", "fma.f32"),
        ("gfx942", "bf16", "tf32", "mfma.m16n16k16.bf16"),
        ("apple7", "f16", "half", "simdgroup.m8n8k8.f16"),
        ("apple7", "f32", "half", "fma.f32"),
        ("apple7", "f32", "tf32", "simdgroup.m8n8k8.f32"),
        ("webgpu", "f16", "tf32", "fma.f32"),
    ],
)
def test_the_plan_and_the_code_have_the_chosen_instruction(target, element, setting, name):
    module = tensmith.parse(matmul(16, 32, 16, element))
    options = Options(machine=target, settings={"tensor-cores": setting})
    plan, is_on_unit = plan_module(module, options), name in BY_NAME
    (launch,), (group,) = plan["launches"], plan["groups"]
    assert launch["instructions"] == [name]
    assert launch["products"] == ["matrix unit" if is_on_unit else "register tile"]
    assert group["capsule"].endswith(name if is_on_unit else "contraction")
    assert ("loop.mma" in str(lower_module(module, options))) == is_on_unit


def test_another_units_instruction_is_refused():
    module = tensmith.parse(matmul(16, 32, 16, "f16"))
    lowered = lower_module(module, Options(machine="gfx1100"))
    with pytest.raises(tensmith.CompileError, match=r"on this target, f16 takes wmma12\."):
        plan_module(lowered, Options(machine="gfx1201"))
    for target in "gfx1201", "apple7", "sm_80":
        with pytest.raises(tensmith.CompileError, match=rf"{target} has no wmma11\."):
            source_of(lowered, Options(machine=target).target)


@each_target
@pytest.mark.parametrize("transposed", [False, True])
def test_the_loop_interpreter_multiplies_whole_numbers_exactly(target, transposed):
    module, random = tensmith.parse(matmul(35, 40, 19, "f16", transposed)), np.random.default_rng(0)
    types = zip("ab", module.entry.arguments, strict=True)
    inputs = {name: random.integers(-5, 6, x.tensor.shape).astype(np.float16) for name, x in types}
    lowered = tensmith.parse(str(lower_module(module, Options(machine=target))))
    assert_same_bits(tensmith.interpret(lowered, inputs), tensmith.interpret(module, inputs))


@each_target
def test_the_loop_interpreter_runs_flash_attention(target):
    module, random = tensmith.parse(attention("f16", 16)), np.random.default_rng(0)
    inputs = {name: random.normal(size=(1, 1, 70, 16)).astype(np.float16) for name in "qkv"}
    got = tensmith.interpret(lower_module(module, Options(machine=target)), inputs)
    assert np.abs(got - tensmith.interpret(module, inputs)).max() <= 2.0**-9


@needs_compiler
@pytest.mark.sampled(16, always=True)
@pytest.mark.parametrize(("target", "capsule"), CAPSULES)
def test_capsules_keep_their_bounds(target, capsule, request, monkeypatch):
    if not request.config.getoption("--whole"):  # one probe, since each is a C++ compilation
        operation = OPERATIONS[capsule.operation]
        probe = operation.definition.probes[-(operation.name == "attend.statistics")]
        one = replace(operation.definition, probes=[probe])
        monkeypatch.setitem(OPERATIONS, operation.name, replace(operation, definition=one))
    options = Options(machine=target, settings={**EVERY_UNIT, "bf16-dots": capsule.needs_bf16_dots})
    entry = certify(capsule, [ELEMENTS[capsule.elements[0]]], options, SHIMS[target])
    assert entry["holds"] and entry["elements"], entry["elements"]


SCHEDULES = {
    "rows": (matmul("[S]", 72, 40, "f16"), {"block_columns": 16, "warp_columns": 16, "slab": 16}),
    "transposed": (matmul(40, 72, 40, "bf16", True), {"warp_rows": 32, "slab": 32, "stages": 3}),
    "attention": (attention("f16", 32), {"warps": 1, "block_columns": 16, "resident": False}),
}


@needs_compiler
@pytest.mark.sampled(5, always=True)
@pytest.mark.parametrize("name", SCHEDULES)
@each_target
def test_schedules_change_no_bit(target, name):
    text, settings = SCHEDULES[name]
    plain, other = (
        compiler_for(target)(tensmith.parse(x)) for x in (text, scheduled(text, **settings))
    )
    assert not settings.items() <= plain.plan["launches"][0]["schedule"].items()
    inputs = inputs_of(plain, S=70)
    assert_same_bits(other.run(inputs), plain.run(inputs))


@needs_compiler
@pytest.mark.sampled(4, always=True)
@pytest.mark.parametrize("online", [True, False])
@each_target
def test_attention_has_the_bits_of_its_separate_nodes(target, online):
    """Each of which is within its capsule's bound."""
    module, random = tensmith.parse(attention("f16", 24)), np.random.default_rng(0)
    inputs = {name: random.normal(size=(1, 1, 70, 24)).astype(np.float16) for name in "qkv"}
    options = Options(machine=target, settings={"online-softmax": online})
    assert plan_module(module, options)["launches"][0]["products"] == ["matrix unit"]
    assert check(module, options, SHIMS[target], inputs).failure is None


@needs_compiler
@pytest.mark.sampled(3, always=True)
@each_target
def test_an_excluded_key_contributes_nothing(target):
    program = compiler_for(target)(tensmith.parse(attention("f16", 16)))
    inputs = inputs_of(program, S=70)
    expected = program.run(inputs)
    inputs["v"][..., 40, 3], inputs["v"][..., 66, 5] = -np.inf, np.nan
    expected[..., 40:, 3], expected[..., 66:, 5] = -np.inf, np.nan
    assert_same_bits(program.run(inputs), expected)


LARGE = {
    "matmul f16": matmul(4096, 4096, 4096, "f16"),
    "matmul bf16": matmul("[M]", "[K]", "[N]", "bf16", transposed=True),
    "matmul f32": matmul(4096, 4096, 4096),
    "convolution f16": workload("conv3x3", "f32", "f16"),
    "attention f16": attention("f16", heads=32),
    "attention bf16": attention("bf16", 128),
    "attention f16, 96": attention("f16", 96),
    "attention f16, 256": attention("f16", 256),
    "attention f32": attention(),
    "attention f32, 128": attention(depth=128),
}


@needs_clang
@pytest.mark.sampled(5, always=True)
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("target", AMD)
def test_clang_compiles_products_without_spills(target, name):
    done = clang(source_for(tensmith.parse(LARGE[name]), target), target, "-S")
    assembly, sizes = done.stdout.decode(), r"\.(?:vgpr_spill_count|private_segment_fixed_size)"
    assert {*re.findall(rf"{sizes}: +(\d+)", assembly)} == {"0"}, done.stderr
    assert bool(re.search(r"\bv_(wmma|mfma)_f32_16x16x16", assembly)) == ("f32" not in name)
