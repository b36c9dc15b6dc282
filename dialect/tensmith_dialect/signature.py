"""What a program takes and gives, and how a call's arguments determine its sizes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import sizes
from .conditions import Condition
from .equations import solve_sizes
from .errors import CompileError, FailedGuard, InputError, Location, Note, counted, hint_among
from .ir import Function
from .parameters import describe_mismatch, is_other_format
from .pins import Pin, explain
from .sizes import Size
from .support.arguments import check_choice
from .support.lazy import cached_property
from .types import BF16, ENCODINGS, UI8, Array, TensorType, element_of, ml_dtype

_NO_CALLS = itertools.repeat(0)  # whatever runs a function without a program has no memory

# Under `keep_past`: the last argument and result, and the size of the buffers' growing axis.
PAST_LENGTH, PAST_CAPACITY = "kept_length", "kept_capacity"
# The Python numbers that can stand for a tensor of rank 0, where that is not just an int.
_NUMBERS = {"bool": (bool,), "float": (int, float), "complex": (int, float, complex)}


def observed_name(position: int, axis: int | None) -> str:
    """The name of an argument's size along an axis, or (None) of its value."""
    return f"$in{position}_{'value' if axis is None else axis}"


@dataclass(frozen=True)
class Tensor:
    """An input or output. `size` is the size that an input's value binds, and `donate` the output
    that takes its memory. A call may leave out a `seed`. With an `encoding`, its arrays have
    that type of ml_dtypes, and the program sees their bytes."""

    name: str
    type: TensorType
    size: str | None = None
    donate: int | None = None
    seed: bool = False
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.encoding is not None:
            check_choice("encoding", self.encoding, list(ENCODINGS))
            if self.type.element is not UI8:
                raise CompileError(f"'{self.name}' has an encoding, so it must be a tensor of ui8")

    @property
    def shape(self) -> tuple[int | str, ...]:
        return tuple(
            size if isinstance(size, int) else str(size) for size in self.type.stored.shape
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return ml_dtype(self.encoding) if self.encoding else self.type.element.dtype

    def accept(self, value: Any) -> Array:
        """`value` as an array of the right element type and rank, in whatever layout it has."""
        array = as_array(value, f"argument '{self.name}'", self.type)
        # A .npy file cannot name a type of ml_dtypes, and gives such an array back as bare bytes.
        if (self.encoding or self.type.element is BF16) and array.dtype.type is np.void:
            is_bare = array.dtype == np.dtype((np.void, self.dtype.itemsize))
            array = array.view(self.dtype) if is_bare else array
        if self.encoding:
            fits = array.dtype == self.dtype
        else:
            fits = element_of(array.dtype) is self.type.stored.element
        if not fits or array.ndim != self.type.rank or is_other_format(array.dtype, self.type):
            raise self.mismatch(array.dtype, array.shape)
        if self.donate is not None and not (array.flags.carray and array.dtype.isnative):
            raise self.unfit_donation()
        if self.donate is not None and isinstance(value, np.generic | int | float):
            raise InputError(f"argument '{self.name}' is donated, so it must be an array")
        return array

    def unfit_donation(self) -> InputError:
        return InputError(
            f"argument '{self.name}' is donated, so it must be writable, aligned, C-contiguous "
            "and in this machine's byte order"
        )

    def mismatch(
        self, dtype: object, shape: Sequence[int], detail: str = "", notes: Iterable[Note] = ()
    ) -> InputError:
        described = describe_mismatch(self.type, dtype, shape)
        what = f"'{self.name}' of ml_dtypes.{self.encoding}" if self.encoding else f"'{self.name}'"
        return InputError(f"argument {what}: {described}{detail}", notes=notes)


def as_array(value: Any, role: str, type: TensorType | None = None) -> Array:
    """A NumPy view of an array, or of anything with DLPack. A number can stand for rank 0."""
    if isinstance(value, np.ndarray | np.generic):
        # Only a subclass can have a mask, and looking for one imports numpy.ma.
        if hasattr(value, "mask") and np.ma.is_masked(value):
            raise InputError(f"{role} has masked elements: fill them first")
        return np.asarray(value)
    try:
        if hasattr(value, "__dlpack__"):
            from .dlpack import from_host  # late: it imports ctypes

            return from_host(value)
        if type and not type.rank and value.__class__ in _NUMBERS.get(type.element.kind, (int,)):
            return np.array(value, type.element.dtype)
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{role} cannot be read: {error}") from error
    raise InputError(f"{role}: expected {type or 'an array'}, got a {value.__class__.__name__}")


def _fresh_seed(call: int) -> Array:
    """Its lower half is the same in every process, and its upper half is random."""
    return np.array(int.from_bytes(os.urandom(4)) << 32 | call % 2**32, np.uint64)


@dataclass(frozen=True)
class Guard:
    condition: Condition
    location: Location | None = None


def _donation_guards(function: Function) -> Iterator[Guard]:
    """A donated argument has to have its result's type."""
    taken = set[int]()
    for port, argument in zip(function.inputs, function.arguments, strict=True):
        if port.donate is None:
            continue
        donated = f"'{port.name}' is donated to result {port.donate}"
        if not 0 <= port.donate < len(function.results):
            raise CompileError(f"{donated}, of {counted(len(function.results), 'result')}")
        if port.donate in taken:
            raise CompileError(f"{donated}, and so is another argument")
        if port.size is not None:
            raise CompileError(f"{donated}, so its value cannot bind a size")
        taken.add(port.donate)
        given, wanted = argument.tensor, function.results[port.donate].tensor
        reason = f"{donated}, so {given} must be {wanted}"
        from .ops.flow import run_time_names  # late: calling a program needs no ops

        if not sizes.names_of(wanted.shape).isdisjoint(run_time_names(function)):
            raise CompileError(f"{donated}, a {wanted}, whose size only the run gives")
        pairs = zip(given.shape, wanted.shape, strict=False)
        conditions = [Condition(a, "eq", b, reason) for a, b in pairs if a != b]
        if (given.rank, given.element) != (wanted.rank, wanted.element) or any(
            condition.decide() is False for condition in conditions
        ):
            raise CompileError(reason)
        yield from (Guard(condition, function.location) for condition in conditions)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...] = ()
    # What the ops need beyond the inputs' types.
    guards: tuple[Guard, ...] = ()
    pins: tuple[Pin, ...] = ()

    @staticmethod
    def of(function: Function, guards: Sequence[Guard] = (), pins: Iterable[Pin] = ()) -> Signature:
        inputs = zip(function.inputs, function.arguments, strict=True)
        outputs = zip(function.outputs, function.results, strict=True)
        if any(value.tensor.element.block > 1 for value in function.results):
            raise CompileError("a program cannot return a quantized tensor", function.location)
        return Signature(
            tuple(
                Tensor(p.name, value.tensor, p.size, p.donate, p.seed, p.encoding)
                for p, value in inputs
            ),
            tuple(Tensor(p.name, value.tensor, encoding=p.encoding) for p, value in outputs),
            (*guards, *_donation_guards(function)),
            tuple(pins),
        )

    @cached_property
    def pinned(self) -> dict[str, Pin]:
        return {pin.name: pin for pin in self.pins}

    @cached_property
    def _pinned_at(self) -> dict[tuple[str, int | None], list[str]]:
        names: dict[tuple[str, int | None], list[str]] = {}
        for pin in self.pins:
            for place in zip(pin.ports, pin.axes, strict=False):
                names.setdefault(place, []).append(pin.name)
        return names

    def pins_on(self, places: Iterable[tuple[Tensor, int | None]]) -> list[Note]:
        """Why these axes of inputs or outputs have other sizes than were written."""
        names = (n for x, axis in places for n in self._pinned_at.get((x.name, axis), ()))
        return explain(self.pinned, names)

    @cached_property
    def required(self) -> tuple[Tensor, ...]:
        """The inputs that a call has to give."""
        return tuple(input for input in self.inputs if not input.seed)

    @cached_property
    def donors(self) -> dict[int, int]:
        """For each output that takes an input's memory, the position of that input."""
        return {x.donate: at for at, x in enumerate(self.inputs) if x.donate is not None}

    @property
    def keeps_past(self) -> bool:
        return bool(self.required) and self.required[-1].name == PAST_LENGTH

    @cached_property
    def open_outputs(self) -> list[int]:
        """The positions of the outputs whose sizes only the run gives."""
        known, shapes = self.derivations.keys(), (x.type.shape for x in self.outputs)
        return [at for at, shape in enumerate(shapes) if not sizes.names_of(shape) <= known]

    def check_apart(
        self,
        arrays: Sequence[Any],
        others: Iterable[int] | None = None,
        overlap: Callable[[Any, Any], bool] = np.shares_memory,
    ) -> None:
        """No donated argument shares memory with another, or with one at the `others` positions."""
        for other in range(len(arrays)) if others is None else others:
            for donor in self.donors.values():
                if donor != other and overlap(arrays[donor], arrays[other]):
                    raise InputError(
                        f"argument '{self.inputs[donor].name}' is donated, so it cannot share "
                        f"memory with '{self.inputs[other].name}'"
                    )

    @cached_property
    def observed(self) -> dict[tuple[int, int | None], Size]:
        """What the types say of each (argument, axis), and of each (argument, None) value."""
        declared: dict[tuple[int, int | None], Size] = {}
        for position, input in enumerate(self.inputs):
            for axis, size in enumerate(input.type.stored.shape):
                declared[position, axis] = size
            if input.size is not None:
                declared[position, None] = sizes.symbol(input.size)
        return declared

    @cached_property
    def derivations(self) -> dict[str, Size]:
        """Every size name, in terms of `observed_name`s."""
        pairs: dict[object, tuple[Size, Size]] = {
            at: (size, sizes.symbol(observed_name(*at))) for at, size in self.observed.items()
        }
        for position, type in enumerate(input.type for input in self.inputs):
            if type.element.block > 1:  # an equation that does not divide
                at = position, type.rank - 1
                pairs[at] = type.shape[-1] * type.element.bytes, pairs[at][1] * type.element.block
        return solve_sizes(list(pairs.values()))

    @cached_property
    def checks(self) -> tuple[Condition, ...]:
        """All that a call has to check, over the size names and the observed names."""
        checks = [Condition(sizes.symbol(n), "ge", 0, f"{n} is a size") for n in self.derivations]
        for (position, axis), size in self.observed.items():
            actual = sizes.symbol(observed_name(position, axis))
            if sizes.substitute(size, self.derivations) != actual:
                input = self.inputs[position]
                pins = "".join(f"; {note}" for note in self.pins_on([(input, axis)]))
                reason = f"'{input.name}' is a {input.type}{pins}"
                checks.append(Condition(actual, "eq", size, reason))
        return (*checks, *(guard.condition for guard in self.guards))

    def arrange(
        self, positional: Sequence[Any], named: Mapping[str, Any], calls: Iterator[int] = _NO_CALLS
    ) -> list[Any]:
        """A call's arguments, in the inputs' order. `calls` numbers those that leave a seed out."""
        names = [input.name for input in self.inputs]
        if len(positional) > len(names):
            takes = f"{counted(len(names), 'argument')} ({', '.join(names)})"
            raise InputError(f"the program takes {takes}, but got {len(positional)}")
        given = dict(zip(names, positional, strict=False))
        known = set(names)
        for name, value in named.items():
            if name not in known:
                hint = hint_among(str(name), names)
                raise InputError(f"the program has no argument '{name}'{hint}")
            if name in given:
                raise InputError(f"argument '{name}' was given twice")
            given[name] = value
        absent = [input for input in self.inputs if input.name not in given]
        if missing := [f"'{input.name}' ({input.type})" for input in absent if not input.seed]:
            if self.keeps_past and PAST_LENGTH not in given:
                raise InputError("this program keeps its past: call its conversation() instead")
            raise InputError(f"missing {counted(len(missing), 'argument')}: {', '.join(missing)}")
        given |= {input.name: _fresh_seed(next(calls)) for input in absent}
        return [given[name] for name in names]

    def bind(self, arrays: Sequence[Any]) -> dict[str, int]:
        """The sizes that accepted arguments give, checked against every type and guard."""
        actual = {
            (at, axis): int(arrays[at] if axis is None else arrays[at].shape[axis])
            for at, axis in self.observed
        }
        seen = {observed_name(*at): size for at, size in actual.items()}
        bound = {name: sizes.evaluate(size, seen) for name, size in self.derivations.items()}
        for (position, axis), size in self.observed.items():
            input, array = self.inputs[position], arrays[position]
            negative = [name for name in sizes.names(size) if bound[name] < 0]
            if negative or sizes.evaluate(size, bound) != actual[position, axis]:
                detail = (
                    f"{negative[0]} would be negative" if negative else self._explain(size, bound)
                )
                where = "" if axis is None else f" on axis {axis}"
                origins = [(self.inputs[at], along) for _, at, along in self._origins(size)]
                notes = self.pins_on([(input, axis), *origins])
                raise input.mismatch(array.dtype, array.shape, f": {detail}{where}", notes)
        for guard in self.guards:
            check_guard(guard, bound, self.pinned)
        return bound

    def _origins(self, size: Size) -> list[tuple[str, int, int | None]]:
        """Each name in `size`, with each argument and axis that it is derived from."""
        return [
            (name, position, axis)
            for name in sorted(sizes.names(size))
            for position, axis in self.observed
            if observed_name(position, axis) in sizes.names(self.derivations[name])
        ]

    def _explain(self, size: Size, bound: Mapping[str, int]) -> str:
        origins = [
            f"{name} = {bound[name]} from '{self.inputs[position].name}'"
            for name, position, _ in self._origins(size)
        ]
        because = f" ({', '.join(origins)})" if origins else ""
        return f"expected {sizes.evaluate(size, bound)}{because}"


def check_guard(guard: Guard, bound: Mapping[str, int], pins: Mapping[str, Pin]) -> None:
    condition = guard.condition
    slack = sizes.evaluate(condition.left - condition.right, bound)
    if slack < 0 or (slack > 0 and condition.relation == "eq"):
        names = sorted(sizes.names_of((condition.left, condition.right)))
        values = ", ".join(f"{name} = {bound[name]}" for name in names)
        message = (
            f"{condition.reason}: {condition} fails for {values}" if names else condition.reason
        )
        error = FailedGuard(message, guard.location, explain(pins, condition.pinned))
        error.sizes = {name: bound[name] for name in names}
        raise error
