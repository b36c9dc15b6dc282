"""Legalizes one kernel, op by op. A kernel that is legal already comes out with the same ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I32, I64, DType, element_in, lanes_in

from .accesses import Accesses
from .expansions import expanded
from .indices import Indices
from .masks import Masks
from .scopes import Placed, Scopes


@dataclass(frozen=True)
class Legality:
    """What a back end's renderer can print, and what its code generator needs."""

    # Whether a `loop.dot`, or a conversion of f16 or bf16, is an instruction.
    is_native: Callable[[Op], bool]
    index: DType = I64
    # Every buffer starts at a multiple of this, and only aligned vectors are accessed at once.
    aligned_bytes: int = 0
    # Where each `loop.alloc` lies in the task's scratch, if the runtime provides that.
    scratch: Callable[[Function], Mapping[Op, Size]] = lambda function: {}
    # A subclass works around the code generator's faults.
    masks: type[Masks] = Masks
    accesses: type[Accesses] = Accesses


def legalized(function: Function, legality: Legality) -> Function:
    return function.with_ops(_Legalizer(function, legality).ops())


class _Legalizer:
    def __init__(self, function: Function, legality: Legality) -> None:
        self.function, self.is_native = function, legality.is_native
        self.offsets = legality.scratch(function)
        self.renamed: dict[Value, Value] = {}
        self.scopes = Scopes()
        self.indices = Indices(self.scopes, legality.index)
        self.masks = legality.masks(self.indices)
        self.accesses = legality.accesses(
            function, self.masks, self.renamed, legality.aligned_bytes
        )

    def ops(self) -> list[Op]:
        attributes, indices = self.function.attributes, self.indices
        threads = [THREAD] * ("loop.threads" in attributes)
        for name in (*attributes.get("loop.sizes", ()), TASK, *threads):
            indices.names[name] = Placed(
                self.scopes.add("loop.size", (), indices.type, name=name).result
            )
        for op, offset in self.offsets.items():
            made = self.scopes.add(op.name, [indices.value(offset).value], op.result.type)
            self.renamed[op.result] = made.result
        self.block(self.function.body)
        return [*self.scopes.blocks[0], self.function.body.ops[-1]]

    def block(self, block: Block) -> Sequence[Value]:
        """Adds a block's ops, and gives what its terminator yields."""
        renamed = self.renamed
        for op in block.ops[:-1]:
            self.scopes.location = op.location
            try:
                results = self.op(op, [renamed.get(x, x) for x in op.operands])
            except CompileError as error:
                if error.location is not None:
                    raise
                raise CompileError(f"{op.name}: {error.message}", op.location) from None
            renamed.update(zip(op.results, results, strict=True))
        return [renamed.get(x, x) for x in block.ops[-1].operands]

    def op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        scopes, indices, attributes = self.scopes, self.indices, op.attributes
        match op.name:
            case "loop.load":
                return self.accesses.load(op)
            case "loop.store":
                self.accesses.store(op, operands[1])
                return ()
            case "loop.splat":
                scalar = Placed(operands[0], scopes.depth)
                return [indices.spread(scalar, lanes_in(op.result.type)).value]
            case "loop.index":
                type = op.result.type
                return [indices.in_lanes(op["of"], element_in(type), lanes_in(type)).value]
            case "loop.holds":
                return [self.masks.of(op["where"], lanes_in(op.result.type))]
            case "loop.let":
                named = Placed(operands[0], scopes.depth, lanes_in(operands[0].type))
                indices.names[op["name"]] = indices.cast(named, indices.type)
                return ()
            case "loop.alloc" if op in self.offsets:
                return [self.renamed[op.result]]
            case "loop.alloc" | "loop.table" | "loop.view":
                buffer = Op(op.name, operands, attributes, [op.result.type], (), op.location)
                return [scopes.at_entry(buffer)]
            case "loop.prefetch" | "loop.load_matrices":
                operands = [self.accesses.address(op.operands[0], op["at"])]
                attributes = {**attributes, "at": 0}
            case "loop.copy":
                return self.copy(op)
            case "loop.if":
                return scopes.branch(operands[0], *(partial(self.block, x) for x in op.regions))
            case "loop.for" | "loop.repeat" | "loop.range":
                return self.loop(op, operands)
            case "loop.convert" | "loop.dot" | "loop.dot_pairs":
                if result := expanded(scopes, op, operands, self.is_native):
                    return [result]
        kept = Op(op.name, operands, attributes, [x.type for x in op.results], (), op.location)
        scopes.blocks[-1].append(kept)
        return kept.results

    def loop(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        scopes, indices, (body,) = self.scopes, self.indices, op.regions
        name, attributes, arguments = op.name, op.attributes, body.arguments
        if name == "loop.for":
            operands = [*(indices.value(op[end]).value for end in ("start", "stop")), *operands]
            counter = Value(indices.type, op["index"].removeprefix("$"))
            indices.names[op["index"]] = Placed(counter, scopes.depth + 1)
            name, attributes, arguments = "loop.range", {"step": op["step"]}, [counter, *arguments]
        region = scopes.region(arguments, partial(self.block, body), is_branch=False)
        made = Op(name, operands, attributes, [x.type for x in op.results], [region], op.location)
        scopes.blocks[-1].append(made)
        return made.results

    def copy(self, op: Op) -> Sequence[Value]:
        scopes, address, (source, target) = self.scopes, self.accesses.address, op.operands
        size = element_in(source.type).bytes
        count = sizes.minimum(sizes.maximum(op["count"], 0), VECTOR_BYTES // size)
        length = self.indices.in_lanes(count * size, I32, 1).value
        if op["where"]:
            choice = self.masks.of(op["where"], 1), length, scopes.constant(0, I32)
            length = scopes.add("loop.select", choice, I32).result
        to = address(target, op["at"])
        return scopes.add("loop.copy_bytes", (address(source, op["origin"]), to, length)).results
