"""Products of bytes on a GPU: exact, by the instruction that the plan names, and at full width."""

import re
import subprocess

import numpy as np
import pytest

import tensmith
from tensmith.backends.cuda.ptxas import assemble
from tensmith.targets.nvidia import NVIDIA_GPUS
from tests.recipes.gpu_programs import main_loops, scheduled, simulated
from tests.support.bits import assert_same_bits
from tests.support.programs import module_of

DEVICES = ["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)]
DOTS = {"tensor_cores": False}
TYPES = {"s8": "i8", "u8": "ui8"}


def product(m, k, n, format="u8.s8", turned="", **settings):
    """The operands in `turned` lie transposed in memory."""
    a, b = (TYPES[x] for x in format.split("."))
    left, right = f"{k}x{m}" if "a" in turned else f"{m}x{k}", f"{k}x{n}"
    right = f"{n}x{k}" if "b" in turned else right
    text = f"""
    func.func @main(%a: tensor<{left}x{a}>, %b: tensor<{right}x{b}>) -> tensor<{m}x{n}xi32> {{
      %x = graph.transpose %a {{perm = {[1, 0] if "a" in turned else [0, 1]}}}
      %w = graph.transpose %b {{perm = {[1, 0] if "b" in turned else [0, 1]}}}
      %p = graph.cast %x {{to = i32}}
      %q = graph.cast %w {{to = i32}}
      %y = graph.matmul %p, %q
      return %y
    }}"""
    return scheduled(text, **settings) if settings else text


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


def exact_program(text, calls=({},), **options):
    """The program, once it has agreed with the interpreter on bytes of the full range."""
    module, rng = tensmith.parse(str(text)), np.random.default_rng(0)
    program = tensmith.compile(module, **options)
    for dims in calls:
        shapes = ((x, x.type.concrete_shape(dims)) for x in program.inputs)
        inputs = {x.name: rng.integers(0, 256, shape).astype(x.dtype) for x, shape in shapes}
        assert_same_bits(program.run(inputs), tensmith.interpret(module, inputs), f"at {dims}")
    return program


def instructions(program):
    return [name for launch in program.plan["launches"] for name in launch["instructions"]]


@pytest.mark.parametrize(
    ("format", "turned"), [("u8.s8", ""), ("s8.u8", "ab"), ("s8.s8", "a"), ("u8.u8", "b")]
)
@pytest.mark.parametrize(
    ("target", "settings", "name"),
    [("sm_80", {}, "mma.m16n8k32"), ("sm_75", {}, "mma.m8n8k16"), ("sm_80", DOTS, "dp4a")],
)
def test_each_instruction_sign_and_layout(target, settings, name, format, turned, device):
    text = product(64, 160, 64, format, turned, **settings)
    program = exact_program(text, device=device, target=target, profile="reproducible")
    assert instructions(program) == [f"{name}.{format}"]
    code, shape = program.executable.code.decode(), name.removeprefix("mma.")
    spelled = f"{shape}.row.col.s32.{format}.s32"
    assert (f"dp4a.{format.replace('8', '32')}" if settings else spelled) in code
    assert ("cp.async" in code) == (target == "sm_80")
    if device == "cuda-sim":
        (launch,), schedule = program.driver.launches, program.plan["launches"][0]["schedule"]
        blocks = 64 // schedule["block_rows"] + 64 // schedule["block_columns"]
        assert launch.total.load_sectors == blocks * 64 * 160 // 32
        counters = main_loops(program, launch) if settings else launch.total
        assert counters.shared_requests > 0 == counters.bank_conflicts


def test_open_sizes(device):
    calls = [dict(zip("MKN", x, strict=True)) for x in ((37, 131, 21), (3, 0, 5), (17, 64, 48))]
    exact_program(product("[M]", "[K]", "[N]"), calls, device=device)


@pytest.mark.parametrize(
    ("k", "n", "format", "turned"),
    [(544, 64, "u8.s8", ""), (544, 24, "s8.u8", "b"), (77, 7, "s8.s8", ""), (76, 6, "u8.u8", "")],
)
def test_one_row_takes_dp4a(k, n, format, turned, device):
    program = exact_program(product(1, k, n, format, turned), device=device)
    assert instructions(program) == [f"dp4a.{format}"]
    assert b"dp4a" in program.executable.code and b"mma" not in program.executable.code


def test_open_rows_have_both_paths(device):
    program = exact_program(product("[M]", 256, 256), [{"M": 1}, {"M": 2}], device=device)
    assert [name.split(".")[0] for name in instructions(program)] == ["mma", "dp4a"]


@pytest.mark.parametrize(
    ("settings", "name"),
    [({"warp_rows": 8}, "dp4a.u8.s8"), ({"slab": 16}, "dp4a.u8.s8"), ({"slab": 8}, "mad.i32")],
)
def test_stated_tiles_take_the_fastest_instruction_that_they_hold(settings, name):
    program = exact_program(product(19, 41, 23, **settings), device="cuda-sim")
    assert instructions(program) == [name]


@pytest.mark.parametrize(
    ("shape", "target", "settings"),
    [((4096, 4096, 4096), "sm_80", {"block_rows": 32}), ((64, 160, 64), "sm_75", {"stages": 8})],
)
def test_the_other_settings_make_room_for_a_stated_one(shape, target, settings):
    module = tensmith.parse(product(*shape, **settings))
    module = tensmith.run_passes(module, "number-nodes,fuse,schedule", target=target)
    (kernel,) = (op for op in module.entry.ops if op.name == "kernel.compute")
    assert settings.items() <= kernel["schedule"].items()


@pytest.mark.parametrize(
    "padded",
    [
        "%p = graph.pad %x {axes = [2, 3], pads = [1, 1, 1, 1]}; %v = graph.cast %p {to = i32}",
        "%p = graph.cast %x {to = i32}; %v = graph.pad %p {axes = [2, 3], pads = [1, 1, 1, 1]}",
        """%z = graph.constant dense<130> : tensor<ui8>
        %p = graph.pad %x, %z {axes = [2, 3], pads = [1, 1, 1, 1]}
        %v = graph.cast %p {to = i32}""",
    ],
    ids=["bytes", "sums", "zero point"],
)
def test_a_padded_convolution(padded, device):
    body = f"{padded}; %f = graph.cast %w {{to = i32}}; %y = graph.conv %v, %f; return %y"
    module = module_of(body, "1x24x5x5xi32", x="1x16x5x5xui8", w="24x16x3x3xi8")
    (name,) = instructions(exact_program(module, device=device))
    assert re.fullmatch(r"mma\.m\w+\.(u8\.s8|s8\.u8)", name)


@pytest.mark.parametrize(
    ("op", "result", "x", "w"),
    [
        ("matmul_integer %x, %w, %p, %q", "?x?", "19x45", "45x21"),
        ("conv_integer %x, %w, %p, %q {pads = [1, 1, 1, 1]}", "?x?x?x?", "1x3x6x5", "16x3x3x3"),
    ],
    ids=["matmul", "conv"],
)
def test_quantized_ops_with_zero_points(op, result, x, w, device):
    types = {"x": f"{x}xui8", "w": f"{w}xui8", "p": "ui8", "q": "ui8"}
    module = module_of(f"%y = graph.{op}; return %y", f"{result}xi32", **types)
    assert any(
        name.startswith("mma") for name in instructions(exact_program(module, device=device))
    )


def test_quantizing_fuses_on_both_sides(device):
    body = """%h = graph.mul %a, 0.5; %x = graph.cast %h {to = ui8}; %p = graph.cast %x {to = i32}
        %q = graph.cast %b {to = i32}; %s = graph.matmul %p, %q; %f = graph.cast %s {to = f32}
        %t = graph.mul %f, 0.001; %y = graph.cast %t {to = i8}; return %y"""
    program = exact_program(module_of(body, "?x?xi8", a="20x48xf32", b="48x32xi8"), device=device)
    assert len(program.plan["launches"]) == 1 and instructions(program)[0].startswith("mma")


def test_the_largest_tiles_assemble_without_spills(ptxas, request):
    known = subprocess.check_output([ptxas, "--help"], text=True)
    targets = NVIDIA_GPUS if request.config.getoption("--all-rows") else ["sm_75", "sm_80"]
    for target in (name for name in targets if f"'{name}'" in known):
        program = simulated(product("[M]", 4096, 4096), target=target)
        assert program.plan["launches"][-1]["schedule"]["block_columns"] == 128
        for used in assemble(program.executable.code.decode(), target).resources.values():
            assert used.spill_store_bytes == used.stack_bytes == 0, target


@pytest.mark.parametrize("target", ["sm_75", "sm_80"])
def test_the_loop_interpreter_multiplies_bytes(target):
    module = tensmith.parse(product(16, 32, 16, "s8.u8"))
    lowered = tensmith.run_passes(module, "fuse,schedule,lower", target=target)
    assert 'format = "s8.u8"' in str(lowered)
    a, b = np.random.default_rng(0).integers(0, 256, (2, 512))
    inputs = {"a": a.astype(np.int8).reshape(16, 32), "b": b.astype(np.uint8).reshape(32, 16)}
    assert_same_bits(tensmith.interpret(lowered, inputs), tensmith.interpret(module, inputs))
