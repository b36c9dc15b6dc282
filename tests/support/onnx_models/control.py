"""Steps that branch, loop and keep sequences. Their bodies are drawn like any graph."""

import numpy as np
from onnx import helper

from tests.support.onnx_models.draft import BOOL, F32, I64
from tests.support.onnx_models.sizes import END, count, dim, mask_of, most, scalar, size, total

_MAX_DEPTH = 2


def _condition(g):
    match g.choose("flag", "size", "size", "data", "data"):
        case "flag" if g.depth == 0:
            return g.input([np.array(g.chance()) for _ in g.calls])
        case "size":
            n = scalar(g, size(g))
            return g.op(g.choose("Equal", "Less", "Greater"), n, int(g.choose(*n.arrays)))
    sum = total(g, g.pick(exact=True), F32)
    return g.Greater(sum, float(g.choose(*sum.arrays)))


def _some_steps(g):
    """Gives the last tensor that they make."""
    for _ in range(g.choose(0, 1, 1, 2, 3)):
        g.step()
    return next(x for x in g.pool[::-1] if not x.is_sequence)


def _with_rank(g, x, rank):
    if x.rank == rank:
        return x
    if rank == 0:
        return total(g, x, x.dtype)
    flat = g.Reshape(x, [-1])
    return g.Unsqueeze(flat, axes=[*range(1, rank)]) if rank > 1 else flat


def _changed(g, x, by):
    """A tensor of the type of `x` that depends on `by`, with no more bits than an input has."""
    if x.dtype == BOOL:
        return g.Xor(x, g.Greater(total(g, by, F32), 0))
    step = g.cast(g.Mod(total(g, by, I64), 5), x.dtype)
    return g.Mod(g.Add(x, step), 7, fmod=1) if g.chance(0.7) else g.Sub(step, x)


def branch(g):
    g.need(g.depth < _MAX_DEPTH)
    flag, like, is_alike = _condition(g), g.pick(exact=True), g.chance()
    bodies, noise = {}, 0
    for name, side in (("then_branch", True), ("else_branch", False)):
        # It is drawn for the calls that take it, and may fail for the others.
        inner = g.nested([call for call in g.calls if flag.samples[call] == side])
        y = _some_steps(inner)
        y = _changed(inner, like, y) if is_alike else inner.cast(y, like.dtype)
        results = [_with_rank(inner, y, like.rank), inner.Shape(y)]
        bodies[name], noise = inner.graph([], results), max(noise, results[0].noise)
    return g.If(flag, results=2, noises=[noise, 0], **bodies)[: g.choose(1, 1, 2)]


def squeeze_if_one(g):
    """PyTorch's `squeeze(axis)`, whose rank depends on a size."""
    x = g.pick(ranks=range(1, 5))
    axis, yes, no = g.axis(x), g.nested(), g.nested()
    g.fixed(x, axis)
    yes.calls = [call for call in g.calls if x.samples[call].shape[axis] == 1]
    g.need(yes.calls)
    squeezed, same = yes.graph([], [yes.Squeeze(x, axes=[axis])]), no.graph([], [x])
    y = g.If(g.Equal(dim(g, x, axis), 1), then_branch=squeezed, else_branch=same, noises=[x.noise])
    return g.Reshape(y, [-1]) if g.depth or g.chance() else y


def _carried(g, x, made, may_grow):
    """What the next step gets for `x`."""
    if x.is_sequence:
        return g.SequenceInsert(x, g.cast(made, x.dtype), g.choose(None, None, np.int64(0)))
    match g.choose("same", "same", "grown", "shrunk", "other") if may_grow and x.rank else "same":
        case "grown":
            axis = g.axis(x)
            return g.Concat(x, _changed(g, g.Slice(x, [-1], [END], [axis]), made), axis=axis)
        case "shrunk":
            return g.Slice(_changed(g, x, made), [1], [END], [g.axis(x)])
        case "other":
            other = g.Slice(_with_rank(g, made, x.rank), [0] * x.rank, [5] * x.rank)
            return g.cast(g.Mod(g.cast(other, I64), 7), x.dtype)
    return _changed(g, x, made)


def _state(g):
    return [g.pick(exact=True) for _ in range(g.choose(1, 1, 2))]


def loop(g):
    g.need(g.depth < _MAX_DEPTH)
    kind, initial = g.choose("for", "for", "break", "break", "while"), _state(g)
    is_long, is_sure = g.depth == 0 and g.chance(0.02), g.chance()
    trips = g.constant(300 if is_long else g.choose(1, 2, 3, 5), I64)
    trips = trips if is_sure or is_long else scalar(g, g.Sub(g.Mod(size(g), 7), g.choose(0, 0, 1)))
    start = g.constant(True) if is_sure or kind == "for" else _condition(g)
    if g.opset >= 13 and not is_long and g.chance(0.3):
        empty = g.SequenceEmpty(dtype=helper.np_dtype_to_tensor_dtype(initial[0].dtype))
        initial.append(empty if g.chance() else g.SequenceConstruct(initial[0]))
    inner = g.nested()
    inner.depth = _MAX_DEPTH if is_long else inner.depth
    on = inner.argument(start)
    number = inner.argument(trips, dict.fromkeys(g.calls, np.array(0)))
    carried = [inner.argument(x) for x in initial]
    if g.chance(0.4):  # it reads a row
        x = inner.pick(ranks=range(1, 5))
        at = inner.Mod(number, scalar(inner, most(inner, dim(inner, x, 0), [1])))
        inner.pool.append(inner.Gather(x, at))
    made = _some_steps(inner)
    exact = inner.pick(exact=True) if made.noise else made
    following = [_carried(inner, x, exact, not is_long) for x in carried]
    goes_on = on
    if kind != "for":
        inner.pool.append(following[0])
        goes_on = inner.Less(inner.Add(number, 1), trips)
        if g.chance(0.8):
            stop = inner.Equal(inner.Mod(total(inner, following[0], I64), 4), 0)
            goes_on = inner.And(goes_on, inner.Not(stop) if g.chance() else _condition(inner))
    rows = [g.choose(made, total(inner, made, made.dtype), number)] * g.chance()
    infos = [number.info([]), on.info([]), *(x.info() for x in carried)]
    results = g.Loop(
        g.choose(None, np.int64(END)) if kind == "while" else trips,
        None if kind == "for" and g.chance(0.3) else start,
        *initial,
        body=inner.graph(infos, [goes_on, *following, *rows]),
        results=len(initial) + len(rows),
        noises=[x.noise for x in (*following, *rows)],
    )
    if rows and not is_sure:
        # After no step, ONNX Runtime knows a stack's other sizes only as far as it can infer them.
        results[-1] = g.Reshape(results[-1], [-1])
    return [_joined(g, x) if x.is_sequence else x for x in results]


def scan(g):
    g.need(g.depth < _MAX_DEPTH)
    x, initial, inner = g.pick(ranks=range(1, 5), exact=True), _state(g), g.nested()
    axis = g.axis(x)
    g.fixed(x, axis)
    carried = [inner.argument(each) for each in initial]
    rows = {c: g.data(np.delete(x.samples[c].shape, axis).astype(int), x.dtype) for c in g.calls}
    row = inner.argument(x, rows)
    made = _some_steps(inner)
    following = [_changed(inner, each, row if made.noise else made) for each in carried]
    return g.Scan(
        *initial,
        x,
        body=inner.graph([each.info() for each in (*carried, row)], [*following, made], True),
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_input_directions=g.choose(None, [1]),
        scan_output_axes=g.choose(None, [g.axis(made, 1)]),
        scan_output_directions=g.choose(None, [1]),
        results=len(initial) + 1,
        noises=[each.noise for each in (*following, made)],
    )


def _joined(g, items):
    match g.choose("concat", "concat", "stack", "at", "length"):
        case "at":
            n = g.SequenceLength(items)
            at = g.Mod(scalar(g, size(g)), most(g, n, np.int64(1)))
            return g.SequenceAt(items, g.choose(at, np.int64(0), np.int64(-1)))
        case "length":
            return g.SequenceLength(items)
        case how:
            return g.ConcatFromSequence(items, axis=g.choose(0, -1), new_axis=int(how == "stack"))


def sequence(g):
    x = g.pick(ranks=range(1, 5))
    match g.choose("construct", "unbind", "chunks"):
        case "construct":
            items = g.SequenceConstruct(x, g.cast(g.pick(ranks=[x.rank]), x.dtype))
        case "unbind":
            items = g.SplitToSequence(x, axis=g.axis(x), keepdims=g.choose(0, 1))
        case _:
            each = np.int64(2) if g.chance(0.7) else scalar(g, g.Add(count(g), 1))
            items = g.SplitToSequence(x, each, axis=g.axis(x))
    match g.choose("insert", "erase", "map", "none", "none"):
        case "insert":
            items = g.SequenceInsert(items, g.SequenceAt(items, np.int64(-1)), np.int64(0))
        case "erase":
            items = g.SequenceErase(items, g.choose(None, np.int64(0)))
        case "map":
            inner = g.nested()
            item = inner.argument(x)
            body = inner.graph([item.info()], [inner.cast(mask_of(inner, item), x.dtype)])
            items = g.SequenceMap(items, body=body)
    return _joined(g, items)


STEPS = (branch, branch, squeeze_if_one, loop, loop, loop, scan, sequence)
