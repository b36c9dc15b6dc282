"""Named modules contribute capsules. The registry is their capsules in one validated list."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensmith_dialect.errors import CompileError, did_you_mean
from tensmith_dialect.support.arguments import check_type, listed
from tensmith_dialect.support.lazy import cached_property
from tensmith_runtime.devices import HOST

from .capsule import GENERATED, Capsule


@dataclass(frozen=True)
class CapsuleModule:
    """A named set of capsules. `unavailable` says why they cannot run here, or gives None."""

    name: str
    capsules: Sequence[Capsule]
    unavailable: Callable[[], str | None] = lambda: None

    def __post_init__(self) -> None:
        check_type("a capsule module's name", self.name, str, "a string")
        capsules = listed(f"the capsules of '{self.name}'", self.capsules, Capsule, "a Capsule")
        object.__setattr__(self, "capsules", capsules)


@dataclass(frozen=True, eq=False)
class Registry:
    modules: tuple[CapsuleModule, ...]
    # By key: in the modules' order, and within a module in its own.
    capsules: Mapping[str, Capsule]

    @staticmethod
    def of(modules: Iterable[CapsuleModule]) -> Registry:
        named: dict[str, CapsuleModule] = {}
        owners: dict[str, str] = {}
        for module in modules:
            if module.name in named:
                raise CompileError(f"two capsule modules are named '{module.name}'")
            named[module.name] = module
            for capsule in module.capsules:
                _validate(capsule)
                if capsule.key in owners:
                    raise CompileError(
                        f"the capsule {capsule.key} is registered twice, "
                        f"by the modules '{owners[capsule.key]}' and '{module.name}'"
                    )
                owners[capsule.key] = module.name
        flat = {capsule.key: capsule for module in named.values() for capsule in module.capsules}
        return Registry(tuple(named.values()), flat)

    @cached_property
    def unavailable(self) -> dict[str, str]:
        """The reason for each capsule that cannot run here. Each module is asked once."""
        reasons = ((module, _why_unavailable(module)) for module in self.modules)
        return {c.key: reason for module, reason in reasons if reason for c in module.capsules}

    @cached_property
    def by_operation(self) -> dict[str, list[Capsule]]:
        groups: dict[str, list[Capsule]] = {}
        for capsule in self.capsules.values():
            groups.setdefault(capsule.operation, []).append(capsule)
        return groups


def _why_unavailable(module: CapsuleModule) -> str | None:
    try:
        return module.unavailable()
    except Exception as error:  # it is another package's code
        raise CompileError(
            f"the capsule module '{module.name}' failed to say whether it can run: {error!r}"
        ) from error


def _validate(capsule: Capsule) -> None:
    from .operations import FOREIGN_NODES, OPERATIONS  # late: a warm cache needs no op

    if capsule.operation not in OPERATIONS and f"foreign.{capsule.operation}" not in FOREIGN_NODES:
        hint = did_you_mean(capsule.operation, OPERATIONS)
        raise CompileError(f"the capsule {capsule.key} is for an unknown operation{hint}")
    if callable(capsule.run) == (capsule.provider == GENERATED):
        raise CompileError(
            f"the capsule {capsule.key}: every provider but '{GENERATED}' needs a run function"
        )
    if capsule.run is not None and capsule.device != HOST:
        raise CompileError(f"the capsule {capsule.key}: a run function works on the CPU only")
