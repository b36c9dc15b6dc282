"""Compiles random programs in random ways, and compares each with an oracle bit for bit.

With --onnx they are ONNX models, and the oracle is ONNX Runtime.

A seed decides a trial. Each outcome is a line in the log, and a run skips the seeds that are
there, so it can be stopped and resumed. Trials run in a child, which may crash or hang.
"""

from __future__ import annotations

import faulthandler
import functools
import importlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click

os.environ.update(TENSMITH_CACHE_SIZE="0", TENSMITH_CACHE_DIR=os.devnull, OPENBLAS_NUM_THREADS="1")
sys.path.insert(0, str(Path(__file__).parents[1]))

Record = dict[str, Any]
Draw = Callable[[int], Any]  # gives a seed's trial


def _serve(seeds: Sequence[int], draw: Draw, parent: Connection, limit: int) -> None:
    """Sends each trial before it runs, and then its outcome."""
    faulthandler.enable()
    for seed in seeds:
        faulthandler.dump_traceback_later(limit, exit=True)
        started, record = time.process_time(), dict[str, Any]()
        try:
            trial = draw(seed)
            parent.send({**trial.traits, "text": repr(trial)})
            record["outcomes"] = trial.run()
        except Exception:
            record["fault"] = traceback.format_exc()
        parent.send({**record, "seconds": round(time.process_time() - started, 3)})


def _outcomes(seeds: Sequence[int], draw: Draw, limit: int) -> Iterator[Record]:
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(seeds):
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(
            target=_serve, args=(seeds[done:], draw, theirs, limit), daemon=True
        )
        child.start()
        theirs.close()
        for seed in seeds[done:]:
            record, text, done = {"seed": seed}, "while it drew the trial", done + 1
            try:
                while "seconds" not in record:
                    record |= ours.recv()
                    text = record.pop("text", text)
            except EOFError:
                child.join()
                fault = f"the child hung or crashed: status {child.exitcode}"
                yield {**record, "fault": f"{fault}\n{text}"}
                break
            yield record
        child.join()


@click.command(help=__doc__)
@click.argument("again", nargs=-1, type=int)
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--count", type=click.IntRange(0), default=20_000, show_default=True)
@click.option("--onnx", is_flag=True, help="Draws ONNX models.")
@click.option(
    "--log",
    type=click.Path(dir_okay=False, path_type=Path),
    show_default="build/trials.jsonl, or build/models.jsonl",
)
@click.option("--limit", default=300, show_default=True, help="Seconds after which a trial hangs.")
@click.option(
    "--share",
    "shares",
    type=(str, float),
    multiple=True,
    help="Changes the share of trials that take a way. It is part of what a seed means.",
)
def main(
    again: Sequence[int],
    first: int,
    count: int,
    onnx: bool,
    log: Path | None,
    limit: int,
    shares: Sequence[tuple[str, float]],
) -> None:
    trials = importlib.import_module(f"tests.support.{'onnx_models.' * onnx}trial")
    if not dict(shares).keys() <= trials.SHARES.keys():
        raise click.BadParameter(f"the ways are {', '.join(trials.SHARES)}", param_hint="--share")
    draw = functools.partial(trials.Trial.draw, **dict(shares))
    log = log or Path("build", "models.jsonl" if onnx else "trials.jsonl")
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()
    records = {x["seed"]: x for x in map(json.loads, log.read_text().splitlines())}
    seeds = again or [seed for seed in range(first, first + count) if seed not in records]
    with log.open("a", buffering=1) as lines:
        for record in _outcomes(seeds, draw, limit):
            records[record["seed"]] = record
            print(json.dumps(record), file=lines)
            if "fault" in record:
                click.echo(f"seed {record['seed']}: {record['fault']}")
    shown = [records[seed] for seed in again] or list(records.values())
    click.echo(
        f"{len(shown)} programs in {sum(x.get('seconds', 0) for x in shown):.0f} CPU-seconds"
    )
    for key in "ways", "steps":
        drawn = Counter(name for record in shown for name in record.get(key, ()))
        click.echo(f"{key}: {', '.join(f'{name} {n}' for name, n in drawn.most_common())}")
    outcomes = Counter(outcome for record in shown for outcome in record.get("outcomes", ()))
    for outcome, number in sorted(outcomes.items()):
        click.echo(f"{number:6} {outcome}")
    if failed := [str(record["seed"]) for record in shown if "fault" in record]:
        raise click.ClickException(
            f"these seeds fail; name them to run them again: {' '.join(failed)}"
        )


if __name__ == "__main__":
    main()
