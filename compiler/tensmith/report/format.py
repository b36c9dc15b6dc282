"""Checks that a plan from a file is laid out as `plan.py` writes it, for the commands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensmith.capsules.capsule import ORDERS
from tensmith_dialect.errors import CompileError
from tensmith_dialect.text.size_syntax import parse_size
from tensmith_dialect.types import TENSOR_ELEMENTS

_MAX_NUMBER = 2**512  # above any count of operations, and still far below the largest float


def _is_count(x: object) -> bool:
    return type(x) is int and 0 <= x < _MAX_NUMBER


def _is_size(x: object) -> bool:
    size = parse_size(x) if isinstance(x, str) else x
    return _is_count(size) or (isinstance(x, str) and not isinstance(size, int))


def _is_plain(x: object) -> bool:
    if isinstance(x, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in x.items())
    return (
        all(map(_is_plain, x)) if isinstance(x, list) else isinstance(x, str | int | float | None)
    )


def _is_operand(x: object) -> bool:
    kinds = {"node": _is_count} | dict.fromkeys(
        ("argument", "parameter", "carried", "constant"), str
    )
    return isinstance(x, dict) and len(x) == 1 and any(_fits(x, {k: kinds[k]}) for k in kinds)


# A layout is a type, a predicate, a list of one layout, or a record that has at least these fields.
_POLICY = dict.fromkeys(("profile", "provider", "assurance", "fallback"), str)
_NUMERICS = {
    "order": lambda x: isinstance(x, str) and x in ORDERS,
    "ulps": lambda x: type(x) is float or _is_count(x),
}
_CAPSULE = {"trust": str, "numerics": _NUMERICS}
_LAUNCH = {
    **dict.fromkeys(("kernel", "provider", "result"), str),
    **dict.fromkeys(("in_place", "tuned"), bool),
    "nodes": [_is_count],
    "element": lambda x: isinstance(x, str) and x in TENSOR_ELEMENTS,
    "operations": lambda x: x is None or _is_size(x),
    "bytes": _is_size,
    "instructions": [str],
    "schedule": dict,
}
_PLAN = {
    "target": str,
    "policy": {**_POLICY, "settings": dict},
    "nodes": [{"id": _is_count, "types": [str], "operands": [_is_operand]}],
    "groups": [{"nodes": [_is_count], "op": str, "capsule": str}],
    "capsules": lambda x: isinstance(x, dict) and _fits([*x.values()], [_CAPSULE]),
    "launches": [_LAUNCH],
    "loops": [{"launches": [_is_count], "carried": [str], "rotating": _is_count}],
    "once": [_is_count],
    "rewrites": [{"name": str, "applied": bool, "reason": str, "nodes": [_is_count]}],
    "workspace_bytes": _is_size,
}


def _fits(x: Any, layout: Any) -> bool:
    if isinstance(layout, dict):
        return isinstance(x, dict) and all(k in x and _fits(x[k], layout[k]) for k in layout)
    if isinstance(layout, list):
        return isinstance(x, list) and all(_fits(item, layout[0]) for item in x)
    return isinstance(x, layout) if isinstance(layout, type) else bool(layout(x))


def check_plan(plan: Mapping[str, Any], launches: int) -> None:
    """Raises a CompileError that says which part does not fit a program of so many launches."""
    if not _fits(plan.get("branches", []), [{"launches": [[_is_count]]}]):
        raise CompileError("its plan's 'branches' is malformed")
    for key in {**_PLAN, **plan}:
        if key not in plan or not (
            _is_plain(plan[key]) and _fits(plan[key], _PLAN.get(key, object))
        ):
            raise CompileError(f"its plan's '{key}' is malformed")
    if not _fits([launch.get("products", []) for launch in plan["launches"]], [[str]]):
        raise CompileError("its plan's 'launches' is malformed")
    audited = {node for group in plan["groups"] for node in group["nodes"]}
    if (
        len(plan["launches"]) != launches
        or any(group["capsule"] not in plan["capsules"] for group in plan["groups"])
        or any(node["id"] not in audited for node in plan["nodes"])
    ):
        raise CompileError("its plan does not agree with its launches and capsules")
