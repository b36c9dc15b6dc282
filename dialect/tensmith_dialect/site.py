"""What a shape rule is given, and the checks that it makes of types and sizes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from . import sizes
from .conditions import BROADCASTING, Condition
from .errors import CompileError, SizeConflict
from .ir import Attributes, Block, Function
from .sizes import Shape, Size
from .types import DType, Kind, TensorType, Type, describe_kinds


@dataclass
class Site:
    """One use of an op, as its shape rule sees it."""

    types: Sequence[Type]
    attributes: Attributes
    declared: Sequence[Type] | None = None
    regions: Sequence[Block] = ()
    functions: Mapping[str, Function] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    # While text is read: a name for a size that the op binds and `binds` does not name.
    name_size: Callable[[int, int], str] | None = None
    _bound: int = 0

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def tensors(self) -> list[TensorType]:
        tensors = [type for type in self.types if isinstance(type, TensorType)]
        if len(tensors) != len(self.types):
            raise CompileError("its operands must be tensors")
        return tensors

    def declared_type(self) -> Type:
        if self.declared is None or len(self.declared) != 1:
            raise CompileError("nothing else gives its result type: add ': type'")
        return self.declared[0]

    def declared_tensor(self) -> TensorType:
        self.declared_type()
        return self.declared_tensors()[0]

    def declared_tensors(self) -> list[TensorType]:
        tensors = []
        for type in self.declared or [self.declared_type()]:
            if not isinstance(type, TensorType):
                raise CompileError(f"its result must be a tensor, not {type}")
            for size in type.shape:
                self.at_least(size, 0, "a size cannot be negative")
            tensors.append(type)
        return tensors

    def new_size(self, result: int, axis: int) -> Size:
        """The next of the sizes that the op binds. It has to stand alone on that axis."""
        names, self._bound = self["binds"], self._bound + 1
        if len(names) < self._bound:
            if self.name_size is None:
                raise CompileError("'binds' must name each size that only running it gives")
            names = (*names, self.name_size(result, axis))
            self.attributes = {**self.attributes, "binds": names}
        return sizes.symbol(names[self._bound - 1])

    def require(self, condition: Condition) -> None:
        verdict = condition.decide()
        if verdict is False:
            raise SizeConflict(f"{condition.reason} ({condition} does not hold)")
        if verdict is None:
            self.conditions.append(condition)

    def at_least(self, size: Size, bound: Size, reason: str) -> None:
        if not (isinstance(size, int) and isinstance(bound, int) and size >= bound):
            self.require(Condition(size, "ge", bound, reason))

    def unify(self, a: Size, b: Size, reason: str) -> Size:
        if a != b:
            self.require(Condition(a, "eq", b, reason))
        return b if isinstance(b, int) else a

    def broadcast(self, *shapes: Shape) -> Shape:
        """NumPy's rule, except that only a literal 1 broadcasts."""
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if result[axis] == 1:
                    result[axis] = size
                elif size not in (1, result[axis]):
                    reason = f"shapes {' and '.join(str(list(x)) for x in shapes)} {BROADCASTING}"
                    result[axis] = self.unify(result[axis], size, reason)
        return tuple(result)

    def broadcasts_to(self, shape: Shape, other: Shape) -> bool:
        """Whether `other` broadcasts against `shape`, and leaves it as it is."""
        grown = self.broadcast(shape, other)
        return [size == 1 for size in grown] == [size == 1 for size in shape]

    def unify_shapes(self, a: Shape, b: Shape, reason: str) -> None:
        if len(a) != len(b):
            raise CompileError(reason)
        for pair in zip(a, b, strict=True):
            self.unify(*pair, reason)

    def element(self, types: Sequence[TensorType], kinds: Collection[Kind] = ()) -> DType:
        """The element type that `types` share."""
        element = types[0].element
        for other in types[1:]:
            if other.element is not element:
                raise CompileError(
                    f"its operands are {element} and {other.element}, and nothing promotes: "
                    "convert one with graph.cast"
                )
        if kinds and element.kind not in kinds:
            raise CompileError(f"it takes {describe_kinds(kinds)}, not {element}")
        return element


ShapeRule: TypeAlias = Callable[[Site], Type | Sequence[Type]]


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise CompileError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def normal_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normal_axis(axis, rank) for axis in axes)
    if len(set(normal)) != len(normal):
        raise CompileError(f"the axes {list(axes)} name an axis twice")
    return normal
