"""A graph as one function in upstream MLIR's dialects. It needs no MLIR installed.

The graph is decomposed and fused as for any target, but not rewritten, laid out or split: those
choices are left to the tool that takes it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensmith.backends.executable import signature_of
from tensmith.fuse.fusion import fuse
from tensmith.graph.decompose.expansion import Stage, expand
from tensmith.graph.decompose.index_checks import with_safe_indices
from tensmith.graph.simplify.canonicalize import canonicalize
from tensmith.graph.simplify.hoist_invariants import hoist_invariants
from tensmith.graph.simplify.redundancy import cse, dce
from tensmith.lower.splitting import split_kernels
from tensmith.options import Options
from tensmith.passes.manager import Step, define_pass, run_pipeline
from tensmith.pipeline import FRONT
from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops import definition_of, flow
from tensmith_dialect.ops.structure import stated_condition
from tensmith_dialect.signature import Signature, observed_name
from tensmith_dialect.text.literals import print_dense, print_string
from tensmith_dialect.types import TensorType

from .points import kernel_results
from .writer import Writer, listed, tensor_type


@define_pass("spell-out")
def _spell_out(module: Module, options: Options) -> Module:
    return with_safe_indices(expand(module, [*Stage], target=None))


_STEPS = (canonicalize, cse, dce, _spell_out, hoist_invariants, fuse, split_kernels)
# So that the text is the same on every machine.
_PLAIN_TARGET = "cortex-a72"


@dataclass(frozen=True)
class Export:
    """@main takes the signature's inputs, and then the parameters."""

    text: str
    signature: Signature
    parameters: Sequence[tuple[str, TensorType]]


def export(module: Module, options: Options) -> Export:
    options = replace(options, machine=_PLAIN_TARGET)
    entry = run_pipeline(module, (*FRONT, *map(Step, _STEPS)), options).entry
    signature, w = signature_of(entry), Writer()
    reads = {
        x.result: (x["name"], x.result.tensor) for x in entry.ops if x.name == "graph.parameter"
    }
    parameters = [*dict.fromkeys(reads.values())]  # two branches may each read the same one
    inputs = [(input.name, input.type) for input in signature.inputs]
    places = {parameter: at for at, parameter in enumerate(parameters, len(inputs))}
    tensors = {x: f"%arg{at}" for at, x in enumerate(entry.arguments)}
    tensors |= {x: f"%arg{places[parameter]}" for x, parameter in reads.items()}
    arguments = (
        f"%arg{at}: {tensor_type(type)} {{graph.name = {print_string(name)}}}"
        for at, (name, type) in enumerate([*inputs, *parameters])
    )
    types = listed(tensor_type(result.tensor) for result in entry.results)
    with w.region(f"func.func @main({listed(arguments)}) -> ({types})"):
        _bind_sizes(w, signature)
        _Body(w, tensors, flow.late_requirements(entry)).write(entry.body.ops[:-1])
        w.line(f"return {listed(map(tensors.get, entry.results))} : {types}" if types else "return")
    text = "\n".join(["module {", *w.lines, "}", ""])
    return Export(text, signature, parameters)


def _as_index(w: Writer, tensor: str) -> str:
    number = w.value(f"tensor.extract {tensor}[] : tensor<i64>")
    return f"arith.index_cast {number} : i64 to index"


def _bind_sizes(w: Writer, signature: Signature) -> None:
    for at, axis in signature.observed:
        type = signature.inputs[at].type
        if axis is None:
            text = _as_index(w, f"%arg{at}")
        elif isinstance(size := type.stored.shape[axis], int):
            text = f"arith.constant {size} : index"
        else:
            text = f"tensor.dim %arg{at}, {w.index(axis)} : {tensor_type(type)}"
        w.known[observed_name(at, axis)] = w.value(text)
    w.known |= {name: w.index(size) for name, size in signature.derivations.items()}
    for check in signature.checks:
        _check(w, check)


def _check(w: Writer, condition: Condition) -> None:
    w.check(w.holds(condition.slacks), condition.reason)


@dataclass(frozen=True)
class _Body:
    w: Writer
    tensors: dict[Value, str]
    late: set[Op]  # the conditions that are checked where they stand

    def passed(self, op: Op, values: Sequence[Value]) -> list[str]:
        """With the types of a loop's or a branch's results, in which fewer sizes may be fixed."""
        texts = []
        for value, result in zip(values, op.results, strict=True):
            text = self.tensors[value]
            have, want = tensor_type(value.tensor), tensor_type(result.tensor)
            if have != want:
                text = self.w.value(f"tensor.cast {text} : {have} to {want}")
            texts.append(text)
        return texts

    def take(self, op: Op, values: Sequence[Value], texts: Sequence[str]) -> None:
        """Gives the values their names, and with those the sizes that `op` binds."""
        self.tensors.update(zip(values, texts, strict=True))
        for value in reversed(values):
            for axis, name in reversed([*enumerate(map(sizes.as_atom, value.tensor.shape))]):
                if name is not None and name in op["binds"]:
                    where = f"{self.tensors[value]}, {self.w.index(axis)}"
                    self.w.known[name] = self.w.value(
                        f"tensor.dim {where} : {tensor_type(value.tensor)}"
                    )

    def flag(self, op: Op) -> str:
        return self.w.value(f"tensor.extract {self.tensors[op.operands[0]]}[] : tensor<i1>")

    def region(self, op: Op, ops: Sequence[Op]) -> list[str]:
        self.write(ops[:-1])
        return self.passed(op, ops[-1].operands)

    def control_flow(self, op: Op) -> None:
        w, ops, types = self.w, op.regions[0].ops, [tensor_type(x.tensor) for x in op.results]
        state = [] if op.name == flow.IF else self.passed(op, op.operands)
        if op.name == flow.IF:
            for taken in w.branch(self.flag(op), state, types):
                state[:] = self.region(op, op.regions[not taken].ops)
        elif op.name == flow.REPEAT:
            for index in w.loop(w.index(op["steps"]), state, types):
                w.known[op["index"]] = index
                self.take(op, flow.carried_by(op), state)
                state[:] = self.region(op, ops)
        else:
            middle = next(at for at, inner in enumerate(ops) if inner.name == flow.CONDITION)
            for index, go_on in w.repeat(state, types):
                w.known[op["index"]] = index
                self.take(op, flow.carried_by(op), state)
                self.write(ops[:middle])
                for taken in w.branch(again := self.flag(ops[middle]), state, types):
                    state[:] = self.region(op, ops[middle + 1 :]) if taken else state
                go_on(again)
        self.take(op, op.results, state)

    def write(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.op(op)

    def op(self, op: Op) -> None:
        w, tensors = self.w, self.tensors
        if op.is_control_flow:
            self.control_flow(op)
        elif op in self.late:
            _check(w, stated_condition(op.attributes))
        elif op.name == flow.FAIL:
            _check(w, Condition(0, "ge", 1, op["reason"]))
        elif op.name == flow.BIND:
            w.known[op["name"]] = w.value(_as_index(w, tensors[op.operands[0]]))
            if op["clamp"]:
                w.known[op["name"]] = w.index(sizes.maximum(sizes.symbol(op["name"]), 0))
            else:
                _check(w, flow.size_condition(op))
        elif op.name == "kernel.compute":
            results = kernel_results(w, op, [tensors[operand] for operand in op.operands])
            tensors.update(zip(op.results, results, strict=True))
        elif op.name == "graph.constant":
            literal = f"{print_dense(op['value'])} : {tensor_type(op.result.tensor)}"
            tensors[op.result] = w.value(f"arith.constant {literal}")
        elif definition_of(op.name).form != "structure":
            raise CompileError(f"{op.name} has no form in MLIR", op.location)
