from __future__ import annotations

import json

import click

from tensmith.cache.folder import Folder
from tensmith_dialect.errors import counted

from .output import size_text


@click.command("cache")
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.option("--tuning", is_flag=True, help="With clear: delete the tuning records too.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(action: str, tuning: bool, as_json: bool) -> None:
    """Show the disk cache, or clear it."""
    if tuning and action != "clear":
        raise click.UsageError("--tuning goes with clear")
    folder = Folder.configured()
    if action == "clear":
        click.echo(f"freed {size_text(folder.clear(tuning))}", err=as_json)
    entries = folder.entries()
    programs, tuned = (sum(x.kind == kind for x in entries) for kind in ("program", "tuning"))
    used = sum(entry.bytes for entry in entries)
    if as_json:
        figures = {"programs": programs, "tuned_targets": tuned, "bytes": used}
        settings = {"path": str(folder.path), "limit": folder.limit, "off": folder.why_off}
        click.echo(json.dumps({"version": 1, **settings, **figures}, indent=2))
        return
    click.echo(
        f"{folder.path}: {counted(programs, 'program')}, tuning for {counted(tuned, 'target')}, "
        f"{size_text(used)} of at most {size_text(folder.limit)}"
    )
    if folder.why_off:
        click.echo(f"the cache is off: {folder.why_off}")
