"""One call of an ATen op as its importer sees it, and the table of importers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from tensmith.frontend.formulas import converted
from tensmith.frontend.graph import Graph
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import F32, I1, NARROW, UI8, DType, TensorType

from .symbols import Symbols
from .tensors import element_of

# What the schema calls a Scalar or a Tensor. A symbolic number arrives as a tensor of rank 0.
Operand: TypeAlias = Value | float


class Walk(Protocol):
    symbols: Symbols
    items: dict[torch.fx.Node, Any]

    def inlined(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]: ...


@dataclass(frozen=True)
class Node:
    """An importer gets the positional arguments, with their defaults. `n[name]` is any argument.

    Its results are then cast and reshaped to the types that PyTorch has inferred.
    """

    fx: torch.fx.Node
    arguments: Mapping[str, Any]
    walk: Walk

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def op(self) -> str:
        return str(self.fx.target.__name__.partition(".")[0])

    @property
    def example(self) -> Any:
        """The first result, as PyTorch has traced it."""
        results = self.fx.meta["val"]
        return results[0] if isinstance(results, list | tuple) else results

    @property
    def type(self) -> TensorType:
        return self.walk.symbols.type(self.example)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def element(self) -> DType:
        return element_of(self.example.dtype)

    @property
    def computed(self) -> DType:
        """The type in which PyTorch computes the result, before it rounds once."""
        return F32 if self.element in NARROW else UI8 if self.element is I1 else self.element

    def promoted(self, count: int) -> DType:
        """The common type of the first arguments."""
        given = torch.fx.map_arg(self.fx.args[:count], lambda node: node.meta["val"])
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        return element_of(elementwise_dtypes(*given, type_promotion_kind=kind)[1])

    def wants(self, position: int) -> bool:
        """Whether anything reads that result. One that nothing reads may be left out."""
        return any(
            user.target is not operator.getitem or (user.args[1] == position and user.users)
            for user in self.fx.users
        )


def typed(g: Graph, x: Operand, element: DType) -> Value:
    return converted(g, x, element) if isinstance(x, Value) else g.scalar(x, element)


def ranked(g: Graph, x: Value) -> Value:
    """PyTorch lets a tensor of rank 0 have an axis 0."""
    return x if x.tensor.rank else g.shaped(x, (1,))


Importer: TypeAlias = Callable[..., Any]
_I = TypeVar("_I", bound=Importer)
# By an op's name, such as `add` or `prims.iota`, or by that of one overload, such as `max.dim`.
IMPORTERS: dict[str, Importer] = {}


def imports(*names: str) -> Callable[[_I], _I]:
    def register(importer: _I) -> _I:
        IMPORTERS.update(dict.fromkeys(names, importer))
        return importer

    return register


def name_of(target: Any) -> str:
    """Such as `aten.add.Tensor`."""
    if isinstance(target, torch._ops.OperatorBase):
        return f"{target.namespace}.{target.__name__}"
    return str(getattr(target, "__qualname__", target))


def importer_of(target: Any) -> Importer | None:
    if not isinstance(target, torch._ops.OperatorBase):
        return None
    name = name_of(target).removeprefix("aten.")
    if isinstance(target, torch._ops.HigherOrderOperator):
        return IMPORTERS.get(name)
    is_pure = not target._schema.is_mutable
    return IMPORTERS.get(name) or (IMPORTERS.get(name.rpartition(".")[0]) if is_pure else None)
