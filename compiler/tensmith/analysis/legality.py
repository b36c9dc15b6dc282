"""Asks the affine queries about kernels and loop functions, and refuses what has a witness."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError, Location
from tensmith_dialect.ir import Block, Function, Module, Op, Value
from tensmith_dialect.ops import ROUTINES, flow
from tensmith_dialect.ops.kernel import LOAD, STORE, WRITE, overwritten, results_touched
from tensmith_dialect.ops.loop import FAULT, WORKERS
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import I64, BufferType

from . import affine
from .bounds import Bounds
from .kernel import Kernel, axes_that_may_be_empty
from .loops import LoopAccess, LoopNest, in_epoch
from .space import PROVED, Conflict, Declined, Index, Reference, Space, Verdict

IN_BOUNDS, NO_RACE, COVERED, INITIALIZED = "in bounds", "free of races", "covered", "initialized"
PRECEDED = "preceded by a store"
_FAULTS = {
    IN_BOUNDS: "is out of bounds",
    NO_RACE: "has a race",
    COVERED: "is not written in full",
    INITIALIZED: "reads what nothing has written",
    PRECEDED: "reads what nothing has stored",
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


def is_free_of_races(kernel: Op, bounds: Bounds) -> bool:
    """Whether that is proved. A race that has a witness raises."""
    touched = results_touched(kernel.regions[0], len(kernel.results))
    references = _references(kernel, bounds, among=touched)
    owns = (_touching(references, touched, at) for at in range(len(kernel.results)))
    return not doubts(_race(kernel, at, own) for at, own in enumerate(owns))


def kernel_findings(kernel: Op, bounds: Bounds) -> Iterator[Finding]:
    """Its accesses lie inside their tensors, no point touches a cell that another writes, and
    every cell of a result gets a value before it is needed."""
    (body,), into = kernel.regions, overwritten(kernel.attributes)
    touched, references = results_touched(body, len(kernel.results)), _references(kernel, bounds)
    for op, reference in references.items():
        location, verb = op.location or kernel.location, op.name.removeprefix("kernel.")
        tensor = (kernel.results[touched[op]] if op in touched else op.operands[0]).tensor
        subject = f"the kernel's {verb}" + f" of a {tensor}" * (op.name != WRITE)
        yield Finding(
            subject, IN_BOUNDS, affine.in_bounds(reference, tensor.stored.shape), location
        )
    for position, result in enumerate(kernel.results):
        own = _touching(references, touched, position)
        (*_, last), writes = own, [reference for reference in own.values() if reference.writes]
        location = last.location or kernel.location
        yield _race(kernel, position, own)
        if position not in into:
            verdict = affine.covered(writes, result.tensor.shape, bounds.given)
            yield Finding("the kernel's result", COVERED, verdict, location)
            for op in (op for op in own if op.name == LOAD):
                verdict = affine.written_before(own[op], writes)
                yield Finding("the kernel's load", PRECEDED, verdict, op.location or location)
        elif last.name == WRITE and not may_overwrite(kernel, into[position], position):
            cause = "a kernel reads the operand that it overwrites only where it writes"
            raise CompileError(cause, location)


def _touching(
    references: Mapping[Op, Reference], touched: Mapping[Op, int], result: int
) -> dict[Op, Reference]:
    return {op: references[op] for op, at in touched.items() if at == result}


def _race(kernel: Op, result: int, own: Mapping[Op, Reference]) -> Finding:
    *_, last = own
    if last.name == WRITE:
        subject, references = "the kernel's write", [x for x in own.values() if x.writes]
        axes = [index.name for index in references[0].space.indices if not index.opaque]
    else:
        subject, references = f"the kernel's result {result}", [*own.values()]
        axes = sorted(Kernel.of(kernel).depends[last])
    verdict = _independent(references, axes, kernel)
    return Finding(subject, NO_RACE, verdict, last.location or kernel.location)


def _references(
    kernel: Op, bounds: Bounds, among: Collection[Op] | None = None
) -> dict[Op, Reference]:
    (body,), scalars, found = kernel.regions, bounds.inside(kernel), {}
    extents = dict(zip(kernel["axes"], kernel["extents"], strict=True))
    summed, stores = axes_that_may_be_empty(kernel), any(op.name == STORE for op in body.walk())
    stored = Kernel.of(kernel).dependences.stored if stores else frozenset[str]()

    def reference(op: Op, inner: Space, time: Shape) -> Reference:
        inner = inner.where(*op.attributes.get("where", ()))
        used = sizes.names_of((*op["at"], *inner.conditions))
        used |= stored if op.name in (LOAD, STORE) else set()
        # A summed axis may be empty, and what does not depend on it then runs all the same.
        axes = (Index(a, 0, n - 1) for a, n in extents.items() if a in used or a not in summed)
        space = bounds.given.over(*axes, *inner.indices).where(*inner.facts)
        space = replace(space, partial=inner.partial)
        return Reference(space, op["at"], op.name in (WRITE, STORE), time * stores).pruned()

    def visit(block: Block, space: Space, time: Shape) -> None:
        for place, op in enumerate(block.ops):
            if op.name == "kernel.let":
                interval = scalars[op.operands[0]]
                space = space.over(Index(op["name"], interval.low, interval.high, opaque=True))
            elif op.name in ("kernel.read", WRITE, STORE, LOAD) and (among is None or op in among):
                found[op] = reference(op, space, (*time, place))
            for side, region in enumerate(op.regions):
                step = sizes.symbol(op["index"]) if op.name == flow.REPEAT else side
                visit(region, _entering(op, side, space), (*time, place, step))

    visit(body, Space(), ())
    return found


def _entering(op: Op, side: int, space: Space) -> Space:
    """The points and steps that run one of the regions of a loop or a branch."""
    if op.name == flow.REPEAT:
        return space.below(op["index"], op["steps"])
    if op.name == flow.WHILE and op["index"] is not None:
        space = space.over(Index(op["index"], 0, I64.limits[1], opaque=True))
    elif op.name == flow.IF and (test := op.operands[0].op) and test.name == "kernel.holds":
        if side == 0:
            return space.where(*test["where"])
        if len(test["where"]) == 1:
            return space.where(-1 - test["where"][0])
    return replace(space, partial=True)


def _independent(references: Sequence[Reference], axes: Sequence[str], kernel: Op) -> Verdict:
    """A position that is the same at all of a kernel's points is as good as a size."""
    if not all(reference.is_exact for reference in references):
        view = Kernel.of(kernel)
        uniform = {
            op["name"] for op in view.ops if op.name == "kernel.let" and not view.depends[op]
        }

        def as_sizes(reference: Reference) -> Reference:
            indices = tuple(x for x in reference.space.indices if x.name not in uniform)
            return replace(reference, space=replace(reference.space, indices=indices))

        if affine.is_independent([*map(as_sizes, references)], axes):
            return PROVED
    return affine.independent(references, axes)


def may_overwrite(op: Op, position: int, result: int = 0) -> bool:
    """Whether a kernel's result can lie where this operand does: no point reads a cell of it
    that another writes. A routine sees to that itself, for the one operand that it changes."""
    kernel = Kernel.of(op)
    reads = [read for read in kernel.all_ops if kernel.inputs[position] in read.operands]
    if reads and kernel.routine is not None:
        into = ROUTINES[kernel.routine.name].into
        table = None if into is None else kernel.routine.operands[into].op
        is_own = table is not None and [read.result for read in reads] == [*table.operands]
        return is_own and result == 0
    write = next((write for write in kernel.writes if kernel.touched[write] == result), None)
    if write is None:  # where there are stores, `into` says what the other cells hold
        return False
    once = _read_once(kernel)
    return all(
        (read in once and kernel.accesses[read].offset == kernel.accesses[write].offset)
        or affine.lie_apart(read["at"], write["at"], kernel.extents, read["where"])
        for read in reads
    )


def _read_once(kernel: Kernel) -> Collection[Op]:
    """The ops that run once for each point, just before its write: all of a pointwise kernel's,
    and a product's epilogue, as in a step of gradient descent."""
    if kernel.row_writes or kernel.has_stores:
        return ()
    if not kernel.sums:
        return {*kernel.all_ops}
    is_product = [op.name for op in kernel.sums] == ["kernel.contract"]
    if not (is_product and kernel.family == "contraction"):
        return ()
    return {*kernel.cone(kernel.root)} - {*kernel.cone(tuple(kernel.sums[0].operands))}


def loop_findings(function: Function, given: Space, results: Sequence[Value]) -> Iterator[Finding]:
    """Bounds, races and initialization, for each buffer. `results` are the arguments to fill."""
    if any(op.name in _THROUGH_POINTERS for op in function.body.walk()):
        verdict: Verdict = Declined("it is legalized, so its indices are not symbolic")
        yield Finding(f"@{function.name}", IN_BOUNDS, verdict, function.location)
        return
    if WORKERS in function.attributes.get("loop.sizes", ()):
        given = given.where(sizes.symbol(WORKERS) - 1)
    nest = LoopNest.of(function, given)
    reporting = _reporting(function, results)
    for buffer in dict.fromkeys((*nest.accesses, *results)):
        accesses = nest.accesses.get(buffer, [])
        assert isinstance(buffer.type, BufferType)
        name, shape = f"%{buffer.name or 'buffer'} in @{function.name}", (buffer.type.count,)
        for access in accesses:
            subject = f"the {access.op.name} of {name}"
            verdict = affine.in_bounds(access.reference.pruned(), shape)
            yield Finding(subject, IN_BOUNDS, verdict, access.op.location)
        if buffer in reporting:
            continue
        stores = [a for a in accesses if a.reference.writes]
        loads = [a for a in accesses if not a.reference.writes]
        for verdict in _races(nest, buffer.type.space, [*stores, *loads]) if stores else ():
            yield Finding(name, NO_RACE, verdict, stores[0].op.location)
        if atomics := [a for a in loads if a.op.name == "loop.atomic"]:
            verdict = _apart(
                nest, buffer.type.space, atomics, [a for a in loads if a not in atomics]
            )
            yield Finding(name, NO_RACE, verdict, atomics[0].op.location)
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


def _reporting(function: Function, results: Sequence[Value]) -> Sequence[Value]:
    """The status word and the details after it. Every task that fails leaves the same number in
    the one, and any task's numbers will do for the other."""
    for store in (op for op in function.body.walk() if op.name == "loop.store"):
        buffer, source = store.operands[0], store.operands[1].op
        is_last = buffer in function.arguments[-2:] and buffer not in results
        if is_last and source and source.attributes.get("of") == sizes.symbol(FAULT):
            return function.arguments[function.arguments.index(buffer) :]
    return ()


def _owned(access: LoopAccess, owner: Sequence[str]) -> Reference:
    reference = access.reference
    return replace(reference, cell=(*reference.cell, *map(sizes.symbol, owner))).pruned()


def _races(nest: LoopNest, space: str, accesses: Sequence[LoopAccess]) -> Iterator[Verdict]:
    if space == "global":
        yield affine.independent([access.reference.pruned() for access in accesses], nest.tasks)
    if space != "private" and nest.threads:
        yield affine.independent([in_epoch(a, *nest.tasks) for a in accesses], nest.threads)


def _apart(
    nest: LoopNest, space: str, atomics: Sequence[LoopAccess], loads: Sequence[LoopAccess]
) -> Verdict:
    """Atomics may meet each other, so the loads stand for the writes here."""
    writing = (replace(load, reference=replace(load.reference, writes=True)) for load in loads)
    if all(x == PROVED for x in _races(nest, space, [*writing, *atomics])):
        return PROVED
    return Declined("a load may meet an atomic")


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
            fresh = [x for at, x in enumerate(results) if at not in overwritten(op.attributes)]
            yield op, loop_findings(function, bounds.at(op).given, fresh)
