"""Writes the web page, with MiniLM compiled to WGSL beside it."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import click

import tensmith
from examples.minilm.embed import ENCODER, REPOSITORY, download
from tensmith.cli import main as command


@click.command()
@click.argument("folder", default="build/web", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    """Fills FOLDER, which any web server can then serve."""
    try:
        weights = download(REPOSITORY, "model.safetensors")
        tokenizer = json.loads(Path(download(REPOSITORY, "tokenizer.json")).read_bytes())
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}; run pip install '.[examples]'") from None
    except tensmith.Error as error:
        raise click.ClickException(str(error)) from None

    emit = ["emit", str(ENCODER), "--constants", weights, "--format", "wgsl"]
    if status := command([*emit, "-o", str(folder / "model")], standalone_mode=False):
        raise SystemExit(status)
    shutil.copytree(Path(__file__).with_name("page"), folder, dirs_exist_ok=True)
    (folder / "vocabulary.json").write_text(json.dumps(tokenizer["model"]["vocab"]))
    click.echo(f"Now run: python -m http.server --bind 127.0.0.1 --directory {folder}")


if __name__ == "__main__":
    main()
