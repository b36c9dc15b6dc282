"""The protocol of the front ends: a source gives a module, weights and guards.

A front end opens what a user brings as a `Source`. One that builds its module on a `Graph` gets
shape arithmetic, recognition and variants. Its guards are the `graph.require` ops that the graph
leaves, and the values that it asks for by raising `Undecided`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tensmith.options import Options
from tensmith.weights.named import Weights, merged
from tensmith_dialect.conditions import BROADCASTING
from tensmith_dialect.errors import CompileError, Location
from tensmith_dialect.ir import Module, fresh_name
from tensmith_dialect.sizes import Size
from tensmith_dialect.text.size_syntax import is_size_name
from tensmith_dialect.types import Array, DType, TensorType
from tensmith_runtime import Program

# Tensors by name, in order. One whose rank is not stated has only its element type.
Declared: TypeAlias = Mapping[str, TensorType | DType]
# The reason of a guard that only this variant needs.
ASSUMED = "the shapes at this node need it"


def is_assumed(reason: str) -> bool:
    """Whether a variant may take a call that breaks a condition with this reason."""
    return ASSUMED in reason or BROADCASTING in reason


@dataclass(frozen=True)
class Failure:
    """A guard that has failed during the call."""

    sizes: Mapping[str, int]
    location: Location | None


@dataclass(frozen=True)
class Facts:
    """What one import may rely on, beyond the source."""

    constants: Mapping[str, Array]  # the weights, and the inputs that the caller has bound
    inputs: Mapping[str, TensorType]  # in the order of a call's arguments
    fixed: Mapping[str, int]
    example: Mapping[str, int] | None  # the sizes of a call to decide by
    values: Mapping[str, Array] = field(default_factory=dict)  # of inputs that decide a shape
    failures: Sequence[Failure] = ()
    reversed: frozenset[Size] = frozenset()  # the guesses that have led to a fault
    fallback: str = "none"  # the provider of what has no importer
    # The inputs that `keep_past` may update in place. Their unused rows need not be cleared.
    kept: frozenset[str] = frozenset()
    # The inputs and weights that a gradient is taken for. The graph may not rest on their values.
    variables: frozenset[str] = frozenset()
    given: frozenset[str] = frozenset()  # the constants that come from the caller


@dataclass(frozen=True)
class ListedNode:
    """A model's node, for a reader. It holds no weights."""

    op: str
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: str


class Undecided(Exception):
    """The graph depends on the values of these inputs, or on these sizes being numbers. Or it has
    a fault that the opposite of these guesses may avoid."""

    def __init__(
        self, inputs: Iterable[str] = (), names: Iterable[str] = (), guesses: Iterable[Size] = ()
    ) -> None:
        self.inputs, self.names = frozenset(inputs), frozenset(names)
        self.guesses = frozenset(guesses)

    @staticmethod
    def of_all(many: Sequence[Undecided]) -> Undecided:
        parts = zip(*((each.inputs, each.names, each.guesses) for each in many), strict=True)
        return Undecided(*(frozenset().union(*part) for part in parts))


class NeedsArguments(CompileError):
    """The source has no graph that serves every call."""


class Unsupported(CompileError):
    """The source has something that no call makes up for, even in a branch."""


class Source:
    """`inputs` are those that the module may depend on. A weight of the same name is a default."""

    # All that an import takes from the source but the weights. With it, imports are cached.
    identity: tuple[str, ...] | None = None
    identified: Collection[str] = ()  # the weights that it covers too
    encodings: Mapping[str, str] = {}  # of those inputs and outputs that have one, by name
    seed: str | None = None  # the name of one more input, which a module has if it draws numbers

    def __init__(self, name: str, weights: Weights, inputs: Declared) -> None:
        self.name, self.weights, self.inputs = name, weights, inputs
        self.defaults = inputs.keys() & weights.keys()

    def module(self, facts: Facts) -> Module:
        """Raises `Undecided` to be asked again with more facts."""
        raise NotImplementedError

    def program(self, options: Options, compile: Callable[[Source, Options], Program]) -> Program:
        """What a user calls. A source that takes or gives more than tensors wraps its programs."""
        return compile(self, options)

    def outputs(self) -> Declared:
        """What is known of the results while no module has been built."""
        return {}

    def listing(self) -> Sequence[ListedNode] | None:
        """The nodes of one that is no text. The ops of the nth have a location on line n."""
        return None

    def saving(self, names: Sequence[str], entry: str | None) -> Source:
        """The source with these intermediate tensors as further results of its `entry`."""
        raise CompileError(f"{self.name} has no names for its intermediate tensors")


class Finished(Source):
    """A module that is the same for every call."""

    def __init__(self, module: Module) -> None:
        from tensmith_dialect.flat_loops import with_regions  # late: a cached model needs no op

        super().__init__("the module", merged([module.weights or {}]), {})
        self._module = module.with_functions(*map(with_regions, module.functions.values()))

    def module(self, facts: Facts) -> Module:
        return self._module

    def saving(self, names: Sequence[str], entry: str | None) -> Source:
        from .intermediates import with_intermediates  # late: few calls ask for any

        module = self._module if entry is None else self._module.with_entry(entry.removeprefix("@"))
        return Finished(with_intermediates(module, names))


def size_name(text: str, taken: Iterable[str]) -> str:
    """A new name for a dimension, as the IR spells it. `past + 1` is a name too, `past_1`."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    return fresh_name(name if is_size_name(name) else f"n_{name}", taken)
