"""A capsule is the contract for one backend operation: what it accepts, promises and rests on."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, TypeAlias

from tensmith.targets.dot_instructions import BF16_DOTS
from tensmith.targets.matrix_instructions import BY_NAME
from tensmith_dialect.errors import CompileError
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.numerics import Order
from tensmith_dialect.support.arguments import check_choice, check_type, listed
from tensmith_dialect.types import ELEMENTS, TENSOR_ELEMENTS, Array, TensorType
from tensmith_runtime.devices import backend_names

GENERATED, REFERENCE, ONNX_RUNTIME = "generated", "reference", "onnxruntime"
LIBTORCH = "torch"
_NAME = re.compile(r"[\w.+-]+")
# The provider that runs another framework's nodes, by their operation.
FRAMEWORKS = {"onnx": ONNX_RUNTIME, "aten": LIBTORCH}
# The orders in which a capsule may sum, in a few words. docs/reference/numerics.md has them whole.
ORDERS = {
    "none": "",
    "lanes": "32 lanes, pairwise",
    "blocks": "FMA blocks of 256",
    "prefix": "prefix tiles of 32",
    "stages": "stages of butterflies",
    "tiles": "tensor cores",
    "pairs": "bf16 pairs, blocks of 512",
    "groups": "8-bit groups, FMA chain",
    "unspecified": "any order",
}

# (inputs, outputs, the op's attributes with every size a number). It fills the outputs in place.
Run: TypeAlias = Callable[[Sequence[Array], Sequence[Array], Mapping[str, Any]], None]


@dataclass(frozen=True)
class Evidence:
    """Why a claim can be believed: a run-time guard, a named test, or a trusted boundary."""

    kind: Literal["guard", "test", "boundary"]
    detail: str  # for a test, `path::name`

    def __post_init__(self) -> None:
        check_choice("kind of evidence", self.kind, ("guard", "test", "boundary"))


@dataclass(frozen=True)
class Contract:
    """A claim about a capsule, with its evidence."""

    kind: Literal["shape", "layout", "value"]
    claim: str
    evidence: Evidence

    def __post_init__(self) -> None:
        check_choice("kind of contract", self.kind, ("shape", "layout", "value"))
        check_type("a contract's evidence", self.evidence, Evidence, "an Evidence")


@dataclass(frozen=True)
class Numerics:
    """How a result may differ from the reference's. The op's bound turns it into numbers."""

    order: Order = "none"
    # "operands" for the operands' own type, or an element type's name.
    accumulator: str = "operands"
    # The error of its elementary functions, in units in the last place. 0 is correctly rounded.
    ulps: float = 0
    # Whether those units are of the larger of the operand and the result, not of the result.
    relative_to_operand: bool = False
    # Whether the bound also covers infinities, NaN and the ends of the range.
    special_values: bool = True
    # Whether the bits are the same on every machine and in every batch, as `reproducible` needs.
    portable: bool = False
    instruction: str = ""  # that multiplies its operands, unless that is an FMA
    # Whether it keeps the subnormal numbers of f32 and bf16. If not, it promises nothing for such
    # an operand, and any result may err by the least normal number besides.
    subnormals: bool = True

    def __post_init__(self) -> None:
        check_choice("order", self.order, list(ORDERS))
        check_choice("accumulator", self.accumulator, ("operands", *ELEMENTS))
        check_choice("matrix instruction", self.instruction, ("", *BY_NAME, *BF16_DOTS))


@dataclass(frozen=True)
class Shapes:
    """The operands that a capsule takes. With `fixed`, no size may be symbolic."""

    min_rank: int = 0
    max_rank: int = 8  # all that there were in the first release, whose capsules promise no more
    fixed: bool = False


ANY_SHAPES = Shapes(0, MAX_RANK)


@dataclass(frozen=True)
class Capsule:
    """What one piece of code promises about one operation."""

    name: str
    operation: str
    provider: str
    device: str  # the name of a back end
    elements: tuple[str, ...]  # of its operands and results
    trust: Literal["checked", "external"]
    numerics: Numerics
    contracts: tuple[Contract, ...]
    shapes: Shapes = Shapes()
    # What computes it. Generated code has none: the compiler makes it.
    run: Run | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for part in (self.name, self.operation, self.provider):
            if not isinstance(part, str) or not _NAME.fullmatch(part):
                raise CompileError(f"a capsule's names have letters, digits and '._+-': {part!r}")
        check_choice("device", self.device, backend_names())
        check_choice("trust level", self.trust, ("checked", "external"))
        check_type("a capsule's numerics", self.numerics, Numerics, "a Numerics")
        check_type("a capsule's shapes", self.shapes, Shapes, "a Shapes")
        elements = listed("a capsule's elements", self.elements, str, "a name")
        for element in sorted(set(elements).difference(TENSOR_ELEMENTS)):
            check_choice("element type", element, list(TENSOR_ELEMENTS))
        contracts = listed("a capsule's contracts", self.contracts, Contract, "a Contract")
        object.__setattr__(self, "elements", elements)
        object.__setattr__(self, "contracts", contracts)

    @property
    def key(self) -> str:
        """What names it in the IR and in a plan."""
        return f"{self.provider}/{self.device}/{self.operation}/{self.name}"

    @property
    def needs_bf16_dots(self) -> bool:
        """Whether its instruction takes bf16, for operands in f32 too."""
        name = self.numerics.instruction
        is_bf16 = name in BF16_DOTS or (name in BY_NAME and BY_NAME[name].format == "bf16")
        return is_bf16 and "f32" in self.elements

    def refusal(self, operands: Sequence[TensorType], results: Sequence[TensorType]) -> str | None:
        """Why it cannot take these tensors, if it cannot."""
        for type in (*operands, *results):
            if type.element.name not in self.elements:
                return f"it does not take {type.element} (only {', '.join(self.elements)})"
        for type in operands:
            if not self.shapes.min_rank <= type.rank <= self.shapes.max_rank:
                return (
                    f"it takes ranks {self.shapes.min_rank} to {self.shapes.max_rank}, not {type}"
                )
            if self.shapes.fixed and not type.is_static:
                return f"it takes fixed sizes only, not {type}"
        return None


def provider_in(key: str) -> str:
    return key.partition("/")[0]


def as_data(value: Any) -> Any:
    """A capsule, or a part of one, as JSON's types."""
    if is_dataclass(value):
        return {f.name: as_data(getattr(value, f.name)) for f in fields(value) if f.compare}
    return list(map(as_data, value)) if isinstance(value, tuple) else value
