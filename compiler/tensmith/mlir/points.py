"""A kernel with loops, branches or stores as `scf` loops that take one point at a time.

The results are tensors that pass through every loop and branch with a store in it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tensmith.recipes.general.nest import Nest
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.kernels.dependences import Axes, stores_in
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.kernel import LOAD, STORE, WRITE, overwritten
from tensmith_dialect.ops.reductions.reduction import identity
from tensmith_dialect.types import I64

from .kernels import KernelWriter, joined
from .scalars import Scalar
from .writer import Writer, scalar_type, tensor_type


class PointWriter(KernelWriter):
    def __init__(self, w: Writer, op: Op, operands: Sequence[str]) -> None:
        super().__init__(w, op, operands)
        self.nest, self.types = Nest(self.kernel, keeps=False), [x.tensor for x in op.results]
        self.state, self.scope = list[str](), w.fresh()

    def results(self) -> list[str]:
        w, nest, into = self.w, self.nest, overwritten(self.kernel.op.attributes)
        self.state = [
            self.operands[into[at]] if at in into else w.empty(type)
            for at, type in enumerate(self.types)
        ]
        w.known |= dict.fromkeys(nest.single, w.index(0))
        writes = list(self.kernel.writes)
        if self.kernel.has_stores:
            for _ in self.along(nest.stored):
                self.in_order(self.kernel.ops)
                self.write([op for op in writes if nest.stored <= nest.axes[op]], nest.stored)
            writes = [op for op in writes if not nest.stored <= nest.axes[op]]
        self.write(writes, Axes())
        return self.state

    def along(self, axes: Axes) -> Iterator[None]:
        extents = {axis: n for axis, n in self.kernel.extents.items() if axis in axes}
        return self.w.loops(extents, self.state, *map(tensor_type, self.types))

    def write(self, writes: Sequence[Op], bound: Axes) -> None:
        for axes in dict.fromkeys(self.nest.axes[op] for op in writes):
            own = [op for op in writes if self.nest.axes[op] == axes]
            self.run(self.nest.frontier(own, bound))
            for _ in self.along(axes - bound):
                self.run(own)

    # Values are remembered for as long as their region is open, at the indices that they have.

    def key(self, source: Op | Value) -> str:
        axes = self.nest.axes[source] if isinstance(source, Op) else self.kernel.axes_of(source)
        return f"{self.scope} {id(source)} {[self.w.known[axis] for axis in sorted(axes)]}"

    def value(self, value: Value) -> Scalar:
        return Scalar(self.w, self.w.known[self.key(value)], value.tensor.element)

    def give(self, values: Sequence[Value], texts: Iterable[object]) -> None:
        self.w.known |= {self.key(x): str(text) for x, text in zip(values, texts, strict=False)}

    def evaluate(self, values: Sequence[Value]) -> list[Scalar]:
        self.run(value.op for value in values if value.op)
        return [*map(self.value, values)]

    def run(self, ops: Iterable[Op]) -> None:
        reached, missing = list(ops), set[Op]()
        for op in reached:  # it grows
            if op not in missing and self.key(op) not in self.w.known:
                missing.add(op)
                reached += self.nest.before[op]
        for op in sorted(missing, key=self.nest.order.__getitem__):
            for let in self.kernel.positions_in(op):
                self.let(let["name"], self.value(let.operands[0]))
            self.give(op.results, self.step(op))
            self.w.known[self.key(op)] = ""

    def in_order(self, ops: Sequence[Op]) -> None:
        in_turn = (op for op in ops if self.nest.axes[op] == self.nest.stored and op.name != WRITE)
        self.run(in_turn if self.kernel.has_stores else ())

    def step(self, op: Op) -> Sequence[object]:
        if op.regions:
            return self.control_flow(op)
        if op in self.kernel.over:
            return self.total(op)
        if op.name in ("kernel.read", LOAD):
            if op.name == LOAD:
                source = self.state[op["result"]], self.types[op["result"]]
            else:
                source = self.tensors[op.operands[0]], op.operands[0].tensor.stored
            self.elements[op.result] = *source, op["at"]
            return [self.read(op, op.result.tensor.element)]
        if op.name in (WRITE, STORE):
            self.store(op, self.kernel.touched[op])
        return [self.compute(op, [*map(self.value, op.operands)]) for _ in op.results]

    def store(self, op: Op, result: int) -> None:
        w, type, tensor = self.w, self.types[result], [self.state[result]]
        where = op.attributes.get("where")
        for taken in w.branch(w.holds(where), tensor, [tensor_type(type)]) if where else [True]:
            if taken:
                tensor[0] = self.insert(self.value(op.operands[0]), tensor[0], type, op["at"])
        self.state[result] = tensor[0]

    def total(self, op: Op) -> list[str]:
        w, element, kind = self.w, op.result.tensor.element, op.attributes.get("kind", "sum")
        total = [w.constant(identity(kind, element), element)]
        extents = {axis: self.kernel.extents[axis] for axis in op["axes"]}
        for _ in w.loops(extents, total, scalar_type(element)):
            total[0] = joined(op, Scalar(w, total[0], element), *self.evaluate(op.operands)).text
        return total

    def control_flow(self, op: Op) -> list[str]:
        w, (body, *_), count = self.w, op.regions, len(op.results)
        passed = len(self.state) * stores_in(op)
        types = [scalar_type(x.tensor.element) for x in op.results]
        types += map(tensor_type, self.types[:passed])
        initial = [""] * count if op.name == flow.IF else map(self.value, flow.initial_of(op))
        state = [*map(str, initial), *self.state[:passed]]

        def through(ops: Sequence[Op]) -> list[str]:
            self.state[:passed] = state[count:]
            self.in_order(ops[:-1])
            return [*map(str, self.evaluate(ops[-1].operands)), *self.state[:passed]]

        if op.name == flow.IF:
            for taken in w.branch(self.value(op.operands[0]).text, state, types):
                state[:] = through(op.regions[not taken].ops)
        elif op.name == flow.WHILE:
            middle = next(at + 1 for at, x in enumerate(body.ops) if x.name == flow.CONDITION)
            for index, go_on in w.repeat(state, types):
                self.begin_step(op, index, state)
                again, *state[count:] = through(body.ops[:middle])
                for taken in w.branch(again, state, types):
                    state[:] = through(body.ops[middle:]) if taken else state
                go_on(again)
        else:
            steps = w.index(op["steps"]) if op.name == flow.REPEAT else self.count_of(op)
            for index in w.loop(steps, state, types):
                self.begin_step(op, index, state)
                state[:] = through(body.ops)
        self.state[:passed] = state[count:]
        return state[:count]

    def count_of(self, loop: Op) -> str:
        return self.w.value(f"arith.index_cast {self.value(loop.operands[0])} : i64 to index")

    def begin_step(self, loop: Op, index: str, state: Sequence[str]) -> None:
        self.give(flow.carried_by(loop), state)
        if loop.name == flow.FOR:
            number = self.w.value(f"arith.index_cast {index} : index to {scalar_type(I64)}")
            self.give(loop.regions[0].arguments[:1], [number])
        elif loop["index"] is not None:
            self.w.known[loop["index"]] = index


def kernel_results(w: Writer, op: Op, operands: Sequence[str]) -> list[str]:
    has_steps = any(inner.regions or inner.name == STORE for inner in op.regions[0].ops)
    return (PointWriter if has_steps else KernelWriter)(w, op, operands).results()
