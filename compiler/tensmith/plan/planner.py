"""The planner only selects. The graph stays what the program means, and what is selected runs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.constants import ops_run_once
from tensmith.capsules.capsule import FRAMEWORKS, GENERATED, Capsule
from tensmith.capsules.operations import operation_of
from tensmith.capsules.policy import Policy
from tensmith.capsules.registry import Registry
from tensmith.options import Options
from tensmith.passes.discardable import AUDIT, CAPSULE, is_node, nodes_of
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith.targets.dot_instructions import BF16_DOTS
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.errors import CompileError, Location, counted, did_you_mean
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.ops.flow import names_bound_by
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.verifier import size_names_in
from tensmith_runtime.devices import HOST

from .bf16_dots import against_bf16
from .few_filters import has_few_filters
from .numbering import number_nodes


@dataclass(frozen=True)
class Row:
    """Adjacent nodes with one operation and one complete capsule. It says nothing of launches."""

    nodes: tuple[int, ...]
    capsule: Capsule
    location: Location | None = None


def merged(rows: Iterable[Row]) -> list[Row]:
    runs = (list(run) for _, run in itertools.groupby(rows, key=lambda row: row.capsule))
    return [replace(run[0], nodes=tuple(n for row in run for n in row.nodes)) for run in runs]


def _refusal(capsule: Capsule, policy: Policy, registry: Registry) -> str | None:
    return registry.unavailable.get(capsule.key) or policy.refusal(capsule)


def _misfit(capsule: Capsule, op: Op) -> str | None:
    if capsule.operation != operation_of(op).name:
        return f"it computes {capsule.operation}, not {operation_of(op).name}"
    if capsule.run is not None and names_bound_by(op):
        return "it fills results that it is handed, and the data decides this one's size"
    return capsule.refusal([x.tensor for x in op.operands], [x.tensor for x in op.results])


def _capsule_named(key: str, registry: Registry, location: Location | None) -> Capsule:
    if key not in registry.capsules:
        hint = did_you_mean(key, registry.capsules)
        raise CompileError(f"no enabled module has the capsule {key}{hint}", location)
    return registry.capsules[key]


def capsule_for(op: Op, policy: Policy, registry: Registry) -> Capsule | list[str]:
    """The capsule that the policy picks for a node, or else why each candidate was refused."""
    if CAPSULE in op.attributes:
        candidates = [_capsule_named(op[CAPSULE], registry, op.location)]
    else:
        offered = registry.by_operation.get(operation_of(op).name, ())
        offered = [x for x in offered if x.provider != GENERATED or x.device == policy.device]
        narrow = [x for x in offered if x.needs_bf16_dots]
        if narrow and (policy.against_bf16_dots or against_bf16(op)):
            offered = [x for x in offered if not x.needs_bf16_dots]
        if has_few_filters(op):
            offered = [x for x in offered if not x.numerics.instruction]
        candidates = sorted(offered, key=lambda capsule: policy.rank(capsule.provider))
    reasons = []
    for capsule in candidates:
        if (reason := _refusal(capsule, policy, registry) or _misfit(capsule, op)) is None:
            return capsule
        reasons.append(f"{capsule.key}: {reason}")
    # Any op but another framework's has generated code.
    return reasons or [f"it needs the fallback '{FRAMEWORKS[operation_of(op).name]}'"]


class _Policies:
    """The policy for each node. One that runs only when the program is built runs on this CPU."""

    def __init__(self, module: Module, policy: Policy) -> None:
        self.module, self.policy, self.on_host = module, policy, replace(policy, device=HOST)

    @cached_property
    def _repeated(self) -> set[int]:
        """The nodes that run in each call. One that runs never was shared with an equal one."""
        module, once = self.module, ops_run_once(self.module.entry)
        each_call = {n for op in module.entry.ops if op not in once for n in nodes_of(op)}
        # Once such a node is expanded or hoisted, the views that it ends in stay in the entry. One
        # that reads an argument may have hoisted parts too, such as the layout of its weights.
        setups = (module.functions[op["callee"]] for op in module.entry.ops if _is_setup(op))
        moved = (*once, *(op for setup in setups for op in setup.ops))
        hoisted = {node for op in moved for node in nodes_of(op)}
        hoisted -= {node for op in _varying_ops(module.entry) for node in nodes_of(op)}
        return each_call - hoisted

    def of(self, nodes: Sequence[int], capsule: Capsule | None = None) -> Policy:
        if self.policy.device in (HOST, capsule and capsule.device):
            return self.policy
        return self.on_host if self._repeated.isdisjoint(nodes) else self.policy


def _is_setup(op: Op) -> bool:
    return op.name == "func.call" and op["once"]


def _varying_ops(function: Function) -> Iterator[Op]:
    """The ops that depend on a call's arguments or sizes, or on a loop's step."""
    varying = set(function.arguments)
    for op in function.ops:
        if op.is_control_flow or size_names_in(op) or not varying.isdisjoint(op.operands):
            varying.update(op.results, *(region.arguments for region in op.regions))
            yield op


def nodes_on_host(module: Module, options: Options) -> set[int]:
    """Those of a GPU's program that run when it is built. No kernel on the GPU answers for them."""
    rows, device = _audited(module, options.registry), options.policy.device
    return {node for op, capsule in rows if capsule.device != device for node in op["nodes"]}


def _unaudited(module: Module) -> list[Op]:
    """The nodes that no audit row accounts for yet."""
    ops = module.entry.ops
    audited = {node for op in ops if op.name == AUDIT for node in op["nodes"]}
    return [op for op in ops if is_node(op) and audited.isdisjoint(nodes_of(op))]


def _beyond(target: Target, op: Op) -> list[str]:
    """The node's types that the target lacks. Then no capsule's own reason says more."""
    elements = dict.fromkeys(x.tensor.element for x in (*op.operands, *op.results))
    return [f"{target.name} has no {x}" for x in elements if x.part in target.lacks]


def _check_portable(options: Options) -> None:
    policy, capsules = options.policy, options.registry.capsules.values()
    own = [capsule.numerics for capsule in capsules if capsule.device == policy.device]
    if policy.profile == "reproducible" and not any(numerics.portable for numerics in own):
        why = "" if all(x.subnormals for x in own) else ", as it may flush subnormal numbers"
        raise CompileError(
            f"{options.target.name} does not promise the bits of other machines{why}. That is what "
            "'reproducible' forbids: use the profile 'default' there"
        )


def with_capsules(module: Module, options: Options) -> tuple[Module, list[str]]:
    """The module with a capsule stated on each node that has one, and why the others have none."""
    module, registry = number_nodes.run(module, options), options.registry
    policies, chosen, failures = _Policies(module, options.policy), {}, []
    for op in _unaudited(module):
        found = capsule_for(op, policy := policies.of(nodes_of(op)), registry)
        if isinstance(found, Capsule):
            chosen[op] = found.key
        else:
            where = f" at {op.location}" if op.location else ""
            causes = _beyond(options.target, op) if policy is options.policy else []
            reasons = "".join(f"\n    {reason}" for reason in causes or found)
            failures.append(f"\n  node {nodes_of(op)[0]}, {operation_of(op).name}{where}{reasons}")

    def annotate(builder: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        return builder.keep(op, operands, True, **{CAPSULE: chosen[op]})

    return module.with_functions(rewrite(module.entry, annotate, among=chosen.get)), failures


@define_pass("select-capsules")
def select_capsules(module: Module, options: Options) -> Module:
    """Selects a capsule for each node under the policy. One named in the text is never replaced."""
    module, failures = with_capsules(module, options)
    if failures:
        _check_portable(options)
        raise CompileError(f"no capsule fits {counted(len(failures), 'node')}:{''.join(failures)}")
    return module


@define_pass("group-kernels")
def group_kernels(module: Module, options: Options) -> Module:
    """Records the plan as one `graph.audit` op for each run of nodes with the same capsule."""
    if any(CAPSULE not in op.attributes for op in _unaudited(module)):
        module = select_capsules.run(module, options)
    builder, registry = Builder(), options.registry
    for row in merged(_row_for(op, registry) for op in _unaudited(module)):
        builder.location = row.location
        stated = {"nodes": row.nodes, "op": row.capsule.operation, "capsule": row.capsule.key}
        builder.create(AUDIT, (), stated)
    *ops, end = module.entry.body.ops
    module = module.with_functions(module.entry.with_ops([*ops, *builder.ops, end]))
    check_contracts(module, options)
    return module


def _row_for(node: Op, registry: Registry) -> Row:
    capsule = _capsule_named(node[CAPSULE], registry, node.location)
    return Row(nodes_of(node)[:1], capsule, node.location)


def audit_rows(module: Module, registry: Registry) -> list[Row]:
    return [Row(op["nodes"], capsule, op.location) for op, capsule in _audited(module, registry)]


def _audited(module: Module, registry: Registry) -> list[tuple[Op, Capsule]]:
    """Each `graph.audit`, and its capsule."""
    audits = (op for op in module.entry.ops if op.name == AUDIT)
    return [(op, _capsule_named(op["capsule"], registry, op.location)) for op in audits]


def stated_instructions(module: Module, registry: Registry) -> Callable[[Op], str | None]:
    """Gives the instruction of the capsule that an op is a part of, if that names one."""
    stated = ((op, x.numerics.instruction) for op, x in _audited(module, registry))
    names = {node: name for op, name in stated if name for node in op["nodes"]}
    return lambda op: next((names[node] for node in nodes_of(op) if node in names), None)


def with_instructions_of(whole: Module, part: Module, registry: Registry) -> Module:
    """`part`, which was taken out of `whole`, with the rows that name an instruction of a CPU."""
    rows = [op for op, x in _audited(whole, registry) if x.numerics.instruction in BF16_DOTS]
    *ops, end = part.entry.body.ops
    return part.with_functions(part.entry.with_ops([*ops, *rows, end])) if rows else part


def check_contracts(module: Module, options: Options) -> None:
    """Holds the audit to the policy, and the IR to the audit, without trusting the selection.

    The rows may have come from text that was planned under another policy, or edited since.
    """
    registry, policies, breaches = options.registry, _Policies(module, options.policy), []
    claimed: dict[int, Row] = {}
    stated = (op["op"] for op in module.entry.ops if op.name == AUDIT)
    for row, operation in zip(audit_rows(module, registry), stated, strict=True):
        reason = _refusal(row.capsule, policies.of(row.nodes, row.capsule), registry)
        if operation != row.capsule.operation:
            reason = f"it computes {row.capsule.operation}, not {operation}"
        if not claimed.keys().isdisjoint(row.nodes):
            reason = "another row has claimed one of them"
        claimed |= dict.fromkeys(row.nodes, row)
        if reason is not None:
            breaches.append(f"\n  nodes {list(row.nodes)}, {row.capsule.key}: {reason}")
    for op in (op for function in module.functions.values() for op in function.ops):
        for node in nodes_of(op):
            if reason := _breach(op, claimed.get(node)):
                breaches.append(f"\n  node {node}: {reason}")
        if CAPSULE in op.attributes and not nodes_of(op):
            breaches.append(f"\n  {op.name} states a capsule, and is in no row")
    if breaches:
        raise CompileError(f"the plan breaks the policy:{''.join(breaches)}")


def _breach(op: Op, row: Row | None) -> str | None:
    if row is None:
        return "no row accounts for it"
    if CAPSULE not in op.attributes:  # a part of the node, or a kernel that holds it
        is_generated = row.capsule.run is None
        return None if is_generated else f"it is generated, but its row says {row.capsule.key}"
    if op[CAPSULE] != row.capsule.key:
        return f"it states {op[CAPSULE]}, but its row says {row.capsule.key}"
    if not is_node(op):
        return f"{op.name} cannot state a capsule"
    return _misfit(row.capsule, op)
