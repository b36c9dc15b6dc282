"""Numerics profiles. The user chooses them; no optimization changes a bit without their licence."""

from __future__ import annotations

from collections.abc import Mapping

from tensmith.targets.matrix_instructions import TENSOR_CORES
from tensmith_dialect.errors import CompileError
from tensmith_dialect.support.arguments import check_choice, check_type

PROFILES = ("reproducible", "default", "approximate")
_SWITCH = ("off", "on")
# Each setting's values, from the strictest, and its value under `default` and `approximate`.
# `reproducible` pins all of them off.
SETTINGS: Mapping[str, tuple[tuple[str, ...], str, str]] = {
    "online-softmax": (_SWITCH, "on", "on"),
    "qdq": (_SWITCH, "on", "on"),
    "winograd": (_SWITCH, "off", "on"),
    "prefix-scan": (_SWITCH, "off", "on"),
    "integer-dots": (_SWITCH, "off", "on"),
    "accuracy-level": (_SWITCH, "on", "on"),
    "contraction": (_SWITCH, "off", "on"),
    "reassociation": (_SWITCH, "off", "on"),
    "reciprocals": (_SWITCH, "off", "on"),
    "bf16-dots": (_SWITCH, "off", "off"),
    "tensor-cores": (TENSOR_CORES, "half", "tf32"),
}
_ALGEBRA = ("contraction", "reassociation", "reciprocals")  # what `fp-algebra` sets at once


def resolve_settings(profile: str, changes: Mapping[str, str | bool]) -> dict[str, str]:
    check_choice("profile", profile, PROFILES)
    check_type("settings", changes, Mapping, "a mapping such as {'winograd': True}")
    column = PROFILES.index(profile)
    settings = {name: ("off", *row[1:])[column] for name, row in SETTINGS.items()}
    # The broad setting goes first, so that a single licence can be changed on top of it.
    for given, value in sorted(changes.items(), key=lambda change: change[0] != "fp-algebra"):
        check_choice("setting", given, [*SETTINGS, "fp-algebra"])
        for name in _ALGEBRA if given == "fp-algebra" else (given,):
            values = SETTINGS[name][0]
            word = values[value] if isinstance(value, bool) else value
            check_choice(f"value for {given}:", word, values)
            if profile == "reproducible" and word != "off":
                raise CompileError(f"the profile 'reproducible' pins {given} off")
            settings[name] = word
    return settings
