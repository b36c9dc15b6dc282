from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, cast

import click

from tensmith.driver import outline_module, plan_module
from tensmith.passes.discardable import spans
from tensmith.targets import Gpu
from tensmith_dialect.errors import counted, printable

from .job import Job, size_pairs, subcommand
from .output import computed_by, numerics_text, print_table
from .roofline import peaks_for, shown, with_roofline

lint_flag = click.option(
    "--lint/--no-lint",
    "lints",
    default=True,
    help="On a GPU, remark on idle multiprocessors, uncoalesced access, bank conflicts and spills.",
)


@subcommand()
@click.option(
    "--json", "as_json", is_flag=True, help="The whole plan, with each capsule's contracts."
)
@click.option("--dot", is_flag=True, help="The graph for Graphviz, with its launches boxed.")
@lint_flag
@click.option(
    "--at",
    "call",
    multiple=True,
    metavar="NAME=SIZE",
    callback=size_pairs,
    help="For the lint: a call's value of a symbolic size.",
)
def command(job: Job, as_json: bool, dot: bool, lints: bool, call: dict[str, int]) -> None:
    """Show each node's capsule, the launches and the memory. A plan against the policy exits 1."""
    if as_json and dot:
        raise click.UsageError("give --json or --dot, not both")
    plan = _plan(job, lints and not dot, call)
    is_sized = any(isinstance(launch["bytes"], int) for launch in plan["launches"])
    peaks = peaks_for(job) if is_sized and not dot else None
    plan["launches"] = [with_roofline(launch, {}, peaks) for launch in plan["launches"]]
    plan["peaks"] = peaks and asdict(peaks)
    if as_json or dot:
        click.echo(json.dumps(plan, indent=2) if as_json else "\n".join(_dot(plan)))
    else:
        _print(plan)


def _plan(job: Job, lints: bool, call: Mapping[str, int]) -> dict[str, Any]:
    if lints and job.options.target.is_simt:
        from tensmith.audit.lint.remarks import lint  # late: only a GPU needs it

        executable = job.executable if job.is_saved else outline_module(job.module, job.options)
        report = lint(executable, cast("Gpu", job.options.target), call)
        return {**executable.plan, "lint": asdict(report)}
    if call:
        raise click.UsageError("--at gives sizes to the lint, which runs only for a GPU target")
    plan = job.executable.plan if job.is_saved else plan_module(job.module, job.options)
    return {**plan, "lint": None}


def _instructions(launch: Mapping[str, Any]) -> str:
    """With how its products are summed, which a released plan does not say."""
    names = " and ".join(dict.fromkeys(launch["instructions"]))
    ways = " and ".join(launch.get("products", ()))
    return f"{names} ({ways})" if names and ways else names or ways


def _print(plan: Mapping[str, Any]) -> None:
    policy, groups = plan["policy"], plan["groups"]
    click.echo(
        f"target {plan['target']}, profile {policy['profile']}, provider {policy['provider']}, "
        f"assurance {policy['assurance']}, fallback {policy['fallback']}\n"
    )
    holders: dict[int, list[int]] = {}
    for number, launch in enumerate(plan["launches"]):
        for node in launch["nodes"]:
            holders.setdefault(node, []).append(number)

    def row(group: Mapping[str, Any]) -> tuple[str, ...]:
        capsule = plan["capsules"][group["capsule"]]
        launches = sorted({number for node in group["nodes"] for number in holders.get(node, ())})
        once = "" if set(group["nodes"]).isdisjoint(plan["once"]) else "once"
        where = ", ".join(filter(None, (once, spans(launches))))
        return (
            spans(group["nodes"]),
            group["op"],
            group["capsule"],
            capsule["trust"],
            numerics_text(capsule["numerics"]),
            where,
        )

    print_table(
        "Audit groups",
        ("nodes", "operation", "capsule", "trust", "numerics", "launches"),
        map(row, groups),
    )
    launches = (
        (
            number,
            launch["kernel"],
            spans(launch["nodes"]),
            " by ".join(filter(None, (computed_by(launch, groups), _instructions(launch)))),
            launch["result"]
            + ", in place" * launch["in_place"]
            + ", at some sizes" * (launch.get("needed", 1) != 1),
        )
        for number, launch in enumerate(plan["launches"])
    )
    print_table("Launches", (">launch", "kernel", "nodes", "operations", "result"), launches)
    reasons = (launch.get("copy") for launch in plan["launches"])  # a released plan has none
    if copies := [(number, reason) for number, reason in enumerate(reasons) if reason]:
        print_table("Copies", (">launch", "reason"), copies)
    if plan["loops"]:
        loops = (
            (spans(loop["launches"]), ", ".join(loop["carried"]), loop["rotating"])
            for loop in plan["loops"]
        )
        print_table("Loops", ("launches", "carried", ">rotating buffers"), loops)
    if branches := plan.get("branches"):  # a released plan has none
        sides = (map(spans, branch["launches"]) for branch in branches)
        print_table("Branches", ("launches if true", "launches if false"), map(tuple, sides))
    _print_costs(plan)
    if plan["rewrites"]:
        rewrites = (
            (
                each["name"],
                "applied" if each["applied"] else "declined",
                spans(each["nodes"]),
                each["reason"],
            )
            for each in plan["rewrites"]
        )
        print_table("Rewrites", ("rewrite", "outcome", "nodes", "reason"), rewrites)
    if plan.get("lint"):
        _print_lint(plan["lint"])
    click.echo(f"workspace: {plan['workspace_bytes']} bytes")


def _print_lint(lint: Mapping[str, Any]) -> None:
    if remarks := [(spans(x["launches"]), x["kind"], x["message"]) for x in lint["remarks"]]:
        print_table("Lint", ("launches", "kind", "remark"), remarks)
    else:
        click.echo("lint: no remarks")
    for note in lint["notes"]:
        click.echo(f"lint: note on launch {spans(note['launches'])}: {note['message']}")
    if assumed := [f"{name} = {lint['sizes'][name]}" for name in lint["assumed"]]:
        click.echo(printable(f"lint: assumed {', '.join(assumed)}; give others with --at"))
    for each in lint["unchecked"]:
        click.echo(printable(f"lint: not checked: {each}"))


def _print_costs(plan: Mapping[str, Any]) -> None:
    def row(number: int, launch: Mapping[str, Any]) -> tuple[object, ...]:
        settings = ", ".join(f"{n} = {json.dumps(x)}" for n, x in launch["schedule"].items())
        return (
            number,
            "" if launch["operations"] is None else launch["operations"],
            launch["bytes"],
            shown(launch["intensity"]),
            shown(launch["roofline_seconds"], 1e6),
            launch["bound_by"] or "",
            settings + " (tuned)" * launch["tuned"],
        )

    columns = (">launch", ">operations", ">bytes", ">per byte", ">roofline µs", "bound by")
    rows = itertools.starmap(row, enumerate(plan["launches"]))
    print_table("Costs", (*columns, "schedule"), rows)
    if peaks := plan["peaks"]:
        (small, near), *_, (large, far) = peaks["bandwidths"]
        click.echo(
            f"peaks on {counted(peaks['threads'], 'thread')}: "
            f"{peaks['flops'] * peaks['threads'] / 1e9:.0f} GFLOP/s in f32; {near / 1e9:.0f} GB/s "
            f"over {small >> 10} KiB, {far / 1e9:.0f} GB/s over {large >> 20} MiB\n"
        )


def _quoted(*lines: object) -> str:
    """Graphviz reads escapes after a backslash, and HTML's entities."""
    escaped = (
        printable(str(line)).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'


def _dot(plan: Mapping[str, Any]) -> Iterator[str]:
    """A view that several launches repeat is drawn in the first of them."""
    yield 'digraph plan {\n  node [shape=box, style=rounded, fontname="sans-serif"];'
    operations = {node: group["op"] for group in plan["groups"] for node in group["nodes"]}
    sources: dict[tuple[str, str], str] = {}
    for node in plan["nodes"]:
        title = f"{node['id']}: {operations[node['id']]}"
        yield f"  n{node['id']} [label={_quoted(title, *node['types'])}];"
        for ((kind, name),) in (operand.items() for operand in node["operands"]):
            if kind in ("argument", "parameter", "carried") and (kind, name) not in sources:
                sources[kind, name] = f"s{len(sources)}"
                shape = "plaintext" if kind == "parameter" else "ellipse"
                yield f"  {sources[kind, name]} [label={_quoted(name)}, shape={shape}];"
            if kind != "constant":
                yield f"  {f'n{name}' if kind == 'node' else sources[kind, name]} -> n{node['id']};"
    unboxed = {node["id"] for node in plan["nodes"]}
    for number, launch in enumerate(plan["launches"]):
        members = " ".join(f"n{node};" for node in launch["nodes"] if node in unboxed)
        # Graphviz draws no empty box.
        members = members or f"l{number} [label={_quoted(computed_by(launch, plan['groups']))}];"
        unboxed -= set(launch["nodes"])
        label = _quoted(f"launch {number}: {launch['kernel']}")
        yield f"  subgraph cluster_{number} {{ label={label}; {members} }}"
    yield "}"
