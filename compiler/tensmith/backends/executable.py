"""A lowered module to an Executable: its signature, and where each launch finds its tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from tensmith.analysis.liveness import Lifetimes
from tensmith.capsules.capsule import Capsule
from tensmith.memory.workspace import bytes_in, workspace_layout
from tensmith.options import Options
from tensmith.passes.discardable import CAPSULE, NEEDED, is_external, is_launch
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.details import DETAILS, WORDS
from tensmith_dialect.ir import Function, Module, Op
from tensmith_dialect.ops.flow import late_requirements
from tensmith_dialect.ops.loop import FAULT, at_launch, passed_to
from tensmith_dialect.pins import pins_in
from tensmith_dialect.signature import Signature
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import size_names
from tensmith_dialect.verifier import size_names_in
from tensmith_runtime.executable import ALIGNMENT, Buffer, Executable, External, Launch

from .artifacts.symbols import symbols_of
from .declaration import needs_of
from .host_program import counted_loops, guard_of, host_program

# Where nothing says what a launch costs, it is taken to be worth the threads and releasing the GIL.
_UNKNOWN_CYCLES = 2**32
_GIVEN = ("func.call", "graph.constant", "graph.parameter")


def signature_of(entry: Function) -> Signature:
    late = late_requirements(entry)
    guards = {
        (op["left"], op["relation"], op["right"]): guard_of(op)
        for op in reversed(entry.ops)
        if op.name == "graph.require" and op not in late
    }
    return Signature.of(entry, list(guards.values())[::-1], pins_in(entry).values())


def given_ops(module: Module) -> list[Op]:
    """Those whose results are the program's constants, in order."""
    ops = module.entry.ops
    used = {operand for op in ops for operand in op.operands}
    return [op for op in ops if op.name in _GIVEN and not used.isdisjoint(op.results)]


def build_executable(module: Module, options: Options) -> Executable:
    """Without its code, or the values of its constants."""
    entry, symbols, target = module.entry, symbols_of(module), options.target
    constants = (value for op in given_ops(module) for value in op.results)
    lifetimes = Lifetimes(entry)
    offsets, workspace_bytes = workspace_layout(entry)
    buffers = {value: Buffer("input", at) for at, value in enumerate(entry.arguments)}
    buffers |= {value: Buffer("constant", at) for at, value in enumerate(constants)}
    donors = {at: buffers[donor] for donor, at in lifetimes.donated.items()}
    for at, value in enumerate(entry.results):
        buffers[lifetimes.owner(value)] = donors.get(at, Buffer("output", at))
    bytes_of = bytes_in(lifetimes)
    for value, place in offsets.items():
        if isinstance(place, int) and value in lifetimes.on_heap:
            buffers[value] = Buffer("heap", place)
        else:
            buffers[value] = Buffer("workspace", 0, place, bytes_of(value))
    signature = signature_of(entry)
    # A GPU runs later launches after a fault, so the details share their memory with no tensor.
    details = Buffer("workspace", 0, workspace_bytes, WORDS * DETAILS.element.bytes)
    launches: list[Launch] = []
    for op in filter(is_launch, entry.ops):
        tensors = tuple(buffers[lifetimes.owner(value)] for value in (*op.operands, *op.results))
        if is_external(op):
            launches.append(_external_launch(op, tensors, options.registry.capsules[op[CAPSULE]]))
        else:
            kernel = module.functions[op["kernel"]]
            launch = _launch(op, len(launches) + 1, kernel, symbols[kernel.name], tensors, target)
            if op["details"] is not None:
                launch = replace(launch, buffers=(*launch.buffers, details), details=op["details"])
                workspace_bytes = details.offset + sizes.round_up(details.bytes, ALIGNMENT)
            tasks = _unless_empty(launch.tasks, op, lifetimes) * op.attributes.get(NEEDED, 1)
            launches.append(replace(launch, tasks=tasks))
    return Executable(
        device=target.device,
        target=target.name,
        architecture=target.architecture,
        features=target.requires,
        code=b"",
        signature=signature,
        constants=(),
        launches=tuple(launches),
        workspace_bytes=workspace_bytes,
        loops=tuple(counted_loops(lifetimes, buffers)),
        instructions=host_program(lifetimes, buffers, signature),
    )


def _unless_empty(tasks: Size, op: Op, lifetimes: Lifetimes) -> Size:
    """No tasks if every result that is read is empty. A recipe may count its tasks by rows, of
    which a tensor with no elements can have any number."""
    read = [result.tensor.count for result in op.results if result in lifetimes.last_read]
    if not read or op["fault"] is not None:
        return tasks
    count = sizes.total(read)
    return tasks if _vanishes_with(tasks, count) else tasks * sizes.minimum(count, 1)


@lru_cache(maxsize=256)  # a model's layers ask the same, and the tasks can be a long expression
def _vanishes_with(tasks: Size, count: Size) -> bool:
    zeroed = (sizes.substitute(tasks, {factor: 0}) for factor in sizes.atoms(count))
    return len(sizes.terms(count)) == 1 and all(size == 0 for size in zeroed)


def _launch(
    op: Op,
    number: int,
    kernel: Function,
    symbol: str,
    tensors: tuple[Buffer, ...],
    target: Target,
) -> Launch:
    attributes, (scratch, shared, polls) = kernel.attributes, needs_of(kernel, target)
    status = () if op["fault"] is None else (Buffer("status"),)
    return Launch(
        kernel=symbol,
        buffers=(*tensors, *status),
        sizes=tuple(number if x == sizes.symbol(FAULT) else x for x in passed_to(kernel)),
        tasks=at_launch(kernel, attributes["loop.tasks"]),
        threads=attributes.get("loop.threads", 1),
        cycles=at_launch(kernel, attributes.get("loop.cycles", _UNKNOWN_CYCLES)),
        scratch_bytes=at_launch(kernel, scratch),
        shared_bytes=shared,
        fault=op["fault"],
        polls=polls,
        location=op.location,
    )


def _external_launch(op: Op, tensors: tuple[Buffer, ...], capsule: Capsule) -> Launch:
    assert capsule.run is not None
    operands, results = (tuple(v.tensor for v in side) for side in (op.operands, op.results))
    return Launch(
        kernel=capsule.key,
        buffers=(*tensors, Buffer("status")),
        sizes=tuple(map(sizes.symbol, sorted(size_names_in(op).union(*map(size_names, operands))))),
        tasks=1,
        cycles=_UNKNOWN_CYCLES,
        location=op.location,
        external=External(capsule.run, op.meaning, operands, results),
    )
