"""Code uses only the features that its target requires, and runs only where they are."""

import shutil
import struct
from dataclasses import replace
from pathlib import Path

import pytest

import tensmith
from tensmith import targets
from tensmith.backends.llvm.codegen import generate
from tensmith.backends.registry import source_of
from tensmith.driver import compile_module, lower_module
from tensmith.options import Options
from tensmith.targets import TARGETS, Cpu
from tensmith_runtime import linker, load
from tests.support.command import tensmith_
from tests.support.native import LIBRARY, NATIVE, run, succeeds
from tests.support.quantized import blocks, layer

CPUS = [target for target in TARGETS.values() if isinstance(target, Cpu)]
# What each of qemu's models lacks of `max`.
EMULATED = {
    "aarch64": {
        "cortex-a72": {"dotprod", "fullfp16", "bf16", "i8mm", "sve", "sve2"},
        "neoverse-n1": {"bf16", "i8mm", "sve", "sve2"},
        "a64fx": {"dotprod", "bf16", "i8mm", "sve2"},
    },
    "x86_64": {
        "max,-f16c,-movbe,-abm": {"f16c", "movbe", "lzcnt"},
        "max,-xsave": {"avx", "avx2", "fma", "f16c"},
    },
}


def quantized_layer(target):
    options = Options("approximate", target, {"M": 1}, {"w": blocks("q8_0")})
    return source_of(lower_module(layer("q8_0"), options), options.target)


def test_the_runtime_agrees_with_llvm_about_this_machine():
    host = linker.host()
    if host.architecture == "x86_64":  # elsewhere LLVM knows only some
        assert host.features.items() <= host.llvm_features.items()
    known = {name for cpu in CPUS if cpu.architecture == host.architecture for name in cpu.requires}
    assert known <= host.features.keys()


@pytest.mark.parametrize(
    ("name", "feature", "instruction"),
    [("neoverse-v1", "sve", "ptrue"), ("skylake-avx512", "avx512dq", "vpmullq")],
)
def test_a_models_name_gives_llvm_no_feature(name, feature, instruction):
    text = """func.func @main(%x: tensor<64xi64>) -> tensor<64xi64> {
      %y = graph.mul %x, %x
      return %y
    }"""
    whole, lowered = TARGETS[name], lower_module(tensmith.parse(text), Options(machine=name))
    less = replace(whole, requires=tuple(x for x in whole.requires if x != feature))
    for target in (whole, less):
        code = generate(source_of(lowered, target), target, assembly=True).decode()
        assert (instruction in code) == (target is whole)


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin24.0.0"])
@pytest.mark.parametrize("dotprod", [True, False])
def test_an_arm_host_gets_sdot_though_llvm_reports_nothing(monkeypatch, triple, dotprod):
    host = linker.Host("aarch64", triple, "apple-m1", {"dotprod": dotprod}, {})
    monkeypatch.setattr(linker, "host", lambda: host)
    monkeypatch.setattr(targets, "host_cpu", targets.host_cpu.__wrapped__)
    target = targets.target_named("apple-m1")
    assert target.triple == triple and ("dotprod" in target.requires) == dotprod
    assert (b"sdot" in generate(quantized_layer("host"), target, assembly=True)) == dotprod


def test_each_system_has_its_object_format_and_refuses_the_others(monkeypatch):
    def on(triple, **features):
        host = linker.Host("aarch64", triple, "generic", features, {})
        monkeypatch.setattr(linker, "host", lambda: host)

    if targets.host_cpu().name == "apple-m1":
        pytest.skip("here that name means the host")
    apple, linux = (
        compile_module(layer("q8_0"), Options("approximate", name, {"M": 1}, {"w": blocks("q8_0")}))
        for name in ("apple-m1", "neoverse-n1")
    )
    headers = {struct.unpack_from("<2I", code) for code in apple.objects.values()}
    assert headers == {(0xFEEDFACF, 0x0100000C)}  # 64-bit Mach-O, for arm64
    on("arm64-apple-darwin24.0.0", dotprod=True, fullfp16=True)
    with pytest.raises(tensmith.ResourceError, match="it is not for macOS"):
        load(linux)
    on("aarch64-unknown-linux-gnu", dotprod=False, fullfp16=True)
    with pytest.raises(tensmith.ResourceError, match="it is for macOS"):
        load(apple)
    with pytest.raises(tensmith.ResourceError, match=r"this CPU lacks dotprod\."):
        load(linux)


@pytest.fixture(scope="module", params=EMULATED)
def emulated(request, tmp_path_factory):
    """An architecture, and a function that runs open_image.c on one of its models."""
    architecture, folder = request.param, tmp_path_factory.mktemp("emulated")
    compiler, qemu = f"{architecture}-linux-gnu-gcc", f"qemu-{architecture}"
    for tool in (compiler, qemu):
        if shutil.which(tool) is None:
            pytest.skip(f"needs {tool}")
    source = folder / "double.mlir"
    source.write_text(
        "func.func @main(%x: tensor<f32>) -> tensor<f32> { %y = graph.add %x, %x\n return %y }"
    )
    target = {"aarch64": "neoverse-n1", "x86_64": "x86-64-v3"}[architecture]
    tensmith_(f"emit {source} --format obj --target {target} -o {folder}")
    sources = [Path(__file__).with_name("open_image.c"), folder / "program.o", *LIBRARY]
    flags = ["-static", "-pthread", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", f"-I{NATIVE}"]
    succeeds(run(compiler, *flags, f"-I{folder}", *sources, "-lm", "-o", folder / "host"))
    return architecture, lambda cpu: succeeds(run(qemu, "-cpu", cpu, folder / "host")).splitlines()


def test_a_c_host_asks_the_system_what_the_cpu_has(emulated):
    architecture, on = emulated
    result, *features = on("max")
    assert result == "3"
    known = {name for cpu in CPUS if cpu.architecture == architecture for name in cpu.requires}
    assert known <= {feature[1:] for feature in features}
    for cpu, lacking in EMULATED[architecture].items():
        result, *fewer = on(cpu)
        assert {feature[1:] for feature in {*features} - {*fewer}} == lacking
        assert result == "3" if cpu == "neoverse-n1" else "lacks a feature" in result
