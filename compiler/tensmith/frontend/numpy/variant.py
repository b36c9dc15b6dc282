"""One compiled trace: whether it takes a call, and how that call reaches its program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import InputError
from tensmith_dialect.types import TensorType
from tensmith_runtime import Program

from .captures import is_same
from .interception import unwrapped
from .tracing import Freedom, Output, Trace
from .trees import is_branch

NUMBERS = (int, float, complex)


def aliases_in(leaves: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """Each array that is an earlier one again, with the position of that."""
    if len({*map(id, leaves)}) == len(leaves):
        return ()
    first: dict[Any, int] = {}
    arrays = ((at, x) for at, x in enumerate(leaves) if type(x) is np.ndarray)
    pairs = ((at, first.setdefault(id(x), at)) for at, x in arrays)
    return tuple((at, other) for at, other in pairs if at != other)


def _layouts(leaves: Sequence[Any]) -> list[bool]:
    return [x.flags.c_contiguous for x in leaves if type(x) is np.ndarray]


def _read_only(x: Any) -> Any:
    """A write to it could not reach the array that NumPy's view would be a part of."""
    x.flags.writeable = False
    return x


def _assembler(tree: Any) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
    """What makes the function's result from a call's leaves and the program's results."""
    if is_branch(tree):
        is_mapping, make = isinstance(tree, dict), getattr(type(tree), "_make", type(tree))
        parts = [*map(_assembler, tree.values() if is_mapping else tree)]
        if is_mapping:
            return lambda *x: make(zip(tree, [part(*x) for part in parts], strict=True))
        return lambda leaves, results: make([part(leaves, results) for part in parts])
    match tree:
        case Output(at, "argument"):
            return lambda leaves, _: leaves[at]
        case Output(at, "array"):
            return lambda _, results: results[at]
        case Output(at, "view"):
            return lambda _, results: _read_only(results[at])
        case Output(at, "scalar"):
            return lambda _, results: results[at][()]
        case Output(at, "number"):
            return lambda _, results: results[at].item()
    return lambda *_: tree


class Variant:
    def __init__(
        self, trace: Trace, freedom: Freedom, leaves: Sequence[Any], program: Program
    ) -> None:
        self.trace, self.program = trace, program
        captures = trace.captures
        self._watches = [(x.read, x.value) for x in captures.watches]
        self._hidden = [(x.read, x.value.dtype, x.value.shape) for x in captures.arrays]
        self._frozen = [(array, array.shape, bytes_) for array, bytes_, _ in captures.frozen]
        everything = [*leaves, *(x.value for x in captures.arrays)]
        fixed = {
            at: x for at, x in enumerate(leaves) if type(x) in NUMBERS and at not in freedom.numbers
        }
        fixed |= {at: leaves[at] for at in trace.consulted if type(everything[at]) in NUMBERS}
        # Integers are checked with the shapes, once for each value.
        self._integers = {at: x for at, x in fixed.items() if type(x) is int}
        self._floats = [(at, x) for at, x in fixed.items() if type(x) is not int]
        self._values = [(at, everything[at].tobytes()) for at in trace.consulted if at not in fixed]
        self._aliases = freedom.aliases if freedom.aliases or trace.minds_aliases else None
        self._layouts = _layouts(everything) if trace.minds_layout else None
        # Whether the leaves are the program's arguments as they stand.
        self._passes = [*trace.inputs] == [*range(len(everything))] and not freedom.numbers
        self._is_single = len(trace.module.entry.outputs) == 1
        self._assemble = _assembler(trace.result)

    def fits(self, leaves: Sequence[Any]) -> bool:
        """Whether it takes arrays of these shapes, and these integers."""
        pairs: list[tuple[Any, int]] = []
        for at, type in self.trace.types.items():
            if isinstance(type, TensorType):
                pairs += zip(type.shape, leaves[at].shape, strict=True) if at < len(leaves) else ()
            else:
                pairs.append((type, abs(leaves[at])))
        bound = {str(size): n for size, n in pairs if not isinstance(size, int)}
        if any(sizes.evaluate(size, bound) != n for size, n in pairs):
            return False
        return all(leaves[at] == x for at, x in self._integers.items()) and all(
            Condition(sizes.evaluate(x.left - x.right, bound), x.relation, 0, "").decide()
            for x in self.trace.conditions
        )

    def admit(self, leaves: Sequence[Any]) -> Sequence[Any] | None:
        """The leaves with the hidden ones, unless something has changed that it relies on."""
        for read, value in self._watches:
            if read() is not value and not is_same(unwrapped(read()), value):
                return None
        for at, x in self._floats:
            if not (leaves[at] == x and x) and not is_same(leaves[at], x):
                return None
        for read, dtype, shape in self._hidden:
            if type(x := read()) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                return None
            leaves = (*leaves, x)
        for array, shape, content in self._frozen:
            if array.tobytes() != content or array.shape != shape:
                return None
        for at, content in self._values:
            if leaves[at].tobytes() != content:
                return None
        if self._aliases is not None and aliases_in(leaves) != self._aliases:
            return None
        return leaves if self._layouts is None or self._layouts == _layouts(leaves) else None

    def run(self, leaves: Sequence[Any]) -> Any:
        if self.trace.written:
            results = self._run_writing(leaves)
        else:
            results = self.program(*(leaves if self._passes else self._arguments(leaves)))
        return self._assemble(leaves, (results,) if self._is_single else results)

    def _arguments(self, leaves: Sequence[Any]) -> list[Any]:
        return [
            x if type(x := leaves[at]) is np.ndarray else np.array(abs(x) if type(x) is int else x)
            for at in self.trace.inputs
        ]

    def _run_writing(self, leaves: Sequence[Any]) -> Any:
        """The program writes in place. What is not contiguous goes through a copy."""
        given, copied, frozen = [*leaves], [], [x[0] for x in self._frozen]
        for at in self.trace.written:
            array = leaves[at]
            if frozen:
                self._check_apart(at, array, frozen)
                if any(array is x for x in frozen):
                    raise self._refusal(
                        at, "the function also reads it by another way: pass a copy"
                    )
            if not (array.flags.carray and array.dtype.isnative):
                self._check_apart(at, array, leaves)
                if not array.flags.writeable:
                    raise self._refusal(at, "it is read-only")
                given[at] = np.array(array, array.dtype.newbyteorder("="), order="C")
                copied.append(at)
        try:  # the program compares all pairs much faster, as for a model's hundreds of weights
            results = self.program(*(given if self._passes else self._arguments(given)))
        except InputError:
            for at in self.trace.written:
                self._check_apart(at, leaves[at], leaves)
            raise
        for at in copied:
            leaves[at][...] = given[at]
        return results

    def _check_apart(self, at: int, array: Any, others: Sequence[Any]) -> None:
        for other in others:
            if other is not array and type(other) is np.ndarray and np.shares_memory(array, other):
                raise self._refusal(at, "it overlaps another array: pass a copy of that") from None

    def _refusal(self, at: int, why: str) -> InputError:
        name = self.trace.module.entry.inputs[self.trace.inputs.index(at)].name
        return InputError(f"the function writes to '{name}', but {why}")
