"""`python -m benchmarks`."""

from __future__ import annotations

import fnmatch
import json
import os
from collections.abc import Collection, Sequence
from typing import TextIO

import click

from tensmith_dialect.errors import did_you_mean

from .chart import chart
from .engines import ENGINES
from .memory import add_peaks
from .modules import MODULES
from .nearby import NEARBY
from .race import Workers, race
from .report import Result, as_json, markdown
from .science import SCIENCE
from .suite import IN_BF16, WORKLOADS
from .training import TRAINING
from .zoo import ARCHITECTURES, ZOO
from .zoo.model import FOLDER_VARIABLE

_FOR_MODULES = "tensmith-torch,eager,inductor"
_FOR_MODELS = "tensmith-default,onnxruntime,openvino"


def _chosen(kind: str, names: Sequence[str], known: Collection[str]) -> list[str]:
    chosen = []
    for name in names or ["*"]:
        chosen += (matches := fnmatch.filter(known, name))
        if not matches:
            hint = did_you_mean(name, known) or f" (known: {', '.join(known)})"
            raise click.UsageError(f"unknown {kind} '{name}'{hint}")
    return list(dict.fromkeys(chosen))


@click.command(epilog=f"Workloads: {', '.join(WORKLOADS)}.\n\nEngines: {', '.join(ENGINES)}.")
@click.argument("names", nargs=-1)
@click.option("--nearby", is_flag=True, help="Take the sizes around the workloads instead.")
@click.option("--science", is_flag=True, help="Take the numerical programs instead.")
@click.option("--zoo", is_flag=True, help="Take the models as users bring them instead.")
@click.option("--architectures", is_flag=True, help="Take the cut-down architectures instead.")
@click.option("--pytorch", is_flag=True, help="Take the models under torch.compile instead.")
@click.option("--training", is_flag=True, help="Take the training steps instead.")
@click.option("--bf16", is_flag=True, help="Take the models with products in bf16 instead.")
@click.option(
    "--folder",
    type=click.Path(file_okay=False, resolve_path=True),
    help="Has NAME.onnx for those two suites. Missing ones are written to it.",
)
@click.option("--memory", is_flag=True, help="Also measure each model's peak memory.")
@click.option("--rounds", type=click.IntRange(1), default=10, show_default=True, help="Turns each.")
@click.option("--engines", help="Separated by commas; by default, all that the suite counts.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write every figure here.")
@click.option("--chart", "svg_file", type=click.File("w", "utf-8"), help="Also draw an SVG here.")
def main(
    names: Sequence[str],
    nearby: bool,
    science: bool,
    zoo: bool,
    architectures: bool,
    pytorch: bool,
    training: bool,
    bf16: bool,
    folder: str | None,
    memory: bool,
    rounds: int,
    engines: str | None,
    json_file: TextIO | None,
    svg_file: TextIO | None,
) -> None:
    """Races Tensmith against its peers on the workloads NAMES (`*` is a wildcard), or on all.

    The exit status is 1 if an engine failed or gave a wrong result.
    """
    flags = (
        (nearby, NEARBY),
        (science, SCIENCE),
        (zoo, ZOO),
        (architectures, ARCHITECTURES),
        (pytorch, MODULES),
        (training, TRAINING),
        (bf16, IN_BF16),
    )
    suite, *others = [suite for is_given, suite in flags if is_given] or [WORKLOADS]
    if others:
        raise click.UsageError("the options choose different suites: give one")
    if folder:
        os.environ[FOLDER_VARIABLE] = folder
    usual = ",".join(name for name, engine in ENGINES.items() if engine.in_bf16 == bf16)
    usual = usual if science else usual.replace("tensmith-stablehlo,", "")
    usual = _FOR_MODULES if pytorch else "*-step" if training else usual
    engines = engines or (_FOR_MODELS if zoo or architectures else usual)
    workloads = [suite[name] for name in _chosen("workload", names, suite)]
    entrants = [ENGINES[name] for name in _chosen("engine", engines.split(","), ENGINES)]
    # These hold NumPy's OpenBLAS to an older kernel than it would choose.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)

    results = []
    with Workers() as shared:
        for number, workload in enumerate(workloads, 1):
            click.echo(f"[{number}/{len(workloads)}] {workload.name}", err=True)
            entries = race(workload, entrants, rounds, shared if nearby else None)
            if memory:
                add_peaks(workload, entries)
            results.append(Result(workload, entries))

    click.echo(markdown(results, with_startup=not nearby))
    if json_file:
        click.echo(json.dumps(as_json(results), indent=2), json_file)
    if svg_file:
        svg_file.write(chart(as_json(results)))
    if any(e.status in ("wrong", "failed") for result in results for e in result.entries.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
