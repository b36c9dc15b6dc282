"""Checks a module: the scope of values and sizes, each op's rule, and where each op may stand."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from . import sizes
from .attributes import Symbol, sizes_in
from .builder import infer, is_inferred, site_of
from .errors import CompileError, Location, did_you_mean
from .ir import Block, Function, Module, Op, Value
from .kernels.normal_form import belongs_in_kernel
from .kernels.verifier import verify_kernel
from .ops.flow import CONDITION, YIELD, names_bound_by, names_inside
from .ops.kernel import OVER_AXES
from .ops.loop import FAULT, LANE, TASK, THREAD, WORKERS, passed_to
from .signature import Signature
from .text.size_syntax import is_size_name
from .types import I64, UI64, BufferType, TensorType, VectorType, size_names

_TERMINATORS = ("func.return", "loop.yield", YIELD)


def verify(module: Module, known_good: Collection[Function] = (), afresh: bool = True) -> None:
    """Skips a function that is known to be good, if all that it calls is too.

    `afresh` if the ops may have been changed in place, so that what they remember does not count.
    """
    if afresh:
        for op in (op for function in module.functions.values() for op in function.body.walk()):
            op.conditions = op.size_names = None
    trusted = {name for name, function in module.functions.items() if function in known_good}
    for name, function in module.functions.items():
        if name != function.name:
            raise CompileError(f"@{function.name} is listed as @{name}", function.location)
        if name not in trusted or not (function.is_kernel or trusted >= _callees(function)):
            verify_function(function, module.functions)


def _callees(function: Function) -> set[str]:
    values = (value for op in function.body.walk() for value in op.attributes.values())
    return {value for value in values if isinstance(value, Symbol)}


def verify_function(function: Function, functions: Mapping[str, Function]) -> None:
    place = "loop" if function.is_kernel else "graph"
    _verify_block(function.body, place, set(), verify_signature(function), functions)


def verify_signature(function: Function) -> set[str]:
    """Gives the sizes that its body starts with."""
    try:
        return _kernel_names(function) if function.is_kernel else _graph_names(function)
    except CompileError as error:
        raise CompileError(f"@{function.name}: {error.message}", function.location) from None


def _check_shape_of(function: Function) -> None:
    if not function.body.ops or function.body.ops[-1].name != "func.return":
        raise CompileError("it must end in a return")
    sides = (function.inputs, function.arguments), (function.outputs, function.results)
    for ports, values in sides:
        names = [port.name for port in ports]
        if len(names) != len(values):
            raise CompileError("its arguments or results are not all named")
        if len(set(names)) != len(names):
            raise CompileError(f"the name '{max(names, key=names.count)}' is used twice")


def _graph_names(function: Function) -> set[str]:
    _check_shape_of(function)
    if any(isinstance(argument.type, BufferType) for argument in function.arguments):
        raise CompileError("a function on buffers is a kernel, and needs the attribute loop.tasks")
    if not all(isinstance(v.type, TensorType) for v in (*function.arguments, *function.results)):
        raise CompileError("its arguments and results must be tensors")
    for port, argument in zip(function.inputs, function.arguments, strict=True):
        if port.size is not None and argument.type != TensorType((), I64):
            raise CompileError(f"'{port.name}' binds a size, so it must be a tensor<i64>")
        if port.seed and (argument.type != TensorType((), UI64) or port.donate is not None):
            raise CompileError(f"'{port.name}' is a seed, so it must be an undonated tensor<ui64>")
    return set(Signature.of(function).derivations)


def _kernel_names(function: Function) -> set[str]:
    _check_shape_of(function)
    buffers = [argument.type for argument in function.arguments]
    are_global = all(isinstance(b, BufferType) and b.space == "global" for b in buffers)
    if function.results or not are_global:
        raise CompileError("a kernel takes global buffers and returns nothing")
    names = set(function.attributes.get("loop.sizes", ()))
    # The host evaluates the attributes, and also knows what the derived sizes are made of.
    outside = sizes.names_of(function.attributes.get("loop.derived", {}).values())
    stated = sizes.names_of(sizes_in(dict(function.attributes))) - outside
    used = stated.union(*map(size_names, buffers))
    _check_names(used, names, "loop", function.location)
    return names | {TASK} | ({THREAD} if "loop.threads" in function.attributes else set())


def _check_names(used: frozenset[str], names: set[str], place: str, at: Location | None) -> None:
    if unknown := used - names:
        name = min(unknown)
        raise CompileError(f"the size {name} {_lack(name, place)}{did_you_mean(name, names)}", at)


def _lack(name: str, place: str) -> str:
    """Why a name is not known."""
    if place != "loop":
        return "is not in scope" if name.startswith("$") else "does not follow from the arguments"
    if name == LANE:
        return "is not in scope: only an op on vectors has lanes"
    if name == THREAD:
        return "is not in scope: only a kernel with loop.threads has threads"
    return "is not in scope" if name.startswith("$") else "is not listed in loop.sizes"


def _belongs(op: Op, place: str) -> bool:
    dialect = op.name.partition(".")[0]
    host = op.name in ("kernel.compute", "loop.launch")
    if place == "graph":
        is_whole = host or dialect in ("graph", "routine", "foreign", "func", "flow")
        return is_whole and op.name not in (YIELD, CONDITION)
    if place == "region":
        is_whole = host or dialect in ("graph", "routine", "foreign", "func")
        return is_whole and op.name != "func.return"
    if place == "loop":
        return op.name == "func.return" or (dialect == "loop" and not host)
    return belongs_in_kernel(op)


def _verify_block(
    block: Block,
    place: str,
    visible: set[Value],
    names: set[str],
    functions: Mapping[str, Function],
) -> None:
    """`visible` grows with the block's values, and is as it was afterwards."""
    names = set(names)
    visible.update(block.arguments)
    for op in block.ops:
        if not visible.issuperset(op.operands):
            raise CompileError(f"{op.name}: an operand is not defined before its use", op.location)
        if not visible.isdisjoint(op.results):
            raise CompileError(f"{op.name}: its results are defined twice", op.location)
        if not is_inferred(op):
            types = infer(op.name, site := site_of(op, functions), op.location)
            if types != [result.type for result in op.results]:
                raise CompileError(f"{op.name}: its results should be {types}", op.location)
            op.conditions = tuple(site.conditions)
        if not _belongs(op, place) or (op.name in _TERMINATORS and op is not block.ops[-1]):
            raise CompileError(f"{op.name} cannot stand here", op.location)
        _verify_names(op, names, place, functions)
        for region in op.regions:
            if op.name == "kernel.compute":
                _verify_block(region, "kernel", set(), names | set(op["axes"]), functions)
                verify_kernel(op, functions)
            else:
                index = {op["index"]} if op.name == "loop.for" else set(names_inside(op))
                inside = "region" if place == "graph" else place
                _verify_block(region, inside, visible, names | index, functions)
        if op.name in ("kernel.let", "loop.let"):
            names.add(op["name"])
        names.update(names_bound_by(op))
        visible.update(op.results)
    visible.difference_update(block.arguments, *(op.results for op in block.ops))


def size_names_in(op: Op) -> frozenset[str]:
    """The names in an op's own attributes and result types."""
    if op.size_names is None:
        used = sizes.names_of(sizes_in(tuple(op.attributes.values())))
        for result in op.results:
            used = used | size_names(result.type) if used else size_names(result.type)
        op.size_names = sizes.shared(used)
    return op.size_names


def _verify_new_sizes(op: Op, new: Sequence[str], names: set[str], place: str) -> None:
    for name in new:
        if not is_size_name(name.removeprefix("$") if place == "kernel" else name):
            raise CompileError(f"{op.name}: '{name}' cannot be a size's name", op.location)
        if name in names:
            raise CompileError(f"{op.name}: the size {name} is bound already", op.location)


def _verify_names(op: Op, names: set[str], place: str, functions: Mapping[str, Function]) -> None:
    used = size_names_in(op)
    if LANE in used and not op.regions:
        on_vectors = any(isinstance(v.type, VectorType) for v in (*op.operands, *op.results))
        used -= {LANE} if on_vectors else set()
    bound: Collection[str] = ()
    match op.name:
        case name if name in OVER_AXES:
            used |= set(op["axes"])
        case "loop.launch":
            kernel = functions[op["kernel"]]
            derived = kernel.attributes.get("loop.derived", {}).values()
            used |= sizes.names_of((*passed_to(kernel), *derived)) - {WORKERS, FAULT}
        case "loop.size":
            used |= {op["name"]}
        case "kernel.compute":
            bound = op["axes"]
        case "loop.for":
            bound = [op["index"]]
        case "kernel.let" | "loop.let":
            bound = [op["name"]]
    if new := (*names_bound_by(op), *names_inside(op)):
        _verify_new_sizes(op, new, names, place)
        used = sizes.names(op.attributes.get("steps", 0)) | (used - set(new))
    _check_names(used, names, place, op.location)
    for name in bound:
        if name in names or name == LANE or not name.startswith("$"):
            raise CompileError(f"{op.name}: '{name}' must be a new name with a $", op.location)
