"""A scan, an attention or an op on whole tensors has an algorithm of its own, which the general
recipe cannot nest in others. So a kernel that has one among other sums is cut there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensmith.analysis.families import fits_special_recipe
from tensmith.analysis.kernel import Kernel
from tensmith.analysis.tiles import tiled_products
from tensmith.options import Options
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite, rewrite_block
from tensmith_dialect.ir import Block, Module, Op, Value, fresh_name
from tensmith_dialect.kernels.normal_form import in_normal_form
from tensmith_dialect.kernels.verifier import WHOLE_OPS
from tensmith_dialect.ops import ROUTINES
from tensmith_dialect.ops.kernel import WRITE, is_routine
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import TensorType
from tensmith_dialect.verifier import size_names_in


@define_pass("split-kernels")
def split_kernels(module: Module, options: Options) -> Module:
    """Splits a kernel that no single recipe can lower, and stores the values between the parts."""

    def rule(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name != "kernel.compute":
            return None
        op = in_normal_form(op, module.functions)
        if options.target.is_simt and op.results[1:] and tiled_products(kernel := Kernel.of(op)):
            # They were joined for a CPU. No block could hold the sums of all.
            return [b.keep(_writing(kernel, write), operands)[0] for write in kernel.writes]
        while parts := _cut(op):
            first, op = parts
            operands = [*operands, *b.keep(first, operands)]
        return b.keep(op, operands)

    return module.with_functions(rewrite(module.entry, rule, module.functions))


def _cut(op: Op) -> tuple[Op, Op] | None:
    """A kernel that a recipe takes, and the rest, which reads its results."""
    if not any(inner.name in WHOLE_OPS for inner in op.regions[0].ops):
        return None
    if fits_special_recipe(kernel := Kernel.of(op)):
        return None
    whole = (x for x in kernel.ops if is_routine(x) or (x in kernel.over and x.name in WHOLE_OPS))
    if (first := next(whole, None)) is None or (is_routine(first) and not _is_pure(first)):
        return None
    if not fits_special_recipe(Kernel.of(part := _computing(kernel, first))):
        inner = [x for x in _behind(kernel, [first])[:-1] if x.regions or x in kernel.over]
        if not inner:
            return None
        part = _computing(kernel, first := inner[-1])
    return part, _reading(kernel, first, part.results)


def _is_pure(routine: Op) -> bool:
    """Whether it has a recipe, and changes no operand in place."""
    return routine.name in ROUTINES and ROUTINES[routine.name].into is None


def _behind(kernel: Kernel, roots: Iterable[Op], known: Op | None = None) -> list[Op]:
    """These ops and all that they need, in order."""
    needed = set(roots)
    for op in reversed(kernel.ops):
        if op in needed and op is not known:
            needed.update(*(kernel.needs[inner] for inner in Block((), [op]).walk()))
    return [op for op in kernel.ops if op in needed]


def _axes_of(kernel: Kernel, op: Op) -> list[str]:
    """With those that it runs along last, as their recipes like them."""
    axes = (axis for axis in kernel.extents if axis in kernel.depends[op])
    return sorted(axes, key=kernel.over.get(op, ()).__contains__)


def _computing(kernel: Kernel, op: Op) -> Op:
    b, extents, types = Builder(), dict(kernel.extents), list[TensorType]()
    b.ops, b.location, writes = _behind(kernel, [op]), op.location, []
    for value in op.results:
        axes = _axes_of(kernel, op)
        for extent in value.tensor.shape:  # of a routine's result
            axes.append(fresh_name("$e", extents, sizes.names_of(_indices(kernel))))
            extents[axes[-1]] = extent
        at = {"at": tuple(map(sizes.symbol, axes))}
        scalar = b.create("kernel.element", [value], at).result if is_routine(op) else value
        types.append(scalar.tensor.with_shape(tuple(extents[axis] for axis in axes)))
        writes.append((scalar, at))
    for scalar, at in writes:
        b.create(WRITE, [scalar], at)
    block = Block(kernel.inputs, b.ops)
    return _kernel(kernel.op, kernel.op.operands, block, extents, types, into=None, schedule=None)


def _writing(kernel: Kernel, write: Op) -> Op:
    block, result = Block(kernel.inputs, _behind(kernel, [write])), kernel.touched[write]
    types = [kernel.op.results[result].tensor]
    return _kernel(kernel.op, kernel.op.operands, block, dict(kernel.extents), types)


def _indices(kernel: Kernel) -> list[Size]:
    return [access.offset for access in kernel.accesses.values()]


def _reading(kernel: Kernel, op: Op, results: Sequence[Value]) -> Op:
    inputs = {old: Value(new.type) for old, new in zip(op.results, results, strict=True)}
    at = {"at": tuple(map(sizes.symbol, _axes_of(kernel, op)))}

    def rule(b: Builder, inner: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if inner is op and is_routine(op):
            return [*inputs.values()]
        if inner is op:
            return [b.create("kernel.read", [input], at).result for input in inputs.values()]
        if inner.name == "kernel.element" and inner.operands[0] in inputs:
            return b.create("kernel.read", operands, {"at": inner["at"]}).results
        return None

    rest = Block([*kernel.inputs, *inputs.values()], _behind(kernel, kernel.writes, known=op))
    block, types = rewrite_block(Builder(), rest, rule), [x.tensor for x in kernel.op.results]
    return _kernel(kernel.op, [*kernel.op.operands, *results], block, dict(kernel.extents), types)


def _kernel(
    old: Op,
    operands: Sequence[Value],
    block: Block,
    extents: dict[str, Size],
    types: Sequence[TensorType],
    **changes: object,
) -> Op:
    """Over those of the axes that its region mentions."""
    used = set[str]().union(
        *({*size_names_in(x), *x.attributes.get("axes", ())} for x in block.walk())
    )
    axes = {axis: extent for axis, extent in extents.items() if axis in used}
    attributes = {**old.attributes, "axes": tuple(axes), "extents": tuple(axes.values()), **changes}
    return Op(old.name, operands, attributes, types, [block], old.location)
