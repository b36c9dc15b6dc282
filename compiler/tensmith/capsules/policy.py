"""What the caller allows, and in what order of preference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensmith.targets.dot_instructions import BF16_DOTS
from tensmith.targets.matrix_instructions import BY_NAME, MatrixInstruction, matrix_instruction
from tensmith_dialect.errors import CompileError, hint_among
from tensmith_dialect.support.arguments import check_choice, check_type
from tensmith_dialect.types import BF16, DType
from tensmith_runtime.devices import HOST

from .capsule import FRAMEWORKS, GENERATED, REFERENCE, Capsule
from .registry import Registry

ASSURANCES = ("checked", "trusted")
FALLBACKS = ("none", REFERENCE, *FRAMEWORKS.values())


@dataclass(frozen=True)
class Policy:
    device: str = HOST
    provider: str = "auto"  # or "prefer:NAME", or "only:NAME"
    assurance: str = "checked"  # "trusted" also admits capsules that are not checked here
    fallback: str = "none"  # the provider of what nothing else can compute; naming it trusts it
    profile: str = "default"
    settings: Mapping[str, str] = field(default_factory=dict)
    capability: int = 0  # of a GPU, such as 80
    bf16_dot: str = ""  # a CPU's instruction, where the setting asks for one
    matrix_unit: str = ""  # of a GPU that has one

    def __post_init__(self) -> None:
        check_choice("assurance", self.assurance, ASSURANCES)
        check_choice("fallback", self.fallback, FALLBACKS)
        check_type("the provider", self.provider, str, "a string")
        mode, _, name = self.provider.partition(":")
        if self.provider != "auto" and not (mode in ("prefer", "only") and name):
            raise CompileError(
                f"the provider must be 'auto', 'prefer:NAME' or 'only:NAME', not '{self.provider}'"
            )

    @property
    def named(self) -> str:
        """The provider that it prefers or insists on, or nothing."""
        return self.provider.partition(":")[2]

    @property
    def against_bf16_dots(self) -> str | None:
        """Why no product takes bf16 operands under the setting of that name, if none does."""
        if self.settings.get("bf16-dots", "off") == "off":
            return f"bf16-dots is off under the profile '{self.profile}'"
        if not self.matrix_unit:
            return None if self.bf16_dot else "the target has no instruction that multiplies bf16"
        if self.instruction_for(BF16).on_tensor_cores:
            return None
        return f"{self._with_tensor_cores}, nothing multiplies bf16"

    def instruction_for(self, operand: DType) -> MatrixInstruction:
        setting = self.settings.get("tensor-cores", "off")
        return matrix_instruction(operand, setting, self.capability, self.matrix_unit)

    @property
    def _with_tensor_cores(self) -> str:
        where = f"sm_{self.capability}" if self.capability else "this target"
        return f"with tensor-cores={self.settings.get('tensor-cores', 'off')} on {where}"

    def check_provider(self, registry: Registry) -> None:
        known = sorted({capsule.provider for capsule in registry.capsules.values()})
        if self.named and self.named not in known:
            hint = hint_among(self.named, known, "enabled")
            raise CompileError(f"no enabled module offers the provider '{self.named}'{hint}")

    def rank(self, provider: str) -> tuple[bool, bool, bool, str]:
        """The named provider, then generated code, then others by name, and the reference last."""
        return provider != self.named, provider != GENERATED, provider == REFERENCE, provider

    def refusal(self, capsule: Capsule) -> str | None:
        """Why this policy does not admit `capsule`, if it does not."""
        is_fallback = capsule.provider == self.fallback != "none"
        if capsule.device != self.device:
            return f"it runs on the device '{capsule.device}', not '{self.device}'"
        if self.provider.startswith("only:") and capsule.provider != self.named and not is_fallback:
            return f"the policy admits only the provider '{self.named}'"
        if capsule.provider == REFERENCE != self.named and not is_fallback:
            return "the policy does not ask for the reference as a fallback"
        if capsule.trust == "external" and self.assurance != "trusted" and not is_fallback:
            return f"it is trusted-external, and the assurance is '{self.assurance}'"
        if self.profile == "reproducible" and not capsule.numerics.portable:
            return "its bits differ between machines or batches, which 'reproducible' forbids"
        if capsule.needs_bf16_dots and self.against_bf16_dots:
            return self.against_bf16_dots
        if (name := capsule.numerics.instruction) in BF16_DOTS:
            return None if name == self.bf16_dot else f"the target has no {name}"
        if name and (best := self.instruction_for(operand := BY_NAME[name].operand).name) != name:
            return f"{self._with_tensor_cores}, {operand} takes {best}"
        return None
