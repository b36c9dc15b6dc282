from __future__ import annotations

from importlib.util import find_spec

import click

from tensmith_dialect.errors import ResourceError


@click.command("lsp")
@click.option(
    "--stdio", is_flag=True, expose_value=False, help="Changes nothing: some editors pass it."
)
def command() -> None:
    """Run the language server for IR text, on standard input and output."""
    if find_spec("pygls") is None:
        raise ResourceError("the language server needs pygls: pip install pygls")
    if find_spec("pygls.lsp.server") is None:
        raise ResourceError("the language server needs pygls 2: pip install --upgrade pygls")
    from tensmith.lsp.server import serve

    serve()
