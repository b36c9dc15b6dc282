"""Runs PyTorch's OpInfo samples through `torch.compile`, and writes docs/reference/pytorch-ops.md.

It resumes from build/opinfo.jsonl. Naming ops runs those again.
"""

import fnmatch
import json
import logging
import re
import sys
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

import click
import torch

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from tests.support.opinfo import op_infos, outcome_of, samples_of  # noqa: E402

RECORD, PAGE = ROOT / "build" / "opinfo.jsonl", ROOT / "docs/reference/pytorch-ops.md"
# (the element type, the most samples of an op, the options of `outcome_of`)
RUNS = {
    "f32": (torch.float32, 4, {}),
    "gradients": (torch.float32, 1, {"gradients": True}),
    "symbolic": (torch.float32, 1, {"dynamic": True}),
    "i64": (torch.int64, 1, {}),
    "bool": (torch.bool, 1, {}),
    "bf16": (torch.bfloat16, 1, {}),
}


def recorded():
    rows = map(json.loads, RECORD.read_text().splitlines() if RECORD.exists() else ())
    return {(row["op"], row["run"]): row["outcomes"] for row in rows}


def run(name, kind, limit):
    dtype, most, options = RUNS[kind]
    most = min(most, limit or most)
    torch.manual_seed(0)
    samples = samples_of(info := op_infos()[name], dtype, most, options.get("gradients", False))
    outcomes = [outcome_of(info, sample, **options) for sample in samples]
    for outcome in outcomes:
        if outcome.status == "wrong":
            print(f"{name} ({kind}): {outcome.detail}", flush=True)
    rows = [[outcome.status, outcome.detail] for outcome in outcomes]
    with RECORD.open("a") as file:
        print(json.dumps({"op": name, "run": kind, "outcomes": rows}), file=file)
    return rows


def names(many):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(many)), 120)


def page(record):
    totals, by_op = defaultdict(Counter), defaultdict(lambda: defaultdict(set))
    lacked = defaultdict(set)
    for (op, kind), outcomes in record.items():
        for status, detail in outcomes:
            totals[kind][status] += 1
            by_op[op][status].add(kind)
            lacked[op].update(
                re.findall(r"^  \w+\.(\w+)", detail, re.M) if status == "lacks" else ()
            )
    statuses = ("agrees", "lacks", "wrong", "untraced")
    whole = [op for op, x in by_op.items() if x["agrees"] and not (x["lacks"] or x["wrong"])]
    partly = [op for op, x in by_op.items() if x["agrees"] and op not in whole]
    missing = [op for op, x in by_op.items() if not x["agrees"] and (x["lacks"] or x["wrong"])]

    def row(op):
        cells = (", ".join(k for k in RUNS if k in by_op[op][x]) for x in ("lacks", "wrong"))
        lacking = ", ".join(f"`{name}`" for name in sorted(lacked[op]))
        return f"| `{op}` | {' | '.join(cells)} | {lacking} |"

    def total(kind):
        counts = " | ".join(str(totals[kind][status]) for status in statuses)
        ops = sum(bool(outcomes) for (_, run), outcomes in record.items() if run == kind)
        return f"| {kind} | {ops} | {counts} |"

    return "\n".join(
        [
            "# PyTorch's ops\n",
            "<!-- tools/torch_support.py generates this page. -->\n",
            f"These are the results of PyTorch {torch.__version__}'s own OpInfo samples under "
            "[`torch.compile`](../guide/pytorch.md), with no fallback.\n"
            "Each is compared with eager mode, "
            "in values and strides. Random and uninitialized results are compared by type alone.\n"
            "A sample is untraced if it fails with PyTorch's own `aot_eager_decomp_partition` back "
            "end too. An op that is refused\nfor all its f32 samples skips the other runs.\n",
            "| Run | Ops | Samples that agree | Refused | Differ or fail | Untraced |",
            "|---|--:|--:|--:|--:|--:|",
            *(total(kind) for kind in RUNS if totals[kind]),
            f"\nOf PyTorch's {len(op_infos())} ops, {len({op for op, _ in record})} were run.",
            f"\n## Supported ({len(whole)})\n\n{names(whole)}\n",
            f"## Supported in part ({len(partly)})\n",
            "| Op | Refused in | Differs or fails in | The ATen ops that are refused |",
            "|---|---|---|---|",
            *map(row, sorted(partly)),
            f"\n## Not supported ({len(missing)})\n\n{names(missing)}\n",
        ]
    )


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1)
@click.option("--runs", default=",".join(RUNS), show_default=True)
@click.option("--again", is_flag=True, help="Repeat the runs that had a sample differ or fail.")
@click.option("--most", type=click.IntRange(1), help="Take fewer samples of each op.")
def main(patterns, runs, again, most):
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    RECORD.parent.mkdir(exist_ok=True)
    record = recorded()
    chosen = [name for each in patterns or ["*"] for name in fnmatch.filter(op_infos(), each)]
    for kind in runs.split(","):
        for name in chosen:
            is_wrong = any(status == "wrong" for status, _ in record.get((name, kind), ()))
            is_due = patterns or (name, kind) not in record or (again and is_wrong)
            first = {status for status, _ in record.get((name, "f32"), ())}
            if is_due and (kind == "f32" or not first or "agrees" in first):
                record[name, kind] = run(name, kind, most)
    PAGE.write_text(page(record))


if __name__ == "__main__":
    main()
