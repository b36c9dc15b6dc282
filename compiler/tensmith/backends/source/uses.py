"""Which ops and values of a legal kernel are needed, and where. A compiler warns of any other."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import definition_of

from .language import is_memory

READ_ONLY = "loop.read_only"  # on a kernel: the positions of the arguments that stay as they are
WRITES = ("loop.write", "loop.atomic")
_DECLARATIONS = ("loop.alloc", "loop.view", "loop.yield", "func.return")


def root_of(pointer: Value) -> Value:
    """The argument, table or allocation that a pointer or a view leads into."""
    while pointer.op is not None and pointer.op.name not in ("loop.alloc", "loop.table"):
        pointer = pointer.op.operands[0]
    return pointer


def written_in(body: Block) -> set[Value]:
    """The arguments and allocations that a legal kernel writes to."""
    return {root_of(op.operands[0]) for op in body.walk() if op.name in WRITES}


def _touched(op: Op) -> list[Value]:
    gives_memory = any(is_memory(x.type) for x in op.results)
    return [] if gives_memory else [root_of(x) for x in op.operands if is_memory(x.type)]


def _last(values: Sequence[Value], op: Op) -> Sequence[Value]:
    """The values that go with an op's results. Those before them steer it."""
    return values[len(values) - len(op.results) :]


def _steering(op: Op) -> Sequence[Value]:
    """What it needs if it runs at all."""
    if op.name == "loop.repeat":
        return op.regions[0].ops[-1].operands[:1]
    return op.operands[:2] if op.name == "loop.range" else op.operands


def _passed(op: Op) -> Iterator[tuple[Value, ...]]:
    """For each result of a loop or a branch: itself, and all that becomes it."""
    sides: list[Sequence[Value]] = [op.results, *(region.ops[-1].operands for region in op.regions)]
    if op.name != "loop.if":
        sides += [op.operands, op.regions[0].arguments]
    return zip(*(_last(side, op) for side in sides), strict=True)


class Uses:
    def __init__(self, body: Block) -> None:
        self.ops: set[Op] = set()
        self.counts = Counter[Value]()
        self.in_loops: set[Value] = set()  # used in a loop that they are made outside of
        self.yielded: set[Value] = set()  # by the op right after their own
        self.written: set[Value] = set()  # arguments and allocations
        self._mark(body)
        self._place(body)

    def _mark(self, body: Block) -> None:
        variables: dict[Value, tuple[Op, tuple[Value, ...]]] = {}
        parents: dict[Op, list[Op]] = {}
        writes: defaultdict[Value, list[Op]] = defaultdict(list)  # which a read makes needed
        waiting: list[Op | Value] = [*body.ops[-1].operands]
        for op in body.walk():
            parents |= {inner: [op] for region in op.regions for inner in region.ops}
            for passed in _passed(op) if op.regions else ():
                # A loop's result and its region's argument are one variable.
                own = passed[:1] if op.name == "loop.if" else (passed[0], passed[-1])
                variables |= dict.fromkeys(own, (op, passed))
            if op.name in WRITES:
                writes[root_of(op.operands[0])].append(op)
            elif definition_of(op.name).effects and not (op.regions or op.name in _DECLARATIONS):
                waiting.append(op)
        self.written.update(writes)
        waiting += (op for x in body.arguments for op in writes.pop(x, ()))
        kept = set[tuple[Value, ...]]()
        while waiting:
            if isinstance(each := waiting.pop(), Value):
                self.counts[each] += 1
                maker, passed = variables.get(each, (each.op, ()))
                waiting += [maker] if maker else []
                waiting += () if passed in kept else passed
                kept.add(passed)
            elif each not in self.ops:
                self.ops.add(each)
                waiting += (*_steering(each), *parents.get(each, ()))
                waiting += (op for root in _touched(each) for op in writes.pop(root, ()))

    def _place(self, block: Block) -> set[Value]:
        """Gives the values that the block takes from outside."""
        free = set(block.ops[-1].operands)
        self.yielded.update(free.intersection(x for op in block.ops[-2:-1] for x in op.results))
        for op in (op for op in reversed(block.ops) if op in self.ops):
            inner = set[Value]().union(*map(self._place, op.regions))
            self.in_loops |= set() if op.name == "loop.if" else inner
            free.update(op.operands, inner)
            free.difference_update(op.results)
        return free.difference(block.arguments)
