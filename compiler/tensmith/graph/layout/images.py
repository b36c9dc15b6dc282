"""Decides which images get their channels last, and which of them are stored."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat

from tensmith.analysis.cost import codes_of, op_cycles
from tensmith.analysis.liveness import users_in
from tensmith.graph.convolution import choose, leaves_lanes_idle, pads_in_place, runs_along_lines
from tensmith.passes.discardable import is_external
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.ops.layers.filter_gradient import FILTER_GRADIENT
from tensmith_dialect.ops.movement.views import RESHAPES, VIEWS
from tensmith_dialect.ops.reductions.reduction import reduced_axes

from .byte_pools import bytes_under
from .reach import downstream, keeps_channels, moves_channels, passes_layout_on, upstream

POOLS = ("graph.max_pool", "graph.average_pool")
_WINOGRAD = "graph.winograd"
_WINDOWS = ("graph.conv", _WINOGRAD, *POOLS)
_IN_MEMORY = ("graph.constant", "graph.parameter", "graph.materialize")
_PROLOGUE_OPS = 5  # as in a batch norm and an activation
_CHEAP_OPS = 3  # as in a cast, a shift and a scale


class Layouts:
    """A window op's end is the last value of its kernel."""

    def __init__(self, function: Function, target: Target) -> None:
        self.target, self.users = target, users_in(function.ops)
        self.ends = _kernel_ends(function, self.users)
        self.choices = {op: choose(op, target) for op in self.ends if op.name == "graph.conv"}
        self.gradients = [
            op for op in function.ops if op.name == FILTER_GRADIENT and not is_external(op)
        ]
        # The ops that keep the channels first, and the values that are stored so.
        self.first, self.stored_first = set[Op](), set[Value]()
        # The ops whose first operand is a copy with the channels first.
        self.reading_copies = set[Op]()
        # The ops whose results have their channels last, if fusion stores them.
        self.marked = set[Op]()
        # Each image that is stored with its channels last, and the window op that it is for.
        self.stored_last: dict[Value, Op] = {}
        if self.ends or self.gradients:
            self._keep_channels_first(function)
            self._put_channels_last(function)

    def _keep_channels_first(self, function: Function) -> None:
        """A layer alone is not worth two conversions, and a few channels do not fill a vector."""
        readers = Counter([*map(_image, self.ends), *self._multiplied()])
        after = downstream(function, self.ends.values())
        before = upstream(function, readers, through_views=True)
        for op, end in reversed(self.ends.items()):  # in the function's order
            if op.name == _WINOGRAD or not self._runs_as_it_lies(op):
                continue
            is_alone = readers[_image(op)] == 1 and _image(op) not in after and end not in before
            is_turned = any(user.name == "graph.transpose" for user in self.users[end])
            if op.name == "graph.conv" and set(op.operands[1].tensor.shape[2:]) == {1}:
                sources = ((narrow_source(value) or value).op for value in op.operands[:2])
                if is_alone and not any(x and x.name in VIEWS for x in sources):
                    self.first.add(op)
            elif leaves_lanes_idle(op, self.target):
                self.first.add(op)
                if _image(op) not in self.stored_first and not _is_cheap_to_read(op.operands[0]):
                    self.reading_copies.add(op)
                is_stored = all(user.name == "graph.materialize" for user in self.users[end])
                if (end in before or is_turned) and not is_stored:
                    self.stored_first.add(end)
            elif is_alone and not is_turned and _is_cheap_to_read(op.operands[0]):
                self.first.add(op)

    def _multiplied(self) -> dict[Value, Op]:
        """The images of filter gradients, which read each pixel too often to compute it."""
        pairs = ((narrow_source(x) or x, op) for op in self.gradients for x in op.operands)
        return {x: op for x, op in pairs if x.tensor.count != 0}

    def _runs_as_it_lies(self, op: Op) -> bool:
        choice = self.choices.get(op)
        return bool(choice.channels_first) if choice else runs_along_lines(op, self.target)

    def _put_channels_last(self, function: Function) -> None:
        last = {op: end for op, end in self.ends.items() if op not in self.first}
        images = {*map(_image, last), *last.values(), *(op.result for op in last)}
        after = downstream(function, images := images | self._multiplied().keys())
        between = (value.op for value in after & upstream(function, images))
        self.marked = {op for op in between if op and op.name not in VIEWS and passes_layout_on(op)}
        self.marked = (self.marked - self.first) | last.keys()
        for op in function.ops:
            if _reduces_across_channels(op, self.users) and op.operands[0] in after:
                self.reading_copies.add(op)
                self.stored_first.update(_last_rows(function, op))
        # Winograd reads and writes whatever layout it is given.
        last = {op: end for op, end in last.items() if op.name != _WINOGRAD}
        results = set(last.values())
        self.stored_last = {_image(op): op for op in last if self._needs_copy(op, results)}
        copied = {x: op for x, op in self._multiplied().items() if not moves_channels(x.op, -1, 1)}
        self.stored_last = copied | self._returned(function, after) | self.stored_last
        for op, end in last.items():
            if not all(moves_channels(user, 1, -1) for user in self.users[end]):
                self.stored_last[end] = op

    def _returned(self, function: Function, images: set[Value]) -> dict[Value, Op]:
        """The images that are read from a result, where that has them with the channels last."""
        turning = (x.op for x in function.results if x.op and moves_channels(x.op, 1, -1))
        pairs = ((op.operands[0], op) for op in turning if not is_external(op))
        return {x: op for x, op in pairs if x in images and len(self.users[x]) > 1}

    def reduces_as_it_lies(self, op: Op) -> bool:
        """Whether it takes whole images that have their channels last, and in any order."""
        if op.name != "graph.reduce" or is_external(op) or op["kind"] not in ("min", "max"):
            return False
        (x,) = op.operands
        is_whole = {*range(1, x.tensor.rank)} <= {*reduced_axes(op.attributes, x.tensor.rank)}
        return is_whole and x.tensor.rank > 2 and (x in self.stored_last or x.op in self.marked)

    def _needs_copy(self, op: Op, results: set[Value]) -> bool:
        """A CPU's product copies its operand anyway, and computes a prologue on the way."""

        def is_prologue(value: Value, steps: int) -> bool:
            """Whether it is stored with the channels last, or a few ops from tensors that are."""
            if (op := value.op) is None or value in self.stored_first:
                return False
            is_shared = op in self.marked and len(self.users[value]) > 1
            if value in results or moves_channels(op, -1, 1) or is_shared:
                return True
            is_slice = op.name == "graph.slice" and set(op["steps"] or [1]) == {1}
            if not (steps and (is_slice or (op in self.marked and _is_cheap(op)))):
                return False
            whole = (x for x in op.operands if is_slice or x.tensor.shape == value.tensor.shape)
            return all(is_prologue(x, steps - 1) for x in whole)

        is_product = op in self.choices and self.choices[op].algorithm == "contraction"
        if is_product and self.target.packs_panels and is_prologue(_image(op), _PROLOGUE_OPS):
            return False
        return not moves_channels(_image(op).op, -1, 1)


def _image(op: Op) -> Value:
    image = narrow_source(op.operands[0]) or op.operands[0]
    if found := bytes_under(op, image):
        return found[0]
    if op.name in POOLS and all(map(operator.le, op["kernel_shape"], op["strides"] or repeat(1))):
        return codes_of(image) or image  # each pixel is read once, and dequantized then
    return image.op.operands[0] if image.op and pads_in_place(image.op) else image


def _kernel_ends(function: Function, users: dict[Value, list[Op]]) -> dict[Op, Value]:
    """For each window op, the last pointwise value that fusion can compute in its kernel."""
    end_of: dict[Value, Value] = {}
    ends: dict[Op, Value] = {}
    for op in reversed(function.ops):
        is_window = op.name in _WINDOWS and op.result.tensor.count != 0
        if is_external(op) or not (is_window or definition_of(op.name).pointwise):
            continue
        value = op.result
        if narrow_source(value):  # what is stored stays narrow
            continue
        reached = {
            end_of.get(user.result)
            if definition_of(user.name).pointwise and user.result.tensor.shape == value.tensor.shape
            else None
            for user in users[value]
        }
        end_of[value] = (reached.pop() if len(reached) == 1 else None) or value
        if is_window:  # a kernel has room for one
            is_taken = end_of[value] in ends.values()
            ends[op] = _narrowest_after(value, users) if is_taken else end_of[value]
    # Floats that a window reads, or that the graph itself turns, are stored anyway.
    floats = {*map(_image, ends)}
    floats |= {x for x in ends.values() if all(moves_channels(op, 1, -1) for op in users[x])}
    return {op: end if end in floats else codes_of(end) or end for op, end in ends.items()}


def _narrowest_after(value: Value, users: Mapping[Value, Sequence[Op]]) -> Value:
    """Of the pointwise values from this one to where another image joins, the least to store."""
    chain = [value]
    while len(users[chain[-1]]) == 1 and definition_of((op := users[chain[-1]][0]).name).pointwise:
        whole = {x for x in op.operands if x.tensor.shape == value.tensor.shape}
        if is_external(op) or whole != {chain[-1]} or op.result.tensor.shape != value.tensor.shape:
            break
        chain.append(op.result)
    return min(chain, key=lambda x: x.tensor.element.bytes)


def _is_stored(value: Value) -> bool:
    return value.op is not None and value.op.name == "graph.materialize"


def _is_cheap(op: Op) -> bool:
    return bool(definition_of(op.name).pointwise) and op_cycles(op) == 1


def _is_cheap_to_read(image: Value, depth: int = _CHEAP_OPS) -> bool:
    """Whether every tap can afford to compute it again, from tensors in the same layout."""
    if (op := image.op) is None or op.name in _IN_MEMORY:
        return True
    is_cheap = (op.name == "graph.pad" and op["mode"] == "constant") or _is_cheap(op)
    return is_cheap and depth > 0 and all(_is_cheap_to_read(x, depth - 1) for x in op.operands)


def _is_reduced(value: Value, users: Mapping[Value, Sequence[Op]], steps: int = _CHEAP_OPS) -> bool:
    """In a fixed order. Integers may take any."""
    return any(
        (value.tensor.element.is_float and (reader.form == "reduction" or reader.row_axes))
        or (reader.pointwise and steps and _is_reduced(user.result, users, steps - 1))
        for user in users[value]
        for reader in [definition_of(user.name)]
    )


def _reduces_across_channels(op: Op, users: Mapping[Value, Sequence[Op]]) -> bool:
    """Whether it joins channels and pixels into rows that are then reduced, as a group norm does.
    The fixed order takes such a row channel by channel, so the channels have to come first."""
    if op.name not in RESHAPES or is_external(op) or keeps_channels(op, x := op.operands[0]):
        return False
    is_reduced = _is_reduced(op.result, users)
    is_image = x.tensor.rank > 2 and sizes.product(x.tensor.shape[2:]) != 1
    return is_reduced and is_image and not _is_stored(x)


def _last_rows(function: Function, joining: Op) -> Iterator[Value]:
    """What comes of those rows, where it is made an image again. The norm's kernel stores that,
    so that the one which turns the image has no group's statistics to look up."""
    rows, shape = {joining.result}, joining.result.tensor.shape
    for op in function.ops:
        if rows.isdisjoint(op.operands) or not passes_layout_on(op):
            continue
        if op.result.tensor.shape == shape:
            rows.add(op.result)
        elif op.name in RESHAPES and not _is_stored(op.operands[0]):
            yield op.operands[0]
