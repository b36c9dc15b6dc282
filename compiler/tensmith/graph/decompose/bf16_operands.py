"""Rounds the operands of the products that were planned for `bf16-dots`.

The rounding is spelled as casts to bf16 and back, so the passes after this one treat such a product
as they do one that was written in bf16: its weights are packed narrow, and the kernel that makes an
operand stores it narrow. Attention's weights and Winograd's patches exist only inside their
recipes, which round them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from tensmith.capsules.operations import operation_of
from tensmith.capsules.policy import Policy
from tensmith.capsules.providers.generated import PRODUCTS
from tensmith.graph.simplify.redundancy import without_dead_ops
from tensmith.options import Options
from tensmith.passes.discardable import (
    CAPSULE,
    REMARK,
    is_external,
    nodes_of,
    rewrite_generated,
)
from tensmith.passes.manager import define_pass
from tensmith.plan.bf16_dots import against_bf16
from tensmith.plan.planner import audit_rows
from tensmith.targets.dot_instructions import BF16_DOTS
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.ops.layers.filter_gradient import FILTER_GRADIENT
from tensmith_dialect.ops.movement.views import BIJECTIONS
from tensmith_dialect.types import BF16, F16, F32, F64, TensorType
from tensmith_dialect.views import cast, resized

from .depth_padding import channels_in_runs, in_runs
from .narrow import COPIES

SETTING = "bf16-dots"
# The positions of the operands that are multiplied.
_FACTORS = {
    "graph.matmul": (0, 1),
    "graph.conv": (0, 1),
    FILTER_GRADIENT: (0, 1),
    "graph.attend": (1,),
    "graph.winograd": (1,),
}
_PAIR = 2


@define_pass("explain-bf16")
def explain_bf16(module: Module, options: Options) -> Module:
    """Under `bf16-dots`, remarks on each float product whether it uses bf16, and if not, why."""
    if options.policy.settings[SETTING] == "off":
        return module
    b, outcomes = Builder(), defaultdict[tuple[bool, str], list[Op]](list)
    for op in module.entry.ops:
        if op.name == REMARK and op["rewrite"] == SETTING:
            return module
        if CAPSULE in op.attributes and (outcome := _outcome(op, options)):
            outcomes[outcome].append(op)
    for (applied, reason), ops in outcomes.items():
        b.location, nodes = ops[0].location, tuple(n for op in ops for n in nodes_of(op))
        said = {"rewrite": SETTING, "applied": applied, "nodes": nodes, "reason": reason}
        b.create(REMARK, (), said)
    *before, end = module.entry.body.ops
    return module.with_functions(module.entry.with_ops([*before, *b.ops, end]))


def _outcome(op: Op, options: Options) -> tuple[bool, str] | None:
    name, capsule = operation_of(op).name, options.registry.capsules[op[CAPSULE]]
    if name not in (*PRODUCTS, "matvec", "winograd"):
        return None
    if (element := op.result.tensor.element) not in (F32, BF16):
        return (False, f"it is for f32 and bf16, not {element}") if element in (F16, F64) else None
    if capsule.needs_bf16_dots or (element is BF16 and capsule.numerics.instruction):
        return True, f"a product takes bf16 operands, for {capsule.numerics.instruction}"
    return False, _reason(op, name, options.policy) or f"its capsule is {capsule.key}"


def _reason(op: Op, operation: str, policy: Policy) -> str | None:
    if lacking := policy.against_bf16_dots:
        return lacking
    if operation == "matvec":
        return "against a vector, each element is rounded for a single product"
    return against_bf16(op)


@define_pass("round-operands")
def round_operands(module: Module, options: Options) -> Module:
    """Under `bf16-dots`, casts a product's operands to bf16, and pads its sum to whole pairs."""
    capsules = {
        node: row.capsule
        for row in audit_rows(module, options.registry)
        if row.capsule.needs_bf16_dots
        for node in row.nodes
    }
    products = {
        op: capsules[node].numerics.instruction in BF16_DOTS
        for op in (module.entry.ops if capsules else ())
        if op.name in _FACTORS and not _is_ready(op)
        for node in capsules.keys() & nodes_of(op)
    }
    if not products:
        return module
    early = _only_multiplied(module.entry, products)

    def rounded(b: Builder, old: Value) -> Value:
        """Before the views that lead to it, so that the cast joins the kernel of its source."""
        x, view = b.current(old), old.op
        if (source := narrow_source(x)) and source.tensor.element is BF16:
            return source
        if not (view and _is_view(view) and view.operands[0] in early):
            return b.shared((old, BF16), lambda: cast(b, x, BF16))
        type, operands = TensorType(x.tensor.shape, BF16), [rounded(b, view.operands[0])]
        return b.shared(
            (old, BF16), lambda: b.create(view.name, operands, view.meaning, [type]).result
        )

    def multiply(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op not in products:
            return None
        given, positions = list(operands), _FACTORS[op.name]
        factors = [rounded(b, op.operands[at]) for at in positions]
        if products[op]:
            factors = _in_pairs(b, op, factors)
        for at, x in zip(positions, factors, strict=True):
            given[at] = cast(b, x, F32)
        if op.name == "graph.winograd":
            given[0] = resized(b, given[0], 1, given[1].tensor.shape[1])
        return b.keep(op, given)

    module = rewrite_generated(module, multiply)
    return module.with_functions(without_dead_ops(module.entry))


def _is_ready(product: Op) -> bool:
    """Whether it multiplies whole pairs of bf16 already, in whatever layout."""

    def is_narrow(x: Value) -> bool:
        while x.op and x.op.name in COPIES and len(x.op.operands) == 1:
            x = x.op.operands[0]
        return (narrow_source(x) or x).tensor.element is BF16

    factors = (product.operands[at] for at in _FACTORS[product.name])
    return _has_whole_pairs(product) and all(map(is_narrow, factors))


def _has_whole_pairs(product: Op) -> bool:
    shape = product.operands[1].tensor.shape
    if product.name == FILTER_GRADIENT:
        depth = shape[0] * sizes.product(shape[2:])
    else:
        depth = shape[1 if product.name == "graph.conv" else -2]
    return product.name == "graph.attend" or sizes.divide(depth, _PAIR)[1] == 0


def _is_view(op: Op) -> bool:
    return op.name in (*BIJECTIONS, "graph.slice") and not is_external(op)


def _only_multiplied(function: Function, products: Collection[Op]) -> set[Value]:
    """The values that nothing reads in f32. An argument is left out: it is stored already."""
    narrow, wide = set[Value](), set[Value](function.arguments)
    for op in reversed(function.ops):
        passes_on = _is_view(op) and op.result in narrow and op.result not in wide
        positions = _FACTORS[op.name] if op in products else (0,) * passes_on
        for at, x in enumerate(op.operands):
            (narrow if at in positions else wide).add(x)
    return narrow - wide


def _in_pairs(b: Builder, op: Op, factors: Sequence[Value]) -> list[Value]:
    """Zeros complete the last pair of the depth, of each tap's channels, or of a batch's images."""
    if op.name == "graph.matmul":
        return [in_runs(b, factors[0], -1, _PAIR), in_runs(b, factors[1], -2, _PAIR)]
    if op.name == "graph.winograd":
        return [in_runs(b, factors[0], 1, _PAIR)]
    if op.name == "graph.attend":
        return list(factors)
    if op.name == FILTER_GRADIENT:
        return [x if _has_whole_pairs(op) else in_runs(b, x, 0, _PAIR) for x in factors]
    return channels_in_runs(b, factors[0], factors[1], op["group"], _PAIR)
