"""Under `bf16-dots` a product has the bits of its instruction, whichever way it is computed."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tensmith
import tensmith_runtime
from tensmith.audit.certify import certify
from tensmith.audit.verdicts import Claim
from tensmith.capsules.providers.generated import PRODUCTS
from tensmith.driver import compile_module, lower_module
from tensmith.options import Options
from tensmith.targets import TARGETS, host_cpu
from tensmith.targets.dot_instructions import BF16_DOTS, bf16_dot
from tensmith_dialect.loop_interpreter.bf16_dots import dot_bf16
from tensmith_dialect.types import BF16, F32
from tests.plan.foreign import ARCHITECTURE, Emulator
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.machine_code import assembly
from tests.support.programs import module_of

GRADIENT = "conv_filter_gradient %x, %w {kernel_shape ="
ON = {"bf16-dots": True}
MATMUL = "%y = graph.matmul %x, %w; return %y"
TURNED = "%v = graph.transpose %w; %y = graph.matmul %x, %v; return %y"
DECODED = """%f = graph.cast %w {to = f32}; %v = graph.mul %f, 0.37
    %y = graph.matmul %x, %v; return %y"""
ATTENTION = """%t = graph.transpose %k; %s = graph.matmul %q, %t
    %m = graph.select %seen, %s, -inf; %p = graph.softmax %m {axis = -1}
    %y = graph.matmul %p, %v; return %y"""
needs_instruction = pytest.mark.skipif(not bf16_dot(host_cpu()), reason="this CPU has no bf16 dots")


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("foreign"))


def product(x, w, instruction):
    """Chains over the pairs in each block of 512 steps, and the blocks in order."""
    odd = ((0, 0), (0, x.shape[1] % 2))
    a, b = (np.pad(each, odd).astype(bfloat16, order="C").view(np.int32) for each in (x, w.T))
    blocks = np.zeros((-(-a.shape[1] // 256), len(a), len(b)), np.float32)
    for k in range(a.shape[1]):
        sums = blocks[k // 256]
        sums[:] = dot_bf16(a[:, k, None], b[None, :, k], sums, BF16_DOTS[instruction].rounding)
    return np.add.accumulate(blocks)[-1]


def drawn(type, rng, **sizes):
    *shape, element = type.split("x")
    x = rng.standard_normal([sizes[n[1]] if n[0] == "[" else int(n) for n in shape], np.float32)
    return {"f32": x, "bf16": x.astype(bfloat16), "i8": (30 * x).astype(np.int8)}[element]


def matmul(instruction, x, w):
    return product(x, w, instruction).astype(x.dtype)


def convolved(instruction, x, w):
    """Its steps go through the channels, padded to pairs, for one tap after another."""
    odd = (0, x.shape[1] % 2)
    x, w = np.pad(x[0], (odd, (1, 1), (1, 1))), np.pad(w, ((0, 0), odd, (0, 0), (0, 0)))
    rows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2)).transpose(1, 2, 3, 4, 0)
    filters = w.transpose(2, 3, 1, 0).reshape(-1, len(w))
    y = product(rows.reshape(-1, len(filters)), filters, instruction)
    return y.T.reshape(1, -1, *rows.shape[:2])


CONV = "%y = graph.conv %x, %w {pads = [1, 1, 1, 1]}; return %y"
# The body, the types of x, w and the result, whether w is a constant, and the model of its bits.
CASES = {
    "weights": (MATMUL, "[M]x1031xf32", "1031x70xf32", "[M]x70xf32", True, matmul),
    "arguments": (MATMUL, "[M]x[K]xf32", "[K]x[N]xf32", "[M]x[N]xf32", False, matmul),
    "narrow": (MATMUL, "[M]x48xbf16", "48x16xbf16", "[M]x16xbf16", True, matmul),
    "transposed": (
        *(TURNED, "[M]x46xf32", "21x46xf32", "[M]x21xf32", False),
        lambda name, x, w: product(x, w.T, name),
    ),
    "decoded": (
        *(DECODED, "[M]x64xf32", "64x40xi8", "[M]x40xf32", True),
        lambda name, x, w: product(x, w * np.float32(0.37), name),
    ),
    "window": (CONV, "1x16x[M]x9xf32", "24x16x3x3xf32", "1x24x[M]x9xf32", True, convolved),
    "colours": (CONV, "1x3x[M]x9xf32", "8x3x3x3xf32", "1x8x[M]x9xf32", True, convolved),
}


def check(case, instruction, load):
    body, x, w, result, is_bound, model = CASES[case]
    rng = np.random.default_rng(0)
    constants = {"w": drawn(w, rng)} if is_bound else {}
    run = load(module_of(body, result, x=x, w=w), constants)
    for sizes in {"M": 1, "K": 29, "N": 5}, {"M": 23, "K": 71, "N": 67}, {"M": 70, "K": 3, "N": 3}:
        inputs = {"x": drawn(x, rng, **sizes)} | ({} if is_bound else {"w": drawn(w, rng, **sizes)})
        expected = model(instruction, **inputs, **constants)
        assert_same_bits(run(inputs, expected), expected, sizes)


@needs_instruction
@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", CASES)
def test_on_this_machine(case):
    def load(module, constants):
        program = tensmith.compile(module, constants=constants, settings=ON)
        return lambda inputs, expected: run_guarded(program, inputs, [expected], at_end=True)[0]

    check(case, bf16_dot(host_cpu()), load)


@pytest.mark.skipif(ARCHITECTURE != "aarch64", reason="qemu has no AVX-512")
@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", CASES)
def test_on_arm(case, emulator):
    def load(module, constants):
        options = Options("default", TARGETS["neoverse-v1"], {}, constants, ON)
        program = emulator.load(compile_module(module, options))
        return lambda inputs, _: program(**inputs)

    check(case, "bfdot", load)


@needs_instruction
def test_groups_at_a_single_pixel_take_the_instruction_too():
    """In f32 they are summed directly. Each has an odd number of channels."""
    body = "%y = graph.conv %x, %w {group = 2}; return %y"
    module = module_of(body, "1x34x1x1xf32", x="1x6x3x3xf32", w="34x3x3x3xf32")
    rng, name = np.random.default_rng(0), bf16_dot(host_cpu())
    x, w = drawn("1x6x3x3xf32", rng), drawn("34x3x3x3xf32", rng)
    groups = zip(np.split(x, 2, 1), np.split(w, 2), strict=True)
    expected = np.concatenate([convolved(name, *group)[..., 1:2, 1:2] for group in groups], 1)
    assert_same_bits(tensmith.compile(module, constants={"w": w}, settings=ON)(x), expected)


def lowered(module, target):
    """Its loops, without the plan that only that target may carry out."""
    text = str(lower_module(module, Options(machine=target, settings=ON)))
    text = re.sub(r"plan\.nodes = \[[\d, ]*\]", "plan.nodes = []", text)
    return tensmith.parse(re.sub(r".*graph\.(audit|remark).*", "", text))


@pytest.mark.parametrize("name", ["znver4", "neoverse-v1"])
def test_the_loops_mean_the_same_without_the_instruction(name):
    """In the interpreter, and expanded to plain arithmetic, whatever this machine has."""
    module, rng = module_of(MATMUL, "2x9xf32", x="2x20xf32", w="20x9xf32"), np.random.default_rng(0)
    loops, bare = lowered(module, name), Options("default", replace(host_cpu(), requires=()))
    expanded = tensmith_runtime.load(compile_module(loops, bare))
    for scale in 1, 2.0**-63, 2.0**63:  # sums then flush, or overflow
        inputs = {"x": scale * drawn("2x20xf32", rng), "w": scale * drawn("20x9xf32", rng)}
        inputs["x"][0, 3], inputs["x"][1, 4], inputs["w"][5, 0] = np.inf, 1e-39, np.nan
        expected = product(*inputs.values(), bf16_dot(TARGETS[name]))
        assert_same_bits(tensmith.interpret(loops, inputs), expected)
        assert_same_bits(expanded(**inputs), expected)


@needs_instruction
def test_the_emulation_has_the_bits_of_the_hardware_at_the_ends_of_the_range():
    module = module_of(MATMUL, "64x64xf32", x="64x16xf32", w="16x64xf32")
    program, rng = tensmith.compile(module, settings=ON), np.random.default_rng(0)
    for exponent in -125, -66, -63, 0, 62:
        x, w = (
            np.ldexp(drawn(type, rng), exponent + rng.integers(-3, 3, (1, n), np.int32))
            for type, n in (("64x16xf32", 16), ("16x64xf32", 64))
        )
        w = w * 2.0**125 * 2.0**120 if exponent == -125 else w
        assert_same_bits(program(x, w), product(x, w, bf16_dot(host_cpu())), exponent)


@pytest.mark.parametrize("name", ["znver4", "neoverse-v1"])
def test_a_product_of_constants_has_the_bits_of_the_target(name):
    body = "%p = graph.matmul %a, %b; %y = graph.add %p, %x; return %y"
    module = module_of(body, "1x8xf32", x="1x8xf32", a="1x18xf32", b="18x8xf32")
    rng = np.random.default_rng(0)
    constants = {"a": drawn("1x18xf32", rng), "b": drawn("18x8xf32", rng)}
    constants["a"] *= np.float32(7) ** rng.integers(-3, 3, 18)  # so that the sums round
    (stored,) = compile_module(module, Options("default", name, {}, constants, ON)).constants
    expected = product(*constants.values(), bf16_dot(TARGETS[name]))
    assert_same_bits(np.frombuffer(stored, np.float32).reshape(1, 8), expected)


def attention():
    types = {"q": "[M]x18xf32", "k": "[K]x18xf32", "v": "[K]x20xf32", "seen": "[M]x[K]xi1"}
    return module_of(ATTENTION, "[M]x20xf32", **types)


def attended(rng, rows, keys):
    types = {"q": f"{rows}x18xf32", "k": f"{keys}x18xf32", "v": f"{keys}x20xf32"}
    seen = np.tri(rows, keys, keys - rows, bool)
    return {name: drawn(type, rng) for name, type in types.items()} | {"seen": seen}


@needs_instruction
def test_attention_has_the_same_bits_on_each_of_its_paths():
    program, rng = tensmith.compile(attention(), settings=ON), np.random.default_rng(0)
    (launch,) = (x for x in program.plan["launches"] if "attention" in x["kernel"])
    assert len(launch["instructions"]) == 2
    inputs = attended(rng, 50, 301)
    expected = program.run(inputs)
    np.testing.assert_allclose(expected, tensmith.interpret(attention(), inputs), atol=0.1)
    for row in 0, 49:  # one row streams the keys
        alone = inputs | {name: inputs[name][row : row + 1] for name in ("q", "seen")}
        assert_same_bits(program.run(alone), expected[row : row + 1])
    # Keys that the mask excludes are then left out one by one.
    inputs["v"][300, 5] = expected[49, 5] = np.nan
    assert_same_bits(program.run(inputs), expected)


@pytest.mark.skipif(ARCHITECTURE != "aarch64", reason="qemu has no AVX-512")
def test_attention_on_arm(emulator):
    """`bfmmla` takes the keys in fours, and a single row takes them in pairs."""
    options = Options("default", TARGETS["neoverse-v1"], settings=ON)
    program = emulator.load(compile_module(attention(), options))
    inputs = attended(np.random.default_rng(0), 7, 45)
    got = program(**inputs)
    np.testing.assert_allclose(got, tensmith.interpret(attention(), inputs), atol=0.1)
    assert_same_bits(program(**inputs | {x: inputs[x][6:] for x in ("q", "seen")}), got[6:])


@pytest.mark.parametrize(("error", "holds"), [(2**-8, True), (2**-6, False)])
def test_the_bound_on_attention_stays_tight_over_many_keys(error, holds):
    body, types = "%y = graph.attend %s, %v; return %y", {"s": "1x8192xf32", "v": "8192x1xf32"}
    op = module_of(body, "1x1xf32", **types).entry.results[0].op
    numerics = Options().registry.capsules["generated/cpu/attend/vdpbf16ps"].numerics
    inputs, one = [np.ones(x.tensor.shape, np.float32) for x in op.operands], np.ones((1, 1), "f")
    assert Claim.of(op, {}, numerics).judge(inputs, one + error, one).holds == holds


@needs_instruction
def test_the_short_exponential_is_as_exact_as_its_capsule_states():
    """Only the first key has a value, so the result is 1 / (1 + e^x), where e^x is not rounded."""
    module = module_of(
        "%y = graph.attend %s, %v; return %y", "999x2xf32", s="999x2xf32", v="2x2xf32"
    )
    x = np.linspace(-2.5, 0, 999, dtype=np.float32)
    program = tensmith.compile(module, settings=ON)
    y = program(np.stack([0 * x, x], 1), np.array([[1, 1], [0, 0]], np.float32))
    np.testing.assert_allclose(1 / y[:, 0].astype(float) - 1, np.exp(x), rtol=2**11 * 2.0**-24)


@needs_instruction
def test_winograd_takes_the_small_tile_in_bf16():
    """Small integers stay exact through its transforms."""
    module = module_of(CONV, "1x21x13x15xf32", x="1x18x13x15xf32", w="21x18x3x3xf32")
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, v.tensor.shape).astype(np.float32) for v in module.entry.arguments)
    program = tensmith.compile(module, constants={"w": w}, settings=ON | {"winograd": True})
    (launch,) = program.plan["launches"]
    assert "winograd" in launch["kernel"] and launch["instructions"]
    np.testing.assert_array_equal(program(x), tensmith.interpret(module, {"x": x, "w": w}))


@needs_instruction
@pytest.mark.sampled(2)
@pytest.mark.parametrize("lanes", [8, 2])
def test_schedules_change_no_bit(lanes):
    """With 2 lanes no instruction fits, and the expansion runs."""
    schedule = (
        f"{{schedule = {{lanes = {lanes}, tile_rows = 3, tile_vectors = 1, block_rows = 6}}}}"
    )

    def load(module, constants):
        text = str(module).replace("%x, %w", f"%x, %w {schedule}")
        program = tensmith.compile(
            tensmith.parse(text), constants=constants, settings=ON, threads=3
        )
        assert program.plan["launches"][-1]["schedule"]["lanes"] == lanes
        return lambda inputs, _: program(**inputs)

    check("weights", bf16_dot(host_cpu()), load)


@needs_instruction
@pytest.mark.sampled(4)
@pytest.mark.parametrize("element", [F32, BF16], ids=str)
@pytest.mark.parametrize("operation", [*PRODUCTS, "winograd"])
def test_capsules_keep_their_bounds(operation, element):
    options = Options(settings=ON)
    capsule = options.registry.capsules[f"generated/cpu/{operation}/{options.policy.bf16_dot}"]
    entry = certify(capsule, [element], options, "cpu")
    assert entry["holds"], entry["elements"]


@pytest.mark.skipif(ARCHITECTURE != "aarch64", reason="qemu has no AVX-512")
@pytest.mark.sampled(6)
@pytest.mark.parametrize("element", [F32, BF16], ids=str)
@pytest.mark.parametrize("operation", [*PRODUCTS, "winograd"])
def test_capsules_keep_their_bounds_on_arm(operation, element, emulator, monkeypatch):
    def load(executable, *_):
        inputs = executable.signature.inputs
        return SimpleNamespace(executable=executable, inputs=inputs, run=emulator.load(executable))

    def results_of(program, arrays):
        return [program.run(**{x.name: y for x, y in zip(program.inputs, arrays, strict=True)})]

    monkeypatch.setattr("tensmith.audit.certify.load", load)
    monkeypatch.setattr("tensmith.audit.certify.results_of", results_of)
    options = Options(machine="neoverse-v1", settings=ON)
    capsule = options.registry.capsules[f"generated/cpu/{operation}/bfdot"]
    entry = certify(capsule, [element], options, "cpu")
    assert entry["holds"], entry["elements"]


@pytest.mark.parametrize(
    ("target", "depth", "instruction"),
    [("znver4", 32, "vdpbf16ps"), ("neoverse-v1", 30, "bfdot"), ("neoverse-v1", 32, "bfmmla")],
)
def test_each_target_uses_its_instruction(target, depth, instruction):
    module = module_of(MATMUL, "6x16xf32", x=f"6x{depth}xf32", w=f"{depth}x16xf32")
    assert f"\t{instruction}" in assembly(str(module), target, settings=ON)


@pytest.mark.parametrize(
    ("target", "settings", "type", "reason"),
    [
        ("znver4", {}, "32x8xf32", "takes bf16 operands, for vdpbf16ps"),
        ("sm_80", {}, "32x8xf32", "takes bf16 operands, for mma.m16n8k16.bf16"),
        ("x86-64-v4", {}, "32x8xf32", "has no instruction that multiplies bf16"),
        ("sm_75", {}, "32x8xf32", "on sm_75, nothing multiplies bf16"),
        ("sm_80", {"tensor-cores": False}, "32x8xf32", "tensor-cores=off"),
        ("znver4", {}, "32x8xf16", "not f16"),
        ("znver4", {}, "9x8xf32", "fewer than 16 terms"),
        ("znver4", {}, "32x1xf32", "one column"),
    ],
)
def test_a_remark_says_whether_it_applies(target, settings, type, reason):
    depth, columns, element = type.split("x")
    module = module_of(MATMUL, f"4x{columns}x{element}", x=f"4x{depth}x{element}", w=type)
    passes, options = "group-kernels,explain-bf16,widen,round-operands", ON | settings
    text = str(tensmith.run_passes(module, passes, target=target, settings=options))
    assert reason in text and ("takes" in reason) == ("applied = true" in text) == (
        "xbf16>" in text
    )
    again = tensmith.run_passes(tensmith.parse(text), passes, target=target, settings=options)
    assert str(again) == text


@pytest.mark.parametrize(
    ("statement", "x", "w", "y", "reason"),
    [
        ('einsum %x, %w {equation = "ik,jk"}', "4x32", "8x32", "4x8", "takes bf16"),
        ('einsum %x, %w {equation = "ik,jk"}', "4x3", "8x3", "4x8", "fewer than 16 terms"),
        ('einsum %x, %w {equation = "ik,ik->i"}', "4x32", "4x32", "4", "no matrix product"),
        ("conv_transpose %x, %w", "1x16x4", "16x8x3", "1x8x6", "takes bf16"),
        ("conv_transpose %x, %w {group = 16}", "1x16x4", "16x1x3", "1x16x6", "than 16 filters"),
        (f"{GRADIENT} [3]}}", "2x3x11", "2x16x9", "16x3x3", "takes bf16"),
        (f"{GRADIENT} [3]}}", "3x3x11", "3x16x9", "16x3x3", "takes bf16"),
        (f"{GRADIENT} [8]}}", "2x3x11", "2x16x4", "16x3x8", "fewer than 16 terms"),
    ],
)
def test_an_op_goes_by_the_products_that_it_becomes(statement, x, w, y, reason):
    module = module_of(f"%y = graph.{statement}; return %y", f"{y}xf32", x=f"{x}xf32", w=f"{w}xf32")
    passes = "group-kernels,explain-bf16,expand-layers,round-operands"
    text = str(tensmith.run_passes(module, passes, target="znver4", settings=ON))
    assert reason in text and ("takes" in reason) == ("xbf16>" in text)


def test_text_that_was_planned_for_it_needs_the_setting_and_the_instruction():
    module = module_of(MATMUL, "4x8xf32", x="4x32xf32", w="32x8xf32")
    planned = tensmith.run_passes(module, "group-kernels", target="znver4", settings=ON)
    for target, settings, message in (
        ("znver4", {}, "bf16-dots is off"),
        ("neoverse-v1", ON, "has no vdpbf16ps"),
    ):
        with pytest.raises(tensmith.CompileError, match=message):
            lower_module(planned, Options(machine=target, settings=settings))
