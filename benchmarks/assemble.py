"""`python -m benchmarks.assemble`: every workload and model through ptxas, which needs no GPU."""

from __future__ import annotations

from collections.abc import Sequence

import click

import tensmith
from tensmith.backends.cuda.ptxas import Resources, assemble
from tensmith.backends.llvm.codegen import generate
from tensmith.backends.registry import source_of
from tensmith.capsules.profiles import PROFILES
from tensmith.pipeline import PIPELINE
from tensmith.targets import TARGETS

from .suite import WORKLOADS

_GPUS = [name for name, target in TARGETS.items() if target.device == "cuda"]
_EVERY_PASS = ",".join(step.transform.name for step in PIPELINE)
_MAY_NOT_SPILL = ("tsm_contraction", "tsm_attention")


def resources_of(module: tensmith.Module, target: str, profile: str) -> dict[str, Resources]:
    """By kernel. The constants are not needed, so none is computed."""
    lowered = tensmith.run_passes(module, _EVERY_PASS, target=target, profile=profile)
    ptx = generate(source_of(lowered, TARGETS[target]), TARGETS[target], assembly=True)
    return dict(assemble(ptx.decode(), target).resources)


@click.command(epilog=f"Workloads: {', '.join(WORKLOADS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[NAMES]...")
@click.option(
    "--target", "targets", multiple=True, type=click.Choice(_GPUS), help="All by default."
)
@click.option("--profile", type=click.Choice(PROFILES), default="default", show_default=True)
def main(names: Sequence[str], targets: Sequence[str], profile: str) -> None:
    """Assembles the workloads NAMES, or all, and reports registers and spills.

    The exit status is 1 if one does not assemble, or if a product or attention spills.
    """
    sources, failed = {WORKLOADS[name].source: name for name in names or WORKLOADS}, False
    for name in sources.values():
        try:
            module = tensmith.load(WORKLOADS[name].path())
            for target in targets or _GPUS:
                used = resources_of(module, target, profile)
                spills = {k: x.spill_store_bytes for k, x in used.items() if x.spill_store_bytes}
                failed |= any(kernel.startswith(_MAY_NOT_SPILL) for kernel in spills)
                most = max((x.registers for x in used.values()), default=0)
                summary = f"{len(used)} kernels, up to {most} registers, spills: {spills or 'none'}"
                click.echo(f"{name} on {target}: {summary}")
        except tensmith.Error as error:
            raise click.ClickException(f"{name}: {error}") from None
    if failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
