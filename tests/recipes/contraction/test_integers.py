"""Products of bytes give the exact sums, with each target's dot instructions."""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith.backends.registry import source_of
from tensmith.driver import compile_module, lower_module
from tensmith.options import Options
from tensmith.targets import TARGETS, host_cpu
from tensmith_dialect.ir import Module
from tensmith_dialect.types import ELEMENTS
from tests.plan.foreign import ARCHITECTURE, Emulator
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.machine_code import assembly
from tests.support.programs import module_of

MATMUL = "%y = graph.matmul_integer %x, %w, %p, %q; return %y"


def conv(attributes):
    return f"%y = graph.conv_integer %x, %w, %p, %q {{{attributes}}}; return %y"


def written(turn=""):
    return f"""{turn or "%v = graph.transpose %w {perm = [0, 1]}"}
    %a = graph.cast %x {{to = i32}}; %b = graph.cast %v {{to = i32}}
    %y = graph.matmul %a, %b; return %y"""


# The body, the result's shape, the arguments that are constants, and the types of all.
CASES = {
    "weights": (MATMUL, "[M]x70", "w", "[M]x2056xui8", "2056x70xi8", "ui8", "i8"),
    "odd depth": (MATMUL, "2x[M]x19", "wq", "2x[M]x37xi8", "37x19xui8", "i8", "19xui8"),
    "arguments": (MATMUL, "[M]x[N]", "", "[M]x[K]xui8", "[K]x[N]xui8", "[M]xui8", "[N]xui8"),
    "transposed": (written("%v = graph.transpose %w"), "[M]x21", "", "[M]x44xi8", "21x44xui8"),
    "turned result": (
        "%t = graph.matmul_integer %x, %w; %y = graph.transpose %t; return %y",
        "19x[M]",
        "",
        "[M]x24xui8",
        "24x19xi8",
    ),
    "signed": (written(), "[M]x48", "w", "[M]x24xi8", "24x48xi8"),
    "unsigned": (written(), "[M]x16", "w", "[M]x24xui8", "24x16xui8"),
    "i16": (written(), "[M]x16", "w", "[M]x6xi16", "6x16xi8"),
    "window": (
        conv("pads = [1, 1, 1, 1]"),
        "1x24x[M]x9",
        "w",
        "1x16x[M]x9xui8",
        "24x16x3x3xi8",
        "ui8",
        "i8",
    ),
    "colours": (
        conv("pads = [2, 1, 1, 2], strides = [1, 2]"),
        "2x8x[M]x5",
        "w",
        "2x3x[M]x9xi8",
        "8x3x4x4xi8",
        "i8",
        "i8",
    ),
    "groups": (
        conv("pads = [1, 1], group = 2"),
        "1x34x[M]",
        "wq",
        "1x36x[M]xui8",
        "34x18x3xui8",
        "ui8",
        "34xui8",
    ),
    "small groups": (
        conv("pads = [1, 1], group = 3, strides = [2]"),
        "1x24x[(M + 1) floordiv 2]",
        "w",
        "1x18x[M]xui8",
        "24x6x3xi8",
        "ui8",
        "i8",
    ),
    "depthwise": (
        conv("pads = [1, 1, 1, 1], group = 20"),
        "1x20x[M]x6",
        "w",
        "1x20x[M]x6xui8",
        "20x1x3x3xi8",
        "ui8",
        "i8",
    ),
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("foreign"))


def drawn(type, rng, **sizes):
    """Half are at the ends of their range, where a sum of pairs would saturate."""
    *shape, name = type.split("x")
    low, high = ELEMENTS[name].limits
    shape = [sizes[n[1]] if n[0] == "[" else int(n) for n in shape]
    return (
        rng.integers(2 * low - high, 2 * high - low, shape)
        .clip(low, high)
        .astype(ELEMENTS[name].dtype)
    )


def check(case, load):
    body, result, bound, *types = CASES[case]
    types, rng = dict(zip("xwpq", types, strict=False)), np.random.default_rng(0)
    module = module_of(body, f"{result}xi32", **types)
    constants = {name: drawn(types[name], rng) for name in bound}
    run = load(module, constants)
    for sizes in {"M": 1, "K": 9, "N": 5}, {"M": 23, "K": 70, "N": 67}:
        inputs = {x: drawn(type, rng, **sizes) for x, type in types.items() if x not in bound}
        expected = tensmith.interpret(module, inputs, constants=constants)
        assert_same_bits(run(inputs, expected), expected, sizes)


@pytest.mark.parametrize("case", CASES)
def test_on_this_machine(case):
    def load(module, constants):
        program = tensmith.compile(module, constants=constants)
        return lambda inputs, expected: run_guarded(program, inputs, [expected], at_end=True)[0]

    check(case, load)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["x86-64-v3", "cortex-a72", "neoverse-n1", "neoverse-v1"])
def test_on_other_targets(case, name, request):
    target = TARGETS[name]
    if target.architecture != ARCHITECTURE and not {*target.requires} <= {*host_cpu().requires}:
        pytest.skip(f"this CPU cannot run {name}")
    is_foreign = target.architecture == ARCHITECTURE
    loader = request.getfixturevalue("emulator") if is_foreign else tensmith_runtime

    def load(module, constants):
        program = loader.load(compile_module(module, Options("default", target, {}, constants)))
        return lambda inputs, _: program(**inputs)

    check(case, load)


@pytest.mark.parametrize("name", ["znver4", "neoverse-v1"])
def test_the_loops_mean_the_same_without_the_instruction(name):
    """In the interpreter, and expanded to plain arithmetic, whatever this machine has."""

    def lowered(module, constants):
        return tensmith.run_passes(module, "fuse,schedule,lower", target=name)

    def interpreted(module, constants):
        loops = lowered(module, constants)
        return lambda inputs, _: tensmith.interpret(loops, inputs | constants)

    def expanded(module, constants):
        target = replace(host_cpu(), requires=())
        code = compile_module(lowered(module, constants), Options("default", target))
        return lambda inputs, _: tensmith_runtime.load(code)(**inputs, **constants)

    for load in interpreted, expanded:
        check("signed" if name == "neoverse-v1" else "transposed", load)


@pytest.mark.parametrize(
    ("target", "depth", "instruction"),
    [
        ("znver4", 64, "\tvpdpbusd"),
        ("alderlake", 64, "{vex}\tvpdpbusd"),
        ("x86-64-v3", 64, "vpmaddwd"),
        ("neoverse-n1", 64, "\tsdot"),
        ("neoverse-v1", 60, "usdot"),
        ("neoverse-v1", 64, "usmmla"),
    ],
)
def test_each_target_uses_its_instruction(target, depth, instruction):
    body = "%y = graph.matmul_integer %x, %w; return %y"
    module = module_of(body, "24x64xi32", x=f"24x{depth}xui8", w=f"{depth}x64xi8")
    code = assembly(str(module), target)
    assert instruction in code and "pmaddubsw" not in code


def test_the_plan_names_the_instruction_even_of_small_groups():
    body = "%y = graph.conv_integer %x, %w {group = 4}; return %y"
    module = module_of(body, "1x32x8x8xi32", x="1x32x10x10xui8", w="32x8x3x3xi8")
    plan = compile_module(module, Options("default", TARGETS["znver4"])).plan
    assert [name for launch in plan["launches"] for name in launch["instructions"]] == ["vpdpbusd"]


def test_a_pixel_shorter_than_a_vector_is_copied_as_one_run():
    body = conv("pads = [1, 1, 1, 1], strides = [2, 2]")
    module = module_of(body, "1x64x8x8xi32", x="1x32x16x16xui8", w="64x32x3x3xi8", p="ui8", q="i8")
    lowered = lower_module(module, Options("default", TARGETS["znver4"]))
    (kernel,) = (x for x in lowered.functions.values() if "loop.instructions" in x.attributes)
    assert "masked.gather" not in source_of(Module.of(kernel), TARGETS["znver4"])


def test_a_depthwise_layer_takes_its_zero_points_out_of_the_filters():
    types = {"x": "1x32x5x5xui8", "w": "32x1x3x3xui8", "p": "ui8", "q": "32xui8"}
    module, rng = module_of(conv("group = 32"), "1x32x3x3xi32", **types), np.random.default_rng(0)
    constants = {name: drawn(type, rng) for name, type in types.items()}
    x = constants.pop("x")
    program = tensmith.compile(module, constants=constants)
    assert sum("direct" in launch["kernel"] for launch in program.plan["launches"]) == 1
    assert_same_bits(program(x), tensmith.interpret(module, {"x": x}, constants=constants))


def test_pairs_of_i16_in_text_from_an_earlier_release():
    kernel = """%y = kernel.compute %a, %b {axes = ["$m", "$n", "$k"], extents = [9, 20, 3]}
      do(%0: tensor<9x3xi32>, %1: tensor<3x20xi32>) {
      %2 = kernel.read %0 {at = ["$m", "$k"]}; %3 = kernel.read %1 {at = ["$k", "$n"]}
      %4 = kernel.contract %2, %3 {axes = ["$k"], pairs = true}
      kernel.write %4 {at = ["$m", "$n"]} } : tensor<9x20xi32>; return %y"""
    rng = np.random.default_rng(0)
    a, b = drawn("9x6xi16", rng), drawn("20x6xi16", rng)
    inputs = {"a": a.view(np.int32), "b": b.view(np.int32).T}
    for body in kernel, "%y = routine.matmul_pairs %a, %b; return %y":
        module = module_of(body, "9x20xi32", a="9x3xi32", b="3x20xi32")
        resumed = tensmith.compile(tensmith.run_passes(module, "decompose,fuse"))
        for got in resumed(**inputs), tensmith.interpret(module, inputs):
            assert_same_bits(got, a.astype(np.int32) @ b.T)
