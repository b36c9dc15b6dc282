"""A number for each of a program's sizes, from a call of which perhaps nothing is known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tensmith_dialect import sizes
from tensmith_dialect.errors import FailedGuard, InputError, hint_among
from tensmith_dialect.signature import check_guard
from tensmith_runtime.executable import Executable
from tensmith_runtime.instructions import Assign, Read, Repeat, Run

# The recipes schedule an open size as a long one, so that is what is assumed of it.
_LARGE_BITS = 26  # of a tensor's bytes


def open_names(executable: Executable) -> list[str]:
    """The sizes that a call's arguments give, and those that its data decide."""
    read = (each.name for each in executable.every_instruction if isinstance(each, Read))
    return list(dict.fromkeys((*executable.signature.derivations, *read)))


def completed(executable: Executable, given: Mapping[str, int]) -> dict[str, int] | None:
    """The sizes that are not given are all alike: the greatest power of two that the guards admit
    and that leaves no tensor above 64 MiB, or above what the given sizes make it. None if no such
    number does."""
    names, signature = open_names(executable), executable.signature
    for name in given:
        if name not in names:
            raise InputError(f"the program has no symbolic size '{name}'{hint_among(name, names)}")
    for guard in signature.guards:
        if sizes.names_of((guard.condition.left, guard.condition.right)) <= given.keys():
            check_guard(guard, given, signature.pinned)
    tensors = [x.type.bytes for x in (*signature.inputs, *signature.outputs)]
    tensors += [buffer.bytes for buffer in executable.temporaries]

    def largest(call: Mapping[str, int]) -> int:
        known = (size for size in tensors if sizes.names(size) <= call.keys())
        return max((sizes.evaluate(size, call) for size in known), default=0)

    admitted = []
    for bits in range(_LARGE_BITS - 1):
        call = dict.fromkeys(names, 1 << bits) | {**given}
        try:
            for guard in signature.guards:
                check_guard(guard, call, signature.pinned)
        except FailedGuard:
            continue
        admitted.append(call)
    if not admitted:
        return None
    most = max(1 << _LARGE_BITS, largest(admitted[0]))
    return next(call for call in reversed(admitted) if largest(call) <= most)


def launches_at(
    executable: Executable, call: Mapping[str, int]
) -> Iterator[tuple[int, Mapping[str, int]]]:
    """Each launch's position and the sizes there. A loop is at its middle step, or without a count
    at its first, and both sides of a branch are taken."""
    bound = {**call}
    for each in executable.every_instruction:
        match each:
            case Run(position):
                yield position, bound
            case Repeat(_, str(index), steps):
                bound = {**bound, index: max(sizes.evaluate(steps or 0, bound), 0) // 2}
            case Assign(names, values):
                numbers = [sizes.evaluate(value, bound) for value in values]
                bound = {**bound, **dict(zip(names, numbers, strict=True))}
