"""A source file: a language's prelude, the helpers that its kernels use, and the kernels."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator

from tensmith.passes.discardable import AUDIT, nodes_of, spans
from tensmith_dialect.ir import Function, Module

from .kernel import KernelPrinter
from .language import Language, Speller

_FOLDER = re.compile(r"^[^(]*/")  # a model's node follows its file, in parentheses
_WIDTH = 100
_LISTED_LAUNCHES = 4


def comment(text: str) -> str:
    """Only characters that can neither end a line nor join it to the next, whoever wrote them."""
    plain = re.sub(r"[^ -~]|[\\?]", "_", text)
    return textwrap.fill(plain, _WIDTH, initial_indent="// ", subsequent_indent="//   ")


def _launches(module: Module) -> dict[str, list[str]]:
    """For each kernel, the nodes that each of its launches computes."""
    ops = [op for function in module.functions.values() for op in function.ops]
    rows = (op for op in ops if op.name == AUDIT)
    operations = {node: op["capsule"].split("/")[2] for op in rows for node in op["nodes"]}
    found: dict[str, list[str]] = {}
    for op in (op for op in ops if op.name == "loop.launch"):
        nodes = nodes_of(op)
        names = ", ".join(dict.fromkeys(operations[x] for x in nodes if x in operations))
        line = f"Node{'s' * (len(nodes) > 1)} {spans(nodes)} ({names})" if nodes else "A copy"
        where = f", at {_FOLDER.sub('', str(op.location))}" if op.location else ""
        gives = ", ".join(str(x.type) for x in op.results)
        found.setdefault(op["kernel"], []).append(f"{line}: {gives}{where}")
    return found


def _comments(kernel: Function, launches: list[str]) -> Iterator[str]:
    yield from map(comment, launches[:_LISTED_LAUNCHES])
    if more := launches[_LISTED_LAUNCHES:]:
        yield comment(f"And {len(more)} more launches.")
    if instructions := kernel.attributes.get("loop.instructions"):
        yield comment(f"It multiplies with {', '.join(dict.fromkeys(instructions))}.")


def render(
    language: Language,
    kernels: Iterable[tuple[str, Function]],
    module: Module,
    printer: type[KernelPrinter] = KernelPrinter,
) -> str:
    """Legal kernels of `module`, each under its symbol."""
    speller, launches, code, commented = Speller(language), _launches(module), [], []
    for symbol, kernel in kernels:
        code.append(printer(kernel, symbol, speller).text())
        commented.append("\n".join([*_comments(kernel, launches.get(kernel.name, [])), code[-1]]))
    definitions = speller.needed_by("\n".join(code))
    return "\n\n".join(filter(None, [language.prelude.strip(), *definitions, *commented])) + "\n"
