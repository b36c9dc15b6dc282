"""Where a command's results go: tables on the terminal, and files that are whole or absent."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from tensmith.capsules.capsule import ORDERS
from tensmith_dialect.errors import ResourceError, counted, printable
from tensmith_runtime import Timing


def write_file(path: str | Path, data: str | bytes | Iterable[bytes | memoryview]) -> None:
    """`-` is standard output. A file is written beside its place and then moved there."""
    data = data.encode() if isinstance(data, str) else data
    pieces = [data] if isinstance(data, bytes) else data
    if str(path) == "-":
        sys.stdout.flush()
        sys.stdout.buffer.writelines(pieces)
        sys.stdout.buffer.flush()
        return
    from tensmith_runtime.saved.container import write_whole

    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, pieces)
    except OSError as error:
        raise ResourceError(f"cannot write {path}: {error.strerror}") from None


def print_table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[object]], err: bool = False
) -> None:
    """A column whose name starts with `>` is aligned right. Cells are data, never markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(
        title=Text(printable(title), "bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    for name in columns:
        table.add_column(
            name.lstrip(">"), justify="right" if name[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(str(cell), "\n")) for cell in row))
    console = Console(stderr=err)
    console.width = console.width if console.is_terminal else 400  # a pipe wants whole lines
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), err=err)


def print_timing(timing: Timing) -> None:
    stages = {**timing.seconds, "total": timing.total}
    rows = (
        (name, f"{1e3 * seconds:.2f}", f"{100 * seconds / max(timing.total, 1e-9):.0f}")
        for name, seconds in stages.items()
    )
    print_table("Compile time", ("stage", ">ms", ">%"), rows, err=True)
    if timing.kernels_compiled or timing.kernels_reused:
        compiled, reused = counted(timing.kernels_compiled, "kernel"), timing.kernels_reused
        click.echo(
            f"{compiled} compiled, {reused} reused; disk cache: {timing.disk_cache}", err=True
        )


def size_text(size: int) -> str:
    scale = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**scale:.1f} {' KMG'[scale]}iB" if scale else counted(size, "byte")


def numerics_text(numerics: Mapping[str, Any]) -> str:
    parts = (ORDERS[numerics["order"]], f"{numerics['ulps']:g} ulp" if numerics["ulps"] else "")
    return ", ".join(filter(None, parts)) or "exact"


def computed_by(launch: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> str:
    """The operations in a launch, in order, without repeats."""
    nodes = set(launch["nodes"])
    names = (group["op"] for group in groups if not nodes.isdisjoint(group["nodes"]))
    if launch.get("copy", not nodes):  # the first release's plans give no reasons
        return "copy"
    return " ".join(dict.fromkeys(names)) or "kernel"
