"""Asks the affine queries about kernels and loop functions, and refuses what has a witness."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError, Location
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.ops import ROUTINES
from tensmith_dialect.ops.loop import FAULT, WORKERS
from tensmith_dialect.types import BufferType

from . import affine
from .bounds import Bounds
from .kernel import Kernel, axes_that_may_be_empty
from .loops import LoopAccess, LoopNest, in_epoch
from .space import PROVED, Conflict, Declined, Index, Reference, Space, Verdict

IN_BOUNDS, NO_RACE, COVERED, INITIALIZED = "in bounds", "free of races", "covered", "initialized"
_FAULTS = {
    IN_BOUNDS: "is out of bounds",
    NO_RACE: "has a race",
    COVERED: "is not written in full",
    INITIALIZED: "reads what nothing has written",
}
_THROUGH_POINTERS = ("loop.offset", "loop.read", "loop.write", "loop.copy_bytes", "loop.range")


@dataclass(frozen=True)
class Finding:
    subject: str
    question: str
    verdict: Verdict
    location: Location | None

    @property
    def is_fault(self) -> bool:
        """Lanes that are loaded and never used may well be uninitialized."""
        return isinstance(self.verdict, Conflict) and self.question != INITIALIZED

    def __str__(self) -> str:
        match self.verdict:
            case Conflict(witness):
                return f"{self.subject} {_FAULTS[self.question]}: {witness}"
            case Declined(reason):
                return f"cannot decide whether {self.subject} is {self.question}: {reason}"
        return f"{self.subject} is {self.question}"


def doubts(findings: Iterable[Finding], strict: bool = False) -> list[Finding]:
    """The findings that are not proved. A fault raises, and under `strict` any of them does."""
    found = []
    for finding in findings:
        if finding.is_fault:
            raise CompileError(str(finding), finding.location)
        found += [finding] * (finding.verdict != PROVED)
    if strict and found:
        raise CompileError(str(found[0]), found[0].location)
    return found


def kernel_findings(kernel: Op, bounds: Bounds) -> Iterator[Finding]:
    """Its reads and writes lie inside their tensors, and it writes each element once."""
    (body,), shapes = kernel.regions, (result.tensor.shape for result in kernel.results)
    extents = dict(zip(kernel["axes"], kernel["extents"], strict=True))
    summed = axes_that_may_be_empty(kernel)
    scalars, gathered = bounds.inside(kernel), list[Index]()

    def reference(op: Op) -> Reference:
        where = op.attributes.get("where", ())
        used = sizes.names_of((*op["at"], *where))
        # A summed axis may be empty, and what does not depend on it then runs all the same.
        axes = (Index(a, 0, n - 1) for a, n in extents.items() if a in used or a not in summed)
        space = bounds.given.over(*axes, *gathered).where(*where)
        return Reference(space, op["at"], op.name == "kernel.write").pruned()

    for op in body.ops:
        location = op.location or kernel.location
        if op.name == "kernel.let":
            found = scalars[op.operands[0]]
            gathered.append(Index(op["name"], found.low, found.high, opaque=True))
        elif op.name == "kernel.read":
            (source,) = op.operands
            verdict = affine.in_bounds(reference(op), source.tensor.stored.shape)
            yield Finding(f"the kernel's read of a {source.type}", IN_BOUNDS, verdict, location)
        elif op.name == "kernel.write":
            write, shape, subject = reference(op), next(shapes), "the kernel's write"
            yield Finding(subject, IN_BOUNDS, affine.in_bounds(write, shape), location)
            axes = [index.name for index in write.space.indices if not index.opaque]
            verdict = _independent(write, axes, kernel)
            yield Finding(subject, NO_RACE, verdict, location)
            if kernel["into"] is not None and op is body.ops[-len(kernel.results)]:
                if not may_overwrite(kernel, kernel["into"]):
                    cause = "a kernel reads the operand that it overwrites only where it writes"
                    raise CompileError(cause, location)
                continue
            verdict = affine.covered([write], shape, bounds.given)
            yield Finding("the kernel's result", COVERED, verdict, location)


def _independent(write: Reference, axes: Sequence[str], kernel: Op) -> Verdict:
    """A position that is the same at all of a kernel's points is as good as a size."""
    if not write.is_exact:
        lets = (
            (op, axes) for op, axes in Kernel.of(kernel).depends.items() if op.name == "kernel.let"
        )
        uniform = {op["name"] for op, along in lets if not along}
        indices = tuple(index for index in write.space.indices if index.name not in uniform)
        if affine.is_independent(
            [replace(write, space=replace(write.space, indices=indices))], axes
        ):
            return PROVED
    return affine.independent([write], axes)


def may_overwrite(op: Op, position: int) -> bool:
    """Whether a kernel's first result can lie where this operand does: no point reads a cell of it
    that another writes. A routine sees to that itself, for the one operand that it changes."""
    kernel = Kernel.of(op)
    reads = [read for read in kernel.ops if kernel.inputs[position] in read.operands]
    if reads and kernel.routine is not None:
        into = ROUTINES[kernel.routine.name].into
        table = None if into is None else kernel.routine.operands[into].op
        return table is not None and [read.result for read in reads] == [*table.operands]
    cell = kernel.accesses[kernel.write].offset
    return all(
        (not kernel.sums and kernel.accesses[read].offset == cell)
        or affine.lie_apart(read["at"], kernel.write["at"], kernel.extents, read["where"])
        for read in reads
    )


def loop_findings(function: Function, given: Space, results: Sequence[Value]) -> Iterator[Finding]:
    """Bounds, races and initialization, for each buffer. `results` are the arguments to fill."""
    if any(op.name in _THROUGH_POINTERS for op in function.body.walk()):
        verdict: Verdict = Declined("it is legalized, so its indices are not symbolic")
        yield Finding(f"@{function.name}", IN_BOUNDS, verdict, function.location)
        return
    if WORKERS in function.attributes.get("loop.sizes", ()):
        given = given.where(sizes.symbol(WORKERS) - 1)
    nest = LoopNest.of(function, given)
    for buffer in dict.fromkeys((*nest.accesses, *results)):
        accesses = nest.accesses.get(buffer, [])
        assert isinstance(buffer.type, BufferType)
        name, shape = f"%{buffer.name or 'buffer'} in @{function.name}", (buffer.type.count,)
        for access in accesses:
            subject = f"the {access.op.name} of {name}"
            verdict = affine.in_bounds(access.reference.pruned(), shape)
            yield Finding(subject, IN_BOUNDS, verdict, access.op.location)
        stores = [a for a in accesses if a.reference.writes and not _reports_fault(a.op)]
        loads = [a for a in accesses if not a.reference.writes]
        for verdict in _races(nest, buffer.type.space, [*stores, *loads]) if stores else ():
            yield Finding(name, NO_RACE, verdict, stores[0].op.location)
        if buffer in results:
            verdict = affine.covered([a.reference.pruned() for a in stores], shape, given)
            yield Finding(name, COVERED, verdict, function.location)
        if buffer in results or buffer.type.space in ("private", "shared"):
            owner = (*nest.tasks, *(nest.threads if buffer.type.space == "private" else ()))
            writes = [_owned(store, owner) for store in stores]
            for load in loads:
                verdict = affine.written_before(_owned(load, owner), writes)
                yield Finding(f"the loop.load of {name}", INITIALIZED, verdict, load.op.location)
                if verdict != PROVED:  # a failing proof is slow, and an unrolled loop has hundreds
                    break


def _reports_fault(store: Op) -> bool:
    """Every task that fails leaves the same number in the status word."""
    source = store.operands[1].op
    return source is not None and source.attributes.get("of") == sizes.symbol(FAULT)


def _owned(access: LoopAccess, owner: Sequence[str]) -> Reference:
    reference = access.reference
    return replace(reference, cell=(*reference.cell, *map(sizes.symbol, owner))).pruned()


def _races(nest: LoopNest, space: str, accesses: Sequence[LoopAccess]) -> Iterator[Verdict]:
    if space == "global":
        yield affine.independent([access.reference.pruned() for access in accesses], nest.tasks)
    if space != "private" and nest.threads:
        yield affine.independent([in_epoch(a, *nest.tasks) for a in accesses], nest.threads)


def findings_in(module: Module) -> Iterator[tuple[Op, Iterator[Finding]]]:
    """For each kernel in the entry function, and each loop function that it launches."""
    kernels = [op for op in module.entry.ops if op.name in ("kernel.compute", "loop.launch")]
    if not kernels:
        return
    bounds, seen = Bounds.of(module), set[tuple[str, int]]()
    for op in kernels:
        if op.name == "kernel.compute":
            yield op, kernel_findings(op, bounds.at(op))
        elif (key := (op["kernel"], len(op.operands))) not in seen:
            seen.add(key)
            function = module.functions[op["kernel"]]
            results = function.arguments[len(op.operands) :][: len(op.results)]
            yield (
                op,
                loop_findings(function, bounds.at(op).given, results[op["into"] is not None :]),
            )
