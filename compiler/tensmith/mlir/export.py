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
from tensmith.options import Options
from tensmith.passes.manager import Step, define_pass, run_pipeline
from tensmith.pipeline import FRONT
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.flow import FOR
from tensmith_dialect.signature import Signature, observed_name
from tensmith_dialect.text.literals import print_dense, print_string
from tensmith_dialect.types import TensorType

from .kernels import KernelWriter
from .writer import Writer, listed, tensor_type


@define_pass("spell-out")
def _spell_out(module: Module, options: Options) -> Module:
    return with_safe_indices(expand(module, [*Stage], target=None))


_STEPS = (canonicalize, cse, dce, _spell_out, hoist_invariants, fuse)
# So that the text is the same on every machine.
_PLAIN_TARGET = "cortex-a72"


@dataclass(frozen=True)
class Export:
    """@main takes the signature's inputs, and then the parameters."""

    text: str
    signature: Signature
    parameters: dict[str, TensorType]


def export(module: Module, options: Options) -> Export:
    options = replace(options, machine=_PLAIN_TARGET)
    entry = run_pipeline(module, (*FRONT, *map(Step, _STEPS)), options).entry
    signature, w = signature_of(entry), Writer()
    reads = [op for op in entry.ops if op.name == "graph.parameter"]
    names = [port.name for port in entry.inputs] + [op["name"] for op in reads]
    tensors = {
        x: f"%arg{at}" for at, x in enumerate([*entry.arguments, *(x.result for x in reads)])
    }
    arguments = (
        f"{text}: {tensor_type(x.tensor)} {{graph.name = {print_string(name)}}}"
        for name, (x, text) in zip(names, tensors.items(), strict=True)
    )
    types = listed(tensor_type(result.tensor) for result in entry.results)
    with w.region(f"func.func @main({listed(arguments)}) -> ({types})"):
        _bind_sizes(w, signature)
        _write(w, entry.body.ops[:-1], tensors)
        w.line(f"return {listed(map(tensors.get, entry.results))} : {types}" if types else "return")
    text = "\n".join(["module {", *w.lines, "}", ""])
    return Export(text, signature, {op["name"]: op.result.tensor for op in reads})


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
        gap = check.left - check.right
        w.check(w.holds([gap, -gap] if check.relation == "eq" else [gap]), check.reason)


def _write(w: Writer, ops: Sequence[Op], tensors: dict[Value, str]) -> None:
    for op in ops:
        if op.name == FOR:
            (count, *carried), (body,) = (tensors[operand] for operand in op.operands), op.regions
            types = [tensor_type(result.tensor) for result in op.results]
            for _ in w.loop(w.value(_as_index(w, count)), carried, types):
                tensors.update(zip(body.arguments[1:], carried, strict=True))
                _write(w, body.ops, tensors)
                carried[:] = [tensors[operand] for operand in body.ops[-1].operands]
            tensors.update(zip(op.results, carried, strict=True))
        elif op.name == "kernel.compute":
            results = KernelWriter(w, op, [tensors[operand] for operand in op.operands]).results()
            tensors.update(zip(op.results, results, strict=True))
        elif op.name == "graph.constant":
            literal = f"{print_dense(op['value'])} : {tensor_type(op.result.tensor)}"
            tensors[op.result] = w.value(f"arith.constant {literal}")
        elif definition_of(op.name).form != "structure":
            raise CompileError(f"{op.name} has no form in MLIR", op.location)
