"""CPUs: a vector file, caches, and what LLVM has to be told."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from .description import KIB, Target, VectorFile

SSE, NEON = VectorFile(16, 16, masked_loads=False), VectorFile(16, 32, masked_loads=False)
AVX2, AVX512 = VectorFile(32, 16, masked_loads=True), VectorFile(64, 32, masked_loads=True)


@dataclass(frozen=True)
class Cpu(Target):
    name: str
    architecture: str
    vectors: VectorFile
    l2_bytes: int
    requires: tuple[str, ...] = ()
    # Only the host has these. They tell machines of one model apart, in the caches.
    features: str = ""
    # Where the system may not be Linux.
    system_triple: str = ""

    device = "cpu"
    parallel_tasks = filling_threads = 16
    packs_panels = True

    @property
    def private_cache_bytes(self) -> int:
        return self.l2_bytes

    @property
    def triple(self) -> str:
        return self.system_triple or f"{self.architecture}-unknown-linux-gnu"

    @property
    def function_attributes(self) -> dict[str, str]:
        """LLVM takes every feature of a `target-cpu` for granted. So the model only tunes the
        code, which can then use nothing but what the target requires."""
        # LLVM gives each 64-bit division a branch to a 32-bit one. That saves nothing on Zen, or on
        # Intel's cores since Ice Lake, which brought GFNI.
        divides_fast = not {"sse4a", "gfni"}.isdisjoint(self.requires)
        features = [f"+{name}" for name in self.requires] + ["-idivq-to-divl"] * divides_fast
        return {
            "target-cpu": "x86-64" if self.architecture == "x86_64" else "generic",
            "target-features": ",".join(features),
            "tune-cpu": self.name,
        }

    @property
    def converts_f16(self) -> bool:
        return self.architecture != "x86_64" or "f16c" in self.requires

    @property
    def has_float_extremes(self) -> bool:
        return self.architecture != "x86_64"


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

_MODELS = (
    Cpu("x86-64-v2", "x86_64", SSE, 256 * KIB, _V2),
    Cpu("x86-64-v3", "x86_64", AVX2, 256 * KIB, _V3),
    Cpu("x86-64-v4", "x86_64", AVX512, 1024 * KIB, _V4),
    Cpu("haswell", "x86_64", AVX2, 256 * KIB, _V3),
    *(Cpu(name, "x86_64", AVX2, 256 * KIB, _BROADWELL) for name in ("broadwell", "skylake")),
    Cpu("alderlake", "x86_64", AVX2, 1280 * KIB, (*_BROADWELL, "avxvnni", "gfni")),
    Cpu("skylake-avx512", "x86_64", AVX512, 1024 * KIB, _SKYLAKE_SERVER),
    Cpu("cascadelake", "x86_64", AVX512, 1024 * KIB, (*_SKYLAKE_SERVER, "avx512vnni")),
    Cpu("icelake-server", "x86_64", AVX512, 1280 * KIB, _ICELAKE),
    Cpu("sapphirerapids", "x86_64", AVX512, 2048 * KIB, _SAPPHIRE_RAPIDS),
    *(Cpu(f"znver{n}", "x86_64", AVX2, 512 * KIB, (*_BROADWELL, "sse4a")) for n in (1, 2, 3)),
    *(Cpu(f"znver{n}", "x86_64", AVX512, 1024 * KIB, _ZEN4) for n in (4, 5)),
    Cpu("cortex-a72", "aarch64", NEON, 512 * KIB),
    Cpu("cortex-a76", "aarch64", NEON, 512 * KIB, _A76),
    Cpu("neoverse-n1", "aarch64", NEON, 1024 * KIB, _A76),
    Cpu("neoverse-v1", "aarch64", NEON, 1024 * KIB, _NEOVERSE_V1),
    *(Cpu(f"neoverse-{n}", "aarch64", NEON, 1024 * KIB, _ARMV9) for n in ("n2", "v2")),
    # macOS 12 is the first to report features by Arm's names.
    Cpu("apple-m1", "aarch64", NEON, 2048 * KIB, _A76, system_triple="arm64-apple-macosx12.0.0"),
)
CPUS = {cpu.name: cpu for cpu in _MODELS}


@cache
def host_cpu() -> Cpu:
    from tensmith_runtime.linker import host  # late: it loads LLVM

    machine = host()
    present = {name for name, on in machine.features.items() if on}
    levels = ("x86-64-v4", "x86-64-v3", "x86-64-v2") if machine.architecture == "x86_64" else ()
    name = next((n for n in levels if present >= set(CPUS[n].requires)), None)
    level = CPUS[name or ("x86-64-v2" if levels else "cortex-a72")]
    model = CPUS.get(machine.cpu, level)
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
