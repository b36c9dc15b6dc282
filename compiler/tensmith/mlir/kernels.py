"""A kernel's index space as `linalg.generic` ops: one for each reduction, and one for each result.

A read whose indices are plain axes becomes an operand with an indexing map, so that MLIR sees a
matmul or a transpose as such. Any other read is a `tensor.extract`. What has an order, or writes
elsewhere than at its own axes, is an `scf.for`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tensmith.analysis.kernel import Kernel
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.elementwise.pointwise import out_of_range
from tensmith_dialect.ops.kernel import OVER_AXES, overwritten
from tensmith_dialect.ops.reductions.reduction import JOINS, identity
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I1, I64, DType, TensorType

from .scalars import Scalar, apply, m
from .writer import Writer, listed, scalar_type, tensor_type

_INDEXED = ("kernel.read", "kernel.element", "kernel.index", "kernel.holds", *OVER_AXES)
_Scalars = dict[Value, Scalar]


class KernelWriter:
    def __init__(self, w: Writer, op: Op, operands: Sequence[str]) -> None:
        self.w, self.kernel, self.operands = w, Kernel.of(op), operands
        # For each scalar that is an element of a tensor: that tensor, its type, and the index.
        self.elements: dict[Value, tuple[str, TensorType, Shape]] = {}
        self.tensors = dict(zip(self.kernel.inputs, operands, strict=True))

    def results(self) -> list[str]:
        kernel = self.kernel
        for op in kernel.ops:
            if op.name in ("kernel.read", "kernel.element"):
                (source,) = op.operands
                self.elements[op.result] = self.tensors[source], source.tensor.stored, op["at"]
            elif op.name == "kernel.tabulate":
                self.tensors[op.result] = self.table(op["axes"], op.operands[0])
            elif op.name == "routine.scatter":
                self.tensors[op.result] = self.scatter(op)
            elif op.name in ("kernel.reduce", "kernel.contract", "kernel.scan"):
                axes = [axis for axis in kernel.extents if axis in kernel.depends[op]]
                tensor = self.scan(op, axes) if op.name == "kernel.scan" else self.reduce(op, axes)
                self.elements[op.result] = tensor, self.type_over(axes, op.result), _symbols(axes)
            elif op is kernel.routine or op in kernel.sums:
                raise CompileError(f"{op.name} has no form in MLIR", op.location)
        return list(map(self.stored, kernel.writes, kernel.op.results))

    def type_over(self, axes: Sequence[str], value: Value) -> TensorType:
        return TensorType(tuple(self.kernel.extents[axis] for axis in axes), value.tensor.element)

    def plain_axes(self, at: Shape, shape: Shape) -> list[str] | None:
        """For each index its axis, or "" for the 0 of a size of 1, if it is one of these."""
        axes = [sizes.as_atom(index) or "" for index in at]
        extents = (
            1 if x == 0 else self.kernel.extents.get(a) for x, a in zip(at, axes, strict=True)
        )
        return axes if tuple(extents) == shape else None

    # Whole tensors

    def generic(
        self,
        axes: Sequence[str],
        output: tuple[str, TensorType, Sequence[str]],
        values: Sequence[Value],
        combine: Callable[..., Scalar],
    ) -> str:
        """At each point of `axes`, the output's element becomes combine(itself, *values)."""
        w, kernel, result = self.w, self.kernel, self.w.fresh()
        needed = {x for value in values for op in kernel.cone(value) for x in op.operands}
        needed.update(values)
        inputs: dict[Value | str, tuple[str, TensorType, Sequence[str]]] = {}
        for value, (tensor, type, at) in self.elements.items():
            is_whole = value.op is not None and not value.op.attributes.get("where")
            own = self.plain_axes(at, type.shape)
            if is_whole and own is not None and value in needed:
                inputs[value] = tensor, type, own
        # A loop takes its extent from an operand.
        for axis in axes:
            if all(axis not in own for _, _, own in (*inputs.values(), output)):
                type = TensorType((kernel.extents[axis],), I1)
                inputs[axis] = w.empty(type), type, [axis]
        operands, names = [*inputs.values(), output], {a: f"d{at}" for at, a in enumerate(axes)}
        maps = (
            f"affine_map<({listed(names.values())}) -> ({listed(names.get(a, 0) for a in own)})>"
            for _, _, own in operands
        )
        kinds = ('"parallel"' if axis in output[2] else '"reduction"' for axis in axes)
        tensors, types = [x[0] for x in inputs.values()], [tensor_type(x[1]) for x in operands]
        head = (
            f"{result} = linalg.generic {{indexing_maps = [{listed(maps)}], "
            f"iterator_types = [{listed(kinds)}]}} "
            + f"ins({listed(tensors)} : {listed(types[:-1])}) " * bool(inputs)
            + f"outs({output[0]} : {types[-1]})"
        )
        with w.region(head, f"-> {types[-1]}"):
            arguments = [Scalar(w, w.fresh(), type.element) for _, type, _ in operands]
            w.line(f"^bb0({listed(f'{x}: {scalar_type(x.element)}' for x in arguments)}):")
            given = {k: x for k, x in zip(inputs, arguments, strict=False) if isinstance(k, Value)}
            if any(x.op and x.op.name in _INDEXED for x in needed - given.keys()):
                w.known |= {a: w.value(f"linalg.index {at} : index") for at, a in enumerate(axes)}
            element = combine(arguments[-1], *(self.scalar(value, given) for value in values))
            w.line(f"linalg.yield {element} : {scalar_type(element.element)}")
        return result

    def table(self, axes: Sequence[str], value: Value) -> str:
        type = self.type_over(axes, value)
        return self.generic(axes, (self.w.empty(type), type, axes), [value], lambda _, x: x)

    def reduce(self, op: Op, kept: Sequence[str]) -> str:
        w, type = self.w, self.type_over(kept, op.result)
        kind: str = op.attributes.get("kind", "sum")
        start, spelled = w.constant(identity(kind, type.element), type.element), tensor_type(type)
        filled = w.value(
            f"linalg.fill ins({start} : {scalar_type(type.element)}) "
            f"outs({w.empty(type)} : {spelled}) -> {spelled}"
        )
        join = partial(joined, op)
        return self.generic([*kept, *op["axes"]], (filled, type, kept), op.operands, join)

    def scan(self, op: Op, axes: Sequence[str]) -> str:
        w, (axis,), type = self.w, op["axes"], self.type_over(axes, op.result)
        length, element, step = self.kernel.extents[axis], type.element, sizes.symbol("$step")
        start = Scalar(w, w.constant(identity(op["kind"], element), element), element)
        rows = {row: self.kernel.extents[row] for row in axes if row != axis}
        result = [w.empty(type)]
        for _ in w.loops(rows, result, tensor_type(type)):
            state = [result[0], start.text]
            for _ in w.loops({"$step": length}, state, tensor_type(type), scalar_type(element)):
                w.known[axis] = w.index(length - 1 - step if op["reverse"] else step)
                before = Scalar(w, state[1], element)
                if op["restart"]:
                    is_first = Scalar(w, w.holds([-(step % op["block"])]), I1)
                    before = m.select(is_first, start, before)
                join = JOINS.get(op["kind"], op["kind"])
                after = apply(join, before, self.scalar(op.operands[0], {}))
                written = before if op["exclusive"] else after
                state[:] = self.insert(written, state[0], type, _symbols(axes)), after.text
            result[0] = state[0]
        return result[0]

    def scatter(self, op: Op) -> str:
        w, (x, index, updates) = self.w, op.operands
        (batches, count, width), type = updates.tensor.shape, x.tensor
        b, e, c, row = _symbols(["$batch", "$update", "$column", "$row"])
        result = [self.tensors[x]]
        for _ in w.loops({"$batch": batches, "$update": count}, result, tensor_type(type)):
            at = (0 if index.tensor.shape[0] == 1 else b, e)
            position = self.extract(self.tensors[index], index.tensor, at)
            self.let("$row", self.checked(position, op["rows"], 1))
            for _ in w.loops({"$column": width}, result, tensor_type(type)):
                target = sizes.delinearize((b * op["rows"] + row) * width + c, type.shape)
                new = self.extract(self.tensors[updates], updates.tensor, (b, e, c))
                if op["kind"] != "replace":
                    new = apply(op["kind"], self.extract(result[0], type, target), new)
                result[0] = self.insert(new, result[0], type, target)
        return result[0]

    def stored(self, write: Op, result: Value) -> str:
        w, kernel, type, (value,) = self.w, self.kernel, result.tensor, write.operands
        tensor, source, at = self.elements.get(value, ("", None, None))
        own = self.plain_axes(write["at"], type.shape)
        into = overwritten(kernel.op.attributes).get(kernel.touched[write])
        if value.op and value.op.name != "kernel.read" and (source, at) == (type, write["at"]):
            return tensor
        if own is not None and into is None:
            output = w.empty(type), type, own
            return self.generic([axis for axis in own if axis], output, [value], lambda _, x: x)
        written = [w.empty(type) if into is None else self.operands[into]]
        extents = {axis: n for axis, n in kernel.extents.items() if axis in kernel.depends[write]}
        for _ in w.loops(extents, written, tensor_type(type)):
            scalars: _Scalars = {}
            for let in kernel.positions_in(write):
                self.let(let["name"], self.scalar(let.operands[0], scalars))
            written[0] = self.insert(self.scalar(value, scalars), written[0], type, write["at"])
        return written[0]

    # Scalars

    def extract(self, tensor: str, type: TensorType, at: Shape) -> Scalar:
        text = f"tensor.extract {tensor}[{self.w.indices(at)}] : {tensor_type(type)}"
        return Scalar(self.w, self.w.value(text), type.element)

    def insert(self, x: Scalar, tensor: str, type: TensorType, at: Shape) -> str:
        place = f"{tensor}[{self.w.indices(at)}] : {tensor_type(type)}"
        return self.w.value(f"tensor.insert {x} into {place}")

    def let(self, name: str, index: Scalar) -> None:
        self.w.known[name] = self.w.value(f"arith.index_cast {index} : i64 to index")

    def size(self, size: Size) -> Scalar:
        text = f"arith.index_cast {self.w.index(size)} : index to i64"
        return Scalar(self.w, self.w.value(text), I64)

    def checked(self, index: Scalar, size: Size, span: Size) -> Scalar:
        wide = m.cast(index, to=I64)
        if index.element.kind == "signed":
            wide = m.select(wide < 0, wide + self.size(size), wide)
        inside = (wide >= 0) & (wide <= self.size(size - span))
        self.w.check(inside.text, f"an index {out_of_range(size, span)}")
        return wide

    def scalar(self, value: Value, known: _Scalars) -> Scalar:
        def operand(x: Value) -> Scalar:
            if x not in known:
                known[x] = self.extract(*self.elements[x])
            return known[x]

        for op in self.kernel.cone(value, known):
            if op.name == "kernel.let":
                self.let(op["name"], operand(op.operands[0]))
            elif op.name == "kernel.read":
                known[op.result] = self.read(op, op.result.tensor.element)
            else:
                known[op.result] = self.compute(op, list(map(operand, op.operands)))
        return operand(value)

    def read(self, op: Op, element: DType) -> Scalar:
        if not op["where"]:
            return self.extract(*self.elements[op.result])
        w, type, result = self.w, scalar_type(element), self.w.fresh()
        zero = w.constant(0, element)
        otherwise = f"else {{ scf.yield {zero} : {type} }}"
        with w.region(f"{result} = scf.if {w.holds(op['where'])} -> ({type})", otherwise):
            w.line(f"scf.yield {self.extract(*self.elements[op.result])} : {type}")
        return Scalar(w, result, element)

    def compute(self, op: Op, operands: Sequence[Scalar]) -> Scalar:
        w, element = self.w, op.result.tensor.element
        match op.name:
            case "graph.constant":
                return Scalar(w, w.constant(op["value"], element), element)
            case "kernel.index":
                return self.size(op["of"])
            case "kernel.holds":
                return Scalar(w, w.holds(op["where"]), I1)
            case "graph.check_index":
                return self.checked(operands[0], op["size"], op["span"])
        return apply(op.name.removeprefix("graph."), *operands, **op.meaning)


def joined(op: Op, total: Scalar, x: Scalar, *factor: Scalar) -> Scalar:
    """One step of a reduction or a contraction."""
    kind: str = op.attributes.get("kind", "sum")
    return apply(JOINS.get(kind, kind), total, x * factor[0] if factor else x)


def _symbols(axes: Sequence[str]) -> Shape:
    return tuple(map(sizes.symbol, axes))
