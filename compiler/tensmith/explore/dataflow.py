"""The edges of the drawn graph: what each launch reads of the others and of the inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensmith.passes.discardable import is_launch
from tensmith_dialect.ir import Block, Module, Op, Value
from tensmith_dialect.ops.flow import (
    CONDITION,
    IF,
    LOOPS,
    REPEAT,
    carried_by,
    initial_of,
    names_bound_by,
)
from tensmith_dialect.ops.loop import passed_to
from tensmith_dialect.signature import Signature
from tensmith_dialect.sizes import names_of
from tensmith_dialect.types import size_names
from tensmith_dialect.verifier import size_names_in

_DECIDING = {IF: "if", CONDITION: "while", REPEAT: "for"}


class Dataflow:
    """Its vertices are the launches by their numbers, and after those the `ports`."""

    def __init__(self, launches: int) -> None:
        self.reads: list[list[int]] = [[] for _ in range(launches)]  # of each vertex
        self.ports: list[dict[str, Any]] = []

    def port(self, kind: str, name: str, type: object, reads: Iterable[int] = ()) -> int:
        """An `input`, an `output`, or the `condition` of a loop or a branch."""
        self.ports.append({"kind": kind, "name": name, "type": str(type)})
        self.reads.append(sorted(reads))
        return len(self.reads) - 1


def dataflow_of(lowered: Module) -> Dataflow:
    """A size that is read from a tensor is an edge too. Those back to a loop's start are not."""
    entry = lowered.entry
    flow = Dataflow(sum(map(is_launch, entry.ops)))
    makers, visited = dict[Value | str, set[int]](), list[Op]()

    def made(values: Iterable[Value | str]) -> set[int]:
        return {vertex for value in values for vertex in makers.get(value, ())}

    def sizes_of(op: Op) -> frozenset[str]:
        """Those that do not come with its operands."""
        passed = passed_to(lowered.functions[op["kernel"]]) if op.name == "loop.launch" else ()
        named = size_names_in(op) | names_of(passed)
        return named.difference(*(size_names(x.type) for x in op.operands))

    def visit(block: Block) -> None:
        for op in block.ops:
            asked = sizes_of(op) if op.name == REPEAT else op.operands[:1]
            if op.name in _DECIDING and (deciders := made(asked)):
                flow.port("condition", _DECIDING[op.name], "", deciders)
                flow.ports[-1]["before"] = len(visited)
            if op.name in LOOPS:
                for carried, first in zip(carried_by(op), initial_of(op), strict=True):
                    makers[carried] = made([first])
            if op.is_control_flow:
                for region in op.regions:
                    visit(region)
                yields = (region.ops[-1].operands for region in op.regions)
                makers.update(zip(op.results, map(made, zip(*yields, strict=True)), strict=False))
            elif is_launch(op):
                flow.reads[len(visited)] = sorted(made([*op.operands, *sizes_of(op)]))
                makers.update({result: {len(visited)} for result in op.results})
                visited.append(op)
            else:
                makers.update(dict.fromkeys([*op.results, *names_bound_by(op)], made(op.operands)))

    for port, value in zip(entry.inputs, entry.arguments, strict=True):
        makers[value] = {flow.port("input", port.name, value.type)}
    visit(entry.body)
    for port, value in zip(entry.outputs, entry.results, strict=True):
        flow.port("output", port.name, value.type, made([value]))
    return flow


def planned_dataflow(plan: Mapping[str, Any], signature: Signature) -> Dataflow:
    """From a saved program's nodes, which do not tell what is carried or returned."""
    flow, makers = Dataflow(len(plan["launches"])), dict[tuple[str, object], int]()
    for input in signature.inputs:
        makers["argument", input.name] = flow.port("input", input.name, input.type)
    operands = {node["id"]: node["operands"] for node in plan["nodes"]}
    for number, launch in enumerate(plan["launches"]):
        own = {("node", node) for node in launch["nodes"]}
        read = {x for node in launch["nodes"] for y in operands.get(node, ()) for x in y.items()}
        flow.reads[number] = sorted({makers[x] for x in read - own if x in makers})
        makers |= dict.fromkeys(own, number)
    return flow
