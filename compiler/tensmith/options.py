"""Everything that a compilation depends on, beside the module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from tensmith_dialect.errors import CompileError
from tensmith_dialect.support.arguments import check_type, listed
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import Array
from tensmith_runtime.devices import DEVICES, HOST

from .capsules.capsule import FRAMEWORKS
from .capsules.policy import Policy
from .capsules.profiles import resolve_settings
from .capsules.registry import CapsuleModule, Registry
from .targets import Target, target_named
from .targets.dot_instructions import bf16_dot

__all__ = ["DEVICES", "Options"]


@dataclass(frozen=True, eq=False)
class Options:
    profile: str = "default"
    # None for this machine. Its description is looked up late, since that loads LLVM.
    machine: str | Target | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    constants: Mapping[str, Array] = field(default_factory=dict)
    settings: Mapping[str, str | bool] = field(default_factory=dict)  # on top of the profile
    provider: str = "auto"
    assurance: str = "checked"
    fallback: str = "none"
    modules: Sequence[CapsuleModule | str] = ()
    # The settings that tuning found, by each kernel's fingerprint.
    tuned: Mapping[str, Mapping[str, int | str]] = field(default_factory=dict)
    # For a host that can only repeat launches: each graph.for stays one, and counts in a tensor.
    counts_in_tensors: bool = False

    def __post_init__(self) -> None:
        check_type("the target", self.machine, str | Target | None, "a name")
        check_type("dims", self.dims, Mapping, "a mapping such as {'B': 1}")
        for name, size in self.dims.items():
            check_type("the name of a size", name, str, "a string")
            if isinstance(size, bool) or not isinstance(size, Integral) or not 0 <= size < 2**63:
                raise CompileError(
                    f"the size {name} must be a whole number from 0 to 2^63 - 1, not {size!r}"
                )
        modules = listed(
            "the modules", self.modules, CapsuleModule | str, "a CapsuleModule or a name"
        )
        object.__setattr__(self, "modules", modules)
        if self.policy.named or modules or self.fallback != "none":
            self.policy.check_provider(self.registry)

    @property
    def target(self) -> Target:
        return self.machine if isinstance(self.machine, Target) else target_named(self.machine)

    @cached_property
    def policy(self) -> Policy:
        target = None if self.machine is None else self.target
        device, capability = (target.device, target.capability) if target else (HOST, 0)
        settings = resolve_settings(self.profile, self.settings)
        choices = (self.provider, self.assurance, self.fallback, self.profile)
        dot = bf16_dot(self.target) if settings["bf16-dots"] == "on" else ""
        unit = target.matrix_unit if target else ""
        return Policy(device, *choices, settings, capability, dot, unit)

    @cached_property
    def registry(self) -> Registry:
        from .capsules.providers import registry_with  # late: a warm cache needs no capsule

        if self.fallback in FRAMEWORKS.values() and self.fallback not in self.modules:
            return registry_with([*self.modules, self.fallback])
        return registry_with(self.modules)
