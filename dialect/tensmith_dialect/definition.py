"""How an op is declared: one record, from which every table of ops is derived."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias, get_args

from .attributes import BOOL, INTEGERS, REQUIRED, SIZE, STRING, STRINGS, Attribute, choice, table_of
from .backward import THROUGH_PARTS, Derivative
from .conditions import Condition  # noqa: F401  # pickles from the first release name it here
from .errors import CompileError, counted, hint_among
from .forms import Form, Routine
from .ir import Attributes, Op, Value
from .numerics import MOVES, Bound, Normwise, Probe, Promise
from .site import ShapeRule
from .sizes import Shape
from .support.lazy import cached_property
from .types import Array, DType, TensorType

_SETTING = Attribute("", lambda value: value if isinstance(value, int | str) else None)
SETTINGS = table_of(_SETTING, "a record of settings")
# The attribute `binds`: the names of the sizes that only running an op gives.
BINDS = STRINGS.optional(())
# What any op may carry beside its own attributes.
DISCARDABLE: Mapping[str, Attribute] = {
    "plan.nodes": INTEGERS.means("The numbers of the graph nodes that it computes, or is part of."),
    "plan.capsule": STRING.means("The capsule that computes this very op."),
    "plan.slots": INTEGERS.means("Where its results lie in the workspace; -1 for the program's."),
    "plan.schedule": SETTINGS.means("Its kernel's schedule. A graph op may spell it `schedule`."),
    "plan.tuned": BOOL.means("Whether a kernel's schedule is from a tuning record."),
    "plan.copy": STRING.means("Why a kernel that only copies is needed."),
    "plan.materialized": BOOL.means("Whether a kernel ends in a graph.materialize."),
    "plan.algorithm": choice("contraction", "direct").means("The recipe chosen for a window op."),
    "plan.split": BOOL.means("Whether a kernel is one of those that share a sum among tasks."),
    "plan.needed": SIZE.means("0 for the sizes at which another kernel gives its results, else 1."),
    "plan.recomputed": BOOL.means("Whether it repeats an op on purpose, so that less is kept."),
    "plan.channels_last": BOOL.means("Whether its result, if it is stored, has axis 1 innermost."),
}


@dataclass(frozen=True)
class Concrete:
    """One execution of an op, as its reference sees it: every size is a number."""

    attributes: Attributes
    types: Sequence[TensorType]

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.types[0].concrete_shape()

    @property
    def element(self) -> DType:
        return self.types[0].element


Reference: TypeAlias = Callable[..., Array | Sequence[Array]]
# (builder, op, *operands) -> its results, or None where the op stays as it is.
Expansion: TypeAlias = Callable[..., Value | Sequence[Value] | None]


@dataclass(frozen=True)
class Definition:
    """An op. One on tensors is refused unless it states every fact that its form calls for."""

    name: str
    summary: str
    # Names; a trailing `?` marks an optional operand and `*` any number of them.
    operands: tuple[str, ...]
    infer: ShapeRule
    # (Concrete, *arrays) -> results. It shares nothing with the code generator.
    reference: Reference | None = None
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    _: KW_ONLY
    form: Form | None = None
    promises: Sequence[Promise] = ()
    # How far each element may lie from the reference's, where a promise is not exact.
    bound: Bound | Normwise | None = None
    probes: Sequence[Probe] = ()
    # The op in terms of others, for any target. The compiler may have a faster way for its own.
    decompose: Expansion | None = None
    # Its vector-Jacobian product, ZERO, THROUGH_PARTS or a NoDerivative. With a `formula`, it is
    # THROUGH_PARTS unless it is stated.
    derivative: Derivative | None = None
    routine: Routine | None = None
    # A view's index function: where in its operand the result's element at an index lies.
    source_index: Callable[[Op, Shape], Shape] | None = None
    # The axes that a row runs along, if it treats each row by itself. Slices then move past it.
    row_axes: Callable[[Op], Collection[int]] | None = None
    # Whether it takes f16 and bf16 as they are, though it does more than move elements.
    keeps_narrow: Callable[[Op], bool] = lambda op: False
    # ONNX's and NumPy's other names for it, which the parser accepts.
    aliases: tuple[str, ...] = ()
    # A pointwise op in terms of others: (ops, *operands, **attributes) -> result.
    formula: Callable[..., Any] | None = None
    # Whether it has to stay even when nothing uses its results.
    effects: bool = False
    regions: int = 0
    # The type of a number that stands as this operand, where it is not the other operands'.
    literals: Mapping[int, DType] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.formula and self.derivative is None:
            object.__setattr__(self, "derivative", THROUGH_PARTS)
        computes = self.name.startswith(("graph.", "routine.")) and self.form != "structure"
        if computes and (missing := [fact for fact, is_stated in self._facts() if not is_stated]):
            raise TypeError(f"the declaration of {self.name} lacks {', '.join(missing)}")

    def _facts(self) -> Iterator[tuple[str, object]]:
        yield "a form", self.form in get_args(Form)
        yield "a reference", self.reference
        yield "promises", self.promises
        yield "a bound", self.bound or all(promise.is_exact for promise in self.promises)
        yield "probes", self.probes or self.name.startswith("routine.")  # it has no capsule
        yield "a decomposition", self.decompose or self.form not in ("composite", "layer")
        yield "a derivative", self.derivative or self.name.startswith("routine.")
        yield "parts", self.derivative != THROUGH_PARTS or self.decompose or self.formula
        yield "a routine", self.routine or self.form != "routine"
        yield "an index function", self.source_index or self.form not in ("transpose", "view")
        operations = set(map(self.operation_for, self.promises))
        yield "an operation for each promise", len(operations) == len(self.promises)
        for name, attribute in self.attributes.items():
            for word in attribute.choices if self.promises else ():
                covered = (each.attributes.get(name, word) == word for each in self.promises)
                yield f'a promise for {name} = "{word}"', any(covered)

    def operation_for(self, promise: Promise) -> str:
        short = self.name.removeprefix("graph.")
        return promise.operation or ".".join((short, *promise.attributes.values()))

    def promise_for(self, op: Op) -> Promise:
        return next(promise for promise in reversed(self.promises) if promise.covers(op))

    @cached_property
    def pointwise(self) -> bool:
        return self.form == "pointwise"

    @cached_property
    def derives_in_f32(self) -> bool:
        """Whether its derivative is given f16 and bf16 as f32. One that moves elements or is made
        of products has no rounding to gain, and keeps the narrow types' instructions."""
        moves = all(promise.method == MOVES.method for promise in self.promises)
        return not moves and self.form != "contraction"

    @cached_property
    def exact(self) -> bool:
        """Whether every bit is fixed, on real numbers. If not, the reference is an oracle."""
        return all(each.is_exact or each.operation.endswith(".complex") for each in self.promises)

    @property
    def ulps(self) -> float:
        """A pointwise op's error bound on floats, in units in the last place."""
        return self.promises[0].ulps if self.pointwise else 0

    @cached_property
    def _arity(self) -> tuple[int, float]:
        least = sum(name[-1] not in "?*" for name in self.operands)
        variadic = any(name[-1] == "*" for name in self.operands)
        return least, float("inf") if variadic else len(self.operands)

    @property
    def index_operand(self) -> int | None:
        """The operand whose values have to lie inside an axis, or the call fails."""
        return next((n for n, x in enumerate(self.operands) if x in ("index", "offset")), None)

    def check_operands(self, count: int) -> None:
        least, most = self._arity
        if not least <= count <= most:
            wanted = ", ".join(self.operands) or "none"
            raise CompileError(f"it got {counted(count, 'operand')}, but takes: {wanted}")

    def _spelled_out(self, name: str) -> str:
        return "plan.schedule" if name == "schedule" and self.name.startswith("graph.") else name

    def kind_of(self, attribute: str) -> Attribute | None:
        return self.attributes.get(attribute) or DISCARDABLE.get(self._spelled_out(attribute))

    def check_attribute(self, name: str, value: Any) -> Any:
        if (kind := self.kind_of(name)) is None:
            hint = hint_among(name, self.attributes)
            raise CompileError(f"it has no attribute '{name}'{hint}")
        return kind.check(name, value)

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return {name: kind.default for name, kind in self.attributes.items()}

    def normalize(self, given: Attributes) -> dict[str, Any]:
        """`given`, checked, in the declared order and with defaults filled in."""
        normal, kinds = self._defaults.copy(), self.attributes
        for name, value in given.items():
            if value is None:
                continue
            if name in kinds:
                normal[name] = kinds[name].check(name, value)
            else:
                normal[self._spelled_out(name)] = self.check_attribute(name, value)
        for name, value in normal.items():
            if value is REQUIRED:
                wanted = self.attributes[name].description
                raise CompileError(f"it needs the attribute '{name}', {wanted}")
        return normal
