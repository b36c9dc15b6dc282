"""The names under which the plan, the launches and the generated code know each kernel."""

from __future__ import annotations

import re

from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module


def symbols_of(module: Module) -> dict[str, str]:
    """Each kernel's name in the generated code, which has to be plain ASCII."""
    kernels = [name for name, function in module.functions.items() if function.is_kernel]
    plain = {name: re.sub(r"[^A-Za-z0-9]", "", name) for name in kernels}
    return {
        name: f"tsm_{plain[name]}" + ("" if plain[name] == name else f"_{at}")
        for at, name in enumerate(kernels)
    }


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name.lower().startswith(
        ("tsm_", "tensmith")
    ):
        raise CompileError(
            f"the name '{name}' must be a C identifier that starts with neither tsm_ nor tensmith"
        )
