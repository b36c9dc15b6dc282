"""`python -m benchmarks.page`."""

import click

from benchmarks.figures import FILE, Figures

from . import pages


@click.command()
def main() -> None:
    """Writes benchmarks/figures.json into docs/performance.md, the README and its chart."""
    for path, text in pages(Figures.read(FILE)).items():
        if text != path.read_text("utf-8"):
            path.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
