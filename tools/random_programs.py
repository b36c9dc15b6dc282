"""Compiles random programs in random ways, and compares each with an oracle bit for bit.

A seed decides a trial. Each outcome is a line in the log, and a run skips the seeds that are
there, so it can be stopped and resumed. Trials run in a child, which may crash or hang.
"""

from __future__ import annotations

import faulthandler
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click

os.environ.update(TENSMITH_CACHE_SIZE="0", TENSMITH_CACHE_DIR=os.devnull, OPENBLAS_NUM_THREADS="1")
sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.steps import control
from tests.support.trial import SHARES, Trial

Record = dict[str, Any]
Shares = dict[str, float]


def _outcome_of(remark: Record) -> str:
    return f"{remark['name']}: {remark['reason'] if remark['applied'] else 'declined'}"


def _serve(seeds: Sequence[int], shares: Shares, parent: Connection, limit: int) -> None:
    """Sends each trial before it runs, and then its outcome."""
    faulthandler.enable()
    for seed in seeds:
        faulthandler.dump_traceback_later(limit, exit=True)
        started, record = time.process_time(), dict[str, Any]()
        try:
            trial = Trial.draw(seed, **shares)
            ways = [*trial.ways, trial.profile, *["compiled only"] * (not trial.can_run)]
            steps = {step.__name__ for step in trial.graph.steps if step in control.STEPS}
            parent.send({"ways": ways, "control": sorted(steps)})
            plan = trial.run()
            record["rewrites"] = sorted({*map(_outcome_of, plan["rewrites"])})
        except Exception:
            record["fault"] = traceback.format_exc()
        parent.send({**record, "seconds": round(time.process_time() - started, 3)})


def _outcomes(seeds: Sequence[int], shares: Shares, limit: int) -> Iterator[Record]:
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(seeds):
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(
            target=_serve, args=(seeds[done:], shares, theirs, limit), daemon=True
        )
        child.start()
        theirs.close()
        for seed in seeds[done:]:
            record, done = {"seed": seed}, done + 1
            try:
                while "seconds" not in record:
                    record |= ours.recv()
            except EOFError:
                child.join()
                yield {**record, "fault": f"the child hung or crashed: status {child.exitcode}"}
                break
            yield record
        child.join()


def _describe(seed: int, shares: Shares) -> str:
    try:
        return repr(Trial.draw(seed, **shares))
    except Exception:
        return f"// trial {seed} cannot be drawn"


@click.command(help=__doc__)
@click.argument("again", nargs=-1, type=int)
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--count", type=click.IntRange(0), default=20_000, show_default=True)
@click.option(
    "--log", type=click.Path(dir_okay=False, path_type=Path), default="build/trials.jsonl"
)
@click.option("--limit", default=300, show_default=True, help="Seconds after which a trial hangs.")
@click.option(
    "--share",
    "shares",
    type=(click.Choice(list(SHARES)), float),
    multiple=True,
    help="Changes the share of trials that take a way. It is part of what a seed means.",
)
def main(
    again: Sequence[int],
    first: int,
    count: int,
    log: Path,
    limit: int,
    shares: Sequence[tuple[str, float]],
) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()
    records = {x["seed"]: x for x in map(json.loads, log.read_text().splitlines())}
    seeds = again or [seed for seed in range(first, first + count) if seed not in records]
    with log.open("a", buffering=1) as lines:
        for record in _outcomes(seeds, dict(shares), limit):
            records[record["seed"]] = record
            print(json.dumps(record), file=lines)
            if "fault" in record:
                click.echo(f"{_describe(record['seed'], dict(shares))}\n{record['fault']}")
    shown = [records[seed] for seed in again] or list(records.values())
    click.echo(
        f"{len(shown)} programs in {sum(x.get('seconds', 0) for x in shown):.0f} CPU-seconds"
    )
    for key in "ways", "control":
        drawn = Counter(name for record in shown for name in record.get(key, ()))
        click.echo(f"{key}: {', '.join(f'{name} {n}' for name, n in drawn.most_common())}")
    rewrites = Counter(outcome for record in shown for outcome in record.get("rewrites", ()))
    for outcome, number in sorted(rewrites.items()):
        click.echo(f"{number:6} {outcome}")
    if failed := [str(record["seed"]) for record in shown if "fault" in record]:
        raise click.ClickException(
            f"these seeds fail; name them to run them again: {' '.join(failed)}"
        )


if __name__ == "__main__":
    main()
