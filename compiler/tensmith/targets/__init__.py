"""Targets are data: a vector file, caches, and what LLVM has to be told."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

from tensmith_dialect.errors import CompileError, hint_among
from tensmith_dialect.types import DType

CACHE_LINE = 64


@dataclass(frozen=True)
class VectorFile:
    bytes: int
    registers: int

    def lanes(self, element: DType) -> int:
        """Narrow integers take f32's lanes: CPUs have no masked accesses for more of them."""
        return self.bytes // max(4, element.part.bytes)


SSE, AVX2, AVX512, NEON = (
    VectorFile(16, 16),
    VectorFile(32, 16),
    VectorFile(64, 32),
    VectorFile(16, 32),
)


@dataclass(frozen=True)
class Cpu:
    name: str
    architecture: str
    vectors: VectorFile
    l2_bytes: int
    # What a machine must have to run the code, of the features in the runtime's features.c.
    requires: tuple[str, ...] = ()
    # Only the host has these. They tell machines of one model apart, in the caches.
    features: str = ""
    # Where the system may not be Linux.
    system_triple: str = ""

    device = "cpu"

    @property
    def triple(self) -> str:
        return self.system_triple or f"{self.architecture}-unknown-linux-gnu"

    @property
    def function_attributes(self) -> dict[str, str]:
        """LLVM takes every feature of a `target-cpu` for granted. So the model only tunes the
        code, which can then use nothing but what the target requires."""
        return {
            "target-cpu": "x86-64" if self.architecture == "x86_64" else "generic",
            "target-features": ",".join(f"+{name}" for name in self.requires),
            "tune-cpu": self.name,
        }

    @property
    def converts_f16(self) -> bool:
        return self.architecture != "x86_64" or "f16c" in self.requires

    @property
    def byte_dots(self) -> str:
        """Its instruction that adds four products of bytes to a lane, if it has one."""
        if self.architecture == "x86_64":
            return "vnni" if {"avx512vnni", "avxvnni"}.intersection(self.requires) else ""
        return "sdot" if "dotprod" in self.requires else ""


@dataclass(frozen=True)
class Gpu:
    name: str
    ptx_version: int

    device = "cuda"
    architecture = "nvptx64"
    triple = "nvptx64-nvidia-cuda"
    requires = ()
    converts_f16 = True

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_"))

    @property
    def copies_asynchronously(self) -> bool:
        return self.capability >= 80

    @property
    def shared_bytes(self) -> int:
        """The most that one block can have, which is about all that its multiprocessor has."""
        return _KIB * _SHARED_KIB.get(self.capability, _USUAL_SHARED_KIB)

    @property
    def portable_shared_bytes(self) -> int:
        """What every later device has too, on which the driver may run the same PTX."""
        return min(self.shared_bytes, _KIB * _USUAL_SHARED_KIB)

    @property
    def features(self) -> str:
        return f"+ptx{self.ptx_version}"


Target: TypeAlias = Cpu | Gpu

_V2 = ("sse4.2", "popcnt")
_V3 = (*_V2, "avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_BROADWELL = (*_V3, "prfchw")
_SKYLAKE_SERVER = (*_V4, "prfchw")
_ICELAKE = (
    *_SKYLAKE_SERVER,
    "avx512ifma",
    "avx512vbmi",
    "avx512vbmi2",
    "avx512vnni",
    "avx512vpopcntdq",
    "avx512bitalg",
    "gfni",
)
_SAPPHIRE_RAPIDS = (*_ICELAKE, "avx512bf16", "avx512fp16", "avxvnni")
_ZEN4 = (*_ICELAKE, "avx512bf16", "sse4a")
_A76 = ("dotprod", "fullfp16")
_NEOVERSE_V1 = (*_A76, "bf16", "i8mm", "sve")
_ARMV9 = (*_NEOVERSE_V1, "sve2")
_KIB = 1024

_CPUS = (
    Cpu("x86-64-v2", "x86_64", SSE, 256 * _KIB, _V2),
    Cpu("x86-64-v3", "x86_64", AVX2, 256 * _KIB, _V3),
    Cpu("x86-64-v4", "x86_64", AVX512, 1024 * _KIB, _V4),
    Cpu("haswell", "x86_64", AVX2, 256 * _KIB, _V3),
    *(Cpu(name, "x86_64", AVX2, 256 * _KIB, _BROADWELL) for name in ("broadwell", "skylake")),
    Cpu("alderlake", "x86_64", AVX2, 1280 * _KIB, (*_BROADWELL, "avxvnni", "gfni")),
    Cpu("skylake-avx512", "x86_64", AVX512, 1024 * _KIB, _SKYLAKE_SERVER),
    Cpu("cascadelake", "x86_64", AVX512, 1024 * _KIB, (*_SKYLAKE_SERVER, "avx512vnni")),
    Cpu("icelake-server", "x86_64", AVX512, 1280 * _KIB, _ICELAKE),
    Cpu("sapphirerapids", "x86_64", AVX512, 2048 * _KIB, _SAPPHIRE_RAPIDS),
    *(Cpu(f"znver{n}", "x86_64", AVX2, 512 * _KIB, (*_BROADWELL, "sse4a")) for n in (1, 2, 3)),
    *(Cpu(f"znver{n}", "x86_64", AVX512, 1024 * _KIB, _ZEN4) for n in (4, 5)),
    Cpu("cortex-a72", "aarch64", NEON, 512 * _KIB),
    Cpu("cortex-a76", "aarch64", NEON, 512 * _KIB, _A76),
    Cpu("neoverse-n1", "aarch64", NEON, 1024 * _KIB, _A76),
    Cpu("neoverse-v1", "aarch64", NEON, 1024 * _KIB, _NEOVERSE_V1),
    *(Cpu(f"neoverse-{n}", "aarch64", NEON, 1024 * _KIB, _ARMV9) for n in ("n2", "v2")),
    # macOS 12 is the first to report features by Arm's names.
    Cpu("apple-m1", "aarch64", NEON, 2048 * _KIB, _A76, system_triple="arm64-apple-macosx12.0.0"),
)
# The lowest PTX version that has the architecture and its matrix instructions.
_PTX_VERSIONS = {
    75: 65,
    80: 70,
    86: 71,
    87: 74,
    89: 78,
    90: 78,
    100: 86,
    103: 88,
    110: 90,
    120: 87,
    121: 88,
}
_USUAL_SHARED_KIB = 99
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
TARGETS: dict[str, Target] = {
    **{cpu.name: cpu for cpu in _CPUS},
    **{f"sm_{sm}": Gpu(f"sm_{sm}", version) for sm, version in _PTX_VERSIONS.items()},
}


@cache
def host_cpu() -> Cpu:
    from tensmith_runtime.linker import host  # late: it loads LLVM

    machine = host()
    present = {name for name, on in machine.features.items() if on}
    levels = ("x86-64-v4", "x86-64-v3", "x86-64-v2") if machine.architecture == "x86_64" else ()
    name = next((n for n in levels if present >= set(TARGETS[n].requires)), None)
    level = TARGETS[name or ("x86-64-v2" if levels else "cortex-a72")]
    model = TARGETS.get(machine.cpu, level)
    assert isinstance(level, Cpu) and isinstance(model, Cpu)
    return replace(
        level,
        name=machine.cpu,
        l2_bytes=model.l2_bytes,
        requires=tuple(sorted(present)),
        features=",".join(
            f"{'+' if on else '-'}{name}" for name, on in sorted(machine.llvm_features.items())
        ),
        system_triple=machine.triple,
    )


def target_named(name: str | None) -> Target:
    """LLVM aborts the process on a CPU that it does not know, so only listed names get there."""
    if name is None or name in ("host", "native"):
        return host_cpu()
    listed = TARGETS.get(name)
    if listed and not (isinstance(listed, Cpu) and listed.system_triple):
        return listed
    if name == host_cpu().name:  # an Apple CPU may run Linux
        return host_cpu()
    if listed:
        return listed
    if str(name).startswith("sm_"):
        known = ", ".join(known for known in TARGETS if known.startswith("sm_"))
        raise CompileError(f"unknown GPU architecture '{name}': it must be one of {known}")
    hint = hint_among(str(name), TARGETS, "known")
    raise CompileError(f"unknown target '{name}'{hint}")
