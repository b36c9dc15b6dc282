"""What a program will do when it is called, as plain data: `program.plan` and `plan --json`."""

from __future__ import annotations

from typing import Any

from tensmith.analysis.liveness import Lifetimes
from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.capsules.capsule import GENERATED, as_data, provider_in
from tensmith.memory.workspace import workspace_layout
from tensmith.options import Options
from tensmith.passes.discardable import (
    CAPSULE,
    COPY,
    NEEDED,
    REMARK,
    TUNED,
    is_external,
    is_launch,
    is_node,
    nodes_of,
)
from tensmith.plan.planner import audit_rows
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops.flow import IF
from tensmith_dialect.ops.foreign import FOREIGN
from tensmith_dialect.sizes import Size, total

FORMAT_VERSION = 1


def _plain(size: Size) -> int | str:
    """A size that is not fixed is given as its expression."""
    return size if isinstance(size, int) else str(size)


def _place(op: Op) -> str | None:
    return None if op.location is None else str(op.location)


def _nodes(planned: Module) -> list[dict[str, Any]]:
    entry = planned.entry
    names = {value: port.name for value, port in zip(entry.arguments, entry.inputs, strict=True)}

    def source(value: Value) -> dict[str, Any]:
        if value in names:
            return {"argument": names[value]}
        if value.op is None or value.op.is_control_flow:
            return {"carried": value.name or str(value.type)}
        if value.op.name == "graph.parameter":
            return {"parameter": value.op["name"]}
        nodes = nodes_of(value.op)
        return {"node": nodes[-1]} if nodes else {"constant": str(value.type)}

    return [
        {
            "id": nodes_of(op)[0],
            "op": f"{op.name} {op['op']}" if op.name in FOREIGN else op.name,
            "name": op.results[0].name,
            "types": [str(result.type) for result in op.results],
            "operands": list(map(source, op.operands)),
            "location": _place(op),
        }
        for op in entry.ops
        if is_node(op) and CAPSULE in op.attributes
    ]


def _launch(op: Op, lowered: Module, symbols: dict[str, str]) -> dict[str, Any]:
    schedule, instructions, products, needed = {}, (), (), op.attributes.get(NEEDED, 1)
    recurrences = None
    if is_external(op):  # how much arithmetic another provider does is not known
        kernel, provider, operations = op[CAPSULE], provider_in(op[CAPSULE]), None
        moved = total(value.tensor.bytes for value in (*op.operands, *op.results))
    else:
        kernel, provider = symbols[op["kernel"]], GENERATED
        cost = lowered.functions[op["kernel"]].attributes
        operations = _plain(needed * cost.get("loop.operations", 0))
        moved = needed * cost.get("loop.bytes", 0)
        schedule, instructions = cost.get("loop.schedule", {}), cost.get("loop.instructions", ())
        products = cost.get("loop.products", ())
        if "loop.recurrences" in cost:
            recurrences = _plain(cost["loop.recurrences"])
    return {
        "kernel": kernel,
        "provider": provider,
        "nodes": list(nodes_of(op)),
        "result": ", ".join(str(result.type) for result in op.results),
        "element": op.results[0].tensor.element.name,
        "location": _place(op),
        "operations": operations,
        "bytes": _plain(moved),
        "instructions": list(instructions),
        "products": list(products),
        "recurrences": recurrences,
        "schedule": schedule,
        "in_place": op.attributes.get("into") is not None,
        "needed": _plain(needed),
        "copy": op.attributes.get(COPY),
        "tuned": op.attributes.get(TUNED, False),
    }


def launches_of(lowered: Module) -> list[dict[str, Any]]:
    symbols = symbols_of(lowered)
    return [_launch(op, lowered, symbols) for op in lowered.entry.ops if is_launch(op)]


def _once(lowered: Module) -> list[int]:
    """The nodes with work that depends only on constants, and is done when the program is built."""
    setups = (function for function in lowered.functions.values() if function is not lowered.entry)
    return sorted({node for setup in setups for op in setup.ops for node in nodes_of(op)})


def remarks_in(module: Module) -> list[dict[str, Any]]:
    return [
        {
            "name": op["rewrite"],
            "applied": op["applied"],
            "reason": op["reason"],
            "nodes": list(op["nodes"]),
            "location": _place(op),
        }
        for op in module.entry.ops
        if op.name == REMARK
    ]


def plan_of(planned: Module, lowered: Module, options: Options) -> dict[str, Any]:
    """`planned` is the module after `group-kernels`, and `lowered` the one after the last pass."""
    rows, policy = audit_rows(lowered, options.registry), options.policy
    lifetimes = Lifetimes(lowered.entry)
    capsules = {row.capsule.key: row.capsule for row in rows}
    return {
        "version": FORMAT_VERSION,
        "target": options.target.name,
        "policy": {**as_data(policy), "settings": dict(policy.settings)},
        "modules": [module.name for module in options.registry.modules],
        "nodes": _nodes(planned),
        "groups": [
            {"nodes": list(row.nodes), "op": row.capsule.operation, "capsule": row.capsule.key}
            for row in rows
        ],
        "capsules": {key: as_data(capsule) for key, capsule in capsules.items()},
        "launches": launches_of(lowered),
        "loops": [
            {
                "launches": list(lifetimes.launches_in(loop.regions[0].ops)),
                "carried": [str(value.type) for value in loop.results],
                "rotating": sum(map(len, lifetimes.rotations(loop))),
                "location": _place(loop),
            }
            for loop in lifetimes.loops
        ],
        "branches": [
            {
                "launches": [list(lifetimes.launches_in(region.ops)) for region in op.regions],
                "location": _place(op),
            }
            for op in lowered.entry.ops
            if op.name == IF
        ],
        "once": _once(lowered),
        "rewrites": remarks_in(lowered),
        "workspace_bytes": _plain(workspace_layout(lowered.entry)[1]),
    }
