"""Writes the generated parts of the manual from the code's own declarations.

Each page is written by hand down to its notice, and generated from there on.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import tensmith
import tensmith.capsules
import tensmith.cli
import tensmith_runtime
from tensmith.frontend.numpy.arrays import METHODS, RULES, Traced
from tensmith.frontend.numpy.ufuncs import FORMULAS
from tensmith.graph.rewrite.tier import ALGEBRAIC, STRUCTURAL
from tensmith.pipeline import PASSES, PIPELINE
from tensmith_dialect.attributes import Attribute
from tensmith_dialect.backward import NoDerivative, Through, Zero
from tensmith_dialect.definition import DISCARDABLE, Definition
from tensmith_dialect.documentation import as_code, attribute_kind, op_meaning
from tensmith_dialect.ops import FAMILIES
from tensmith_dialect.ops.shorthands import SHORTHANDS

DOCS = Path(__file__).parents[1] / "docs"
_NOTICE = "<!-- tools/write_reference.py generates the rest of this page from the code. -->\n"
_TITLES = {
    "nbits": "N-bit weights",
    "flow": "Control flow",
    "kernel": "The kernel dialect",
    "loop": "The loop dialect",
    "block": "GPU blocks",
    "legal": "Legalized loop IR",
}


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (heads, ["---"] * len(heads), *rows)
    return "".join(f"| {' | '.join(map(_cell, line))} |\n" for line in lines)


def _cell(text: str) -> str:
    return text.replace("|", "\\|").replace("\n", " ")


def _attributes(kinds: Mapping[str, Attribute]) -> str:
    return "<br>".join(attribute_kind(name, kind) for name, kind in kinds.items())


def _derivative(op: Definition) -> str:
    words = {Zero: "zero", Through: "decomposed", NoDerivative: "error", type(None): ""}
    return words.get(type(op.derivative), "rule")


def _op_row(op: Definition) -> list[str]:
    return [f"`{op.name}`", as_code(op.operands), _attributes(op.attributes), op_meaning(op)]


def _ops() -> Iterator[str]:
    yield f"Any op can carry these discardable attributes: {as_code(DISCARDABLE)}.\n"
    for family in FAMILIES:
        name = family.__name__.rpartition(".")[2]
        summary = (inspect.getdoc(family) or "").partition("\n")[0]
        yield f"## {_TITLES.get(name, name.capitalize().replace('_', ' '))}\n\n{summary}\n"
        heads, ops = ["Op", "Operands", "Attributes", "Meaning"], family.OPS
        if any(op.derivative for op in ops):
            yield _table([*heads, "Derivative"], ([*_op_row(op), _derivative(op)] for op in ops))
        else:
            yield _table(heads, map(_op_row, ops))
    yield "## Shorthands\n\nThe parser reads these as the op that they stand for.\n"
    rows = (
        [f"`{name}`", f'`{each.op} {{kind = "{each.kind}"}}`', _attributes(each.attributes)]
        for name, each in SHORTHANDS.items()
    )
    yield _table(["Shorthand", "Op", "Attributes"], rows)


def _passes() -> Iterator[str]:
    yield "## The built-in passes\n"
    rows = (
        [
            f"`{name}`",
            as_code(f"{k}={json.dumps(v)}" for k, v in each.defaults.items()),
            each.summary,
        ]
        for name, each in PASSES.items()
    )
    yield _table(["Pass", "Options", "What it does"], rows)
    last, rewrites = PIPELINE[-1].transform, as_code(x.name for x in (*STRUCTURAL, *ALGEBRAIC))
    yield f"A compilation runs the passes down to `{last.name}` in this order, and repeats some."
    yield f"`rewrite` runs {rewrites}."
    yield "A back end runs `legalize` on each kernel before it prints it.\n"


def _paragraph(doc: str | None) -> str:
    return " ".join(inspect.cleandoc(doc or "").partition("\n\n")[0].split())


def _flags(flags: Iterable[click.Option], context: click.Context) -> str:
    def row(flag: click.Option) -> list[str]:
        usage, _ = flag.get_help_record(context) or ("", "")
        usage = usage.removesuffix(" RANGE")
        notes = [flag.help, flag.multiple and "Repeatable.", flag.required and "Required."]
        notes.append(flag.show_default and f"By default `{flag.default}`.")
        return [f"`{usage}`", " ".join(filter(None, notes))]

    return _table(["Flag", "Meaning"], map(row, flags))


def _commands() -> Iterator[str]:
    group, context = tensmith.cli.main, click.Context(tensmith.cli.main)
    commands = {name: group.get_command(context, name) for name in group.list_commands(context)}
    flags = {
        name: {flag.name: flag for flag in command.params if isinstance(flag, click.Option)}
        for name, command in commands.items()
    }
    compiling = [each for name, each in flags.items() if name not in ("cache", "lsp")]
    shared = {key: flag for key, flag in flags["run"].items() if all(key in c for c in compiling)}
    yield "## Flags\n\nEvery command but `cache` and `lsp` takes these.\n"
    yield _flags(shared.values(), context)
    for name, command in commands.items():
        usage = " ".join([name, *command.collect_usage_pieces(context)[1:]])
        yield f"### `tensmith {usage}`\n\n{_paragraph(command.help)}\n"
        yield _flags((flag for key, flag in flags[name].items() if key not in shared), context)


def _name_row(name: str, value: Any) -> list[str]:
    doc = _paragraph(value.__doc__)
    if dataclasses.is_dataclass(value):
        public = (f.name for f in dataclasses.fields(value) if not f.name.startswith("_"))
        return [f"`{name}`", f"{doc} Fields: {as_code(public)}."]
    if inspect.isclass(value):
        return [f"`{name}`", doc]
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return [f"`{name}{bare}`", doc]


def _names() -> Iterator[str]:
    yield "## Every public name\n"
    seen = set()
    for module in tensmith, tensmith_runtime, tensmith.capsules:
        names = {name: getattr(module, name) for name in module.__all__}
        again = [name for name, value in names.items() if value in seen]
        yield f"### `{module.__name__}`\n\n{_paragraph(module.__doc__)}\n"
        yield _table(["Name", "Meaning"], (_name_row(n, names[n]) for n in names if n not in again))
        if again:
            yield f"It also exports {as_code(again)}.\n"
        seen |= set(names.values())


def _traced() -> Iterator[str]:
    for module in np, np.linalg, np.fft, np.lib.stride_tricks:
        names = sorted(name for name, x in vars(module).items() if callable(x) and x in RULES)
        yield f"**`{module.__name__}`:** {as_code(names)}.\n"
    for method in "reduce", "accumulate", "at":
        names = sorted(x.__name__ for x in FORMULAS if getattr(x, method) in RULES)
        yield f"**The ufunc method `{method}`:** {as_code(names)}.\n"
    yield "Every elementwise ufunc above also has `outer`, `out`, `where` and `dtype`.\n"
    members = (name for name in dir(np.ndarray) if not name.startswith("_"))
    own = {*METHODS.split(), *vars(Traced)}
    yield f"**An array's members:** {as_code(x for x in members if x in own or x in RULES)}.\n"


def pages() -> dict[Path, str]:
    generated = {
        "reference/ops": _ops(),
        "reference/passes": _passes(),
        "reference/command": _commands(),
        "reference/python": _names(),
        "reference/numpy": _traced(),
    }
    texts = {}
    for name, parts in generated.items():
        path = DOCS / f"{name}.md"
        head, _ = path.read_text("utf-8").split(_NOTICE)
        texts[path] = "\n".join([head + _NOTICE, *parts])
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
