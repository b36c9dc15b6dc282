"""Puts nodes after those whose outputs they read. ONNX asks that of a file, but not every tool
that edits graphs keeps to it."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from tensmith_dialect.errors import CompileError

from .package import AttributeProto, GraphProto, NodeProto

_SHOWN = 6  # of the values on a cycle


def dependency_order(nodes: Sequence[NodeProto], *outer: Container[str]) -> list[int]:
    """The nodes' positions. Nodes that are in order stay so. `outer` has the names that have a
    value before the first node."""
    if _is_ordered(nodes):
        return [*range(len(nodes))]
    first = {name: at for at in reversed(range(len(nodes))) for name in nodes[at].output if name}
    producers = {name: at for name, at in first.items() if not any(name in each for each in outer)}
    done: dict[int, None] = {}
    for root, node in enumerate(nodes):
        # A depth-first search. Each node on the path has the output that led to it, and its reads.
        path = {} if root in done else {root: ("", reads_of(node))}
        while path:
            at, (_, unread) = next(reversed(path.items()))
            name = next((x for x in unread if x in producers and producers[x] not in done), None)
            if name is None:
                done[at] = None
                path.popitem()
            elif (producer := producers[name]) in path:
                between = [led for led, _ in path.values()][[*path].index(producer) + 1 :]
                raise _cycle([name, *between, name])
            else:
                path[producer] = name, reads_of(nodes[producer])
    return [*done]


def _is_ordered(nodes: Sequence[NodeProto]) -> bool:
    """Whether nothing is read before a node gives it."""
    read = set[str]()
    for node in nodes:
        read.update(reads_of(node))
        if not read.isdisjoint(filter(None, node.output)):
            return False
    return True


def reads_of(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield from _captures(attribute.g)


def _captures(graph: GraphProto) -> Iterator[str]:
    """The names that a subgraph takes from the scopes around it."""
    own = {info.name for info in graph.input} | {x for node in graph.node for x in node.output}
    for node in graph.node:
        yield from (name for name in reads_of(node) if name not in own)
    yield from (info.name for info in graph.output if info.name not in own)


def _cycle(names: Sequence[str]) -> CompileError:
    shown = [f"'{name}'" for name in names]
    shown[_SHOWN:-1] = ["..."] if shown[_SHOWN:-1] else []
    return CompileError(
        f"its nodes form a cycle: {shown[0]} needs {', which needs '.join(shown[1:])}"
    )
