"""Ops that prepare features."""

from __future__ import annotations

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F32, I64, Array, TensorType
from tensmith_dialect.views import resized, shown_below

from .attributes import ML, array_in


def _matches(g: Graph, x: Value, key: Value) -> Value:
    is_equal = g.compare(x, key, kind="eq")
    return (
        g.or_(is_equal, g.and_(g.is_nan(x), g.is_nan(key)))
        if x.tensor.element.is_float
        else is_equal
    )


@imports(f"{ML}.ArrayFeatureExtractor")
def _extract(g: Graph, n: Node, x: Value, index: Value) -> Value:
    rows = g.unsqueeze(x, axes=[0]) if x.tensor.rank == 1 else x
    return g.gather(rows, g.shaped(index, (index.tensor.count,)), axis=-1)


@imports(f"{ML}.Binarizer")
def _binarize(g: Graph, n: Node, x: Value) -> Value:
    wide = x if x.tensor.element.is_float else g.to(x, F32)
    return g.to(g.compare(wide, n["threshold"], kind="gt"), x.tensor.element)


@imports(f"{ML}.FeatureVectorizer")
def _vectorize(g: Graph, n: Node, *inputs: Value) -> Value:
    def rows(x: Value, width: int) -> Value:
        first, *rest = x.tensor.shape if x.tensor.rank > 1 else (1, *x.tensor.shape)
        return resized(g, g.shaped(g.to(x, F32), (first, sizes.product(rest))), 1, width)

    widths = n["inputdimensions"] or []
    return g.concat(*(rows(*pair) for pair in zip(inputs, widths, strict=True)), axis=1)


@imports(f"{ML}.Imputer")
def _impute(g: Graph, n: Node, x: Value) -> Value:
    element = x.tensor.element
    kind = "float" if element.is_float else "int64"
    values = g.literal(array_in(g, n, f"imputed_value_{kind}s").astype(element.dtype))
    return g.select(_matches(g, x, g.scalar(n[f"replaced_value_{kind}"], element)), values, x)


@imports(f"{ML}.Normalizer")
def _normalize(g: Graph, n: Node, x: Value) -> Value:
    kinds = {"MAX": "max", "L1": "sum", "L2": "l2"}
    if n["norm"] not in kinds:
        raise CompileError(f"it has no norm '{n['norm']}'")
    x = g.to(x, F32)
    norm = g.reduce(g.abs(x) if n["norm"] == "L1" else x, kind=kinds[n["norm"]], axes=[-1])
    return g.div(x, g.select(g.compare(norm, 0, kind="eq"), 1, norm))


@imports(f"{ML}.Scaler")
def _scale(g: Graph, n: Node, x: Value) -> Value:
    offset, scale = (g.literal(array_in(g, n, name)) for name in ("offset", "scale"))
    return g.mul(g.sub(g.to(x, F32), offset), scale)


@imports(f"{ML}.OneHotEncoder")
def _one_hot(g: Graph, n: Node, x: Value) -> Value:
    categories = g.literal(array_in(g, n, "cats_int64s"))
    is_hot = g.compare(g.unsqueeze(g.to(x, I64), axes=[-1]), categories, kind="eq")
    if n["zeros"]:
        return g.to(is_hot, F32)
    # An unknown category fails the call, as the index 1 into one element does.
    unknown = g.sub(1, g.reduce(g.to(is_hot, I64), kind="max", axes=[-1]))
    return g.mul(g.to(is_hot, F32), g.gather(g.literal(np.ones(1, np.float32)), unknown))


def _found(g: Graph, keys: Array, x: Value) -> Value:
    """Where each of x is among distinct, sorted keys, or else their number. It bisects."""
    if not (count := len(keys)):
        return g.filled(0, TensorType(x.tensor.shape, I64))
    table, at = g.literal(keys), g.filled(0, TensorType(x.tensor.shape, I64))
    for bit in reversed(range((count - 1).bit_length())):
        further = shown_below(g, g.add(at, 1 << bit), count)
        at = g.select(g.compare(g.gather(table, further), x, kind="le"), further, at)
    if x.tensor.element.is_float:  # it sorts last
        at = g.select(g.is_nan(x), count - 1, at)
    return g.select(_matches(g, g.gather(table, shown_below(g, at, count)), x), at, count)


@imports(f"{ML}.LabelEncoder")
def _encode_labels(g: Graph, n: Node, x: Value) -> Value:
    """Of two equal keys the first counts, as in ONNX Runtime."""
    keys = array_in(g, n, "keys_int64s", "keys_floats", "keys_tensor")
    values = array_in(g, n, "values_int64s", "values_floats", "values_tensor")
    if keys.shape != values.shape:
        raise CompileError(f"it has {keys.size} keys, and {values.size} values")
    default = array_in(
        g, n, "default_tensor", f"default_{'float' if values.dtype.kind == 'f' else 'int64'}"
    )
    keys, first = np.unique(keys, return_index=True)
    table = np.append(values[first], default.astype(values.dtype))
    return g.gather(g.literal(table), shown_below(g, _found(g, keys, x), len(table)))


@imports("TfIdfVectorizer")
def _tf_idf(g: Graph, n: Node, x: Value) -> Value:
    """A token becomes its rank among those of the pool, and a longer gram the rank of its pair of a
    shorter gram and a token. So each look-up is a search of integers."""
    pool, columns = array_in(g, n, "pool_int64s"), array_in(g, n, "ngram_indexes")
    if n["mode"] not in ("TF", "IDF", "TFIDF") or x.tensor.rank not in (1, 2):
        raise CompileError(f"it cannot take a {x.type} in the mode '{n['mode']}'")
    *batch, length = x.tensor.shape
    words, width, rows = np.unique(pool), int(columns.max()) + 1, sizes.product(batch)
    tokens, radix = _found(g, words, g.shaped(g.to(x, I64), (rows, length))), len(words) + 1
    counts, done = g.filled(0, TensorType((rows, width + 1), F32)), 0
    for size, listed in enumerate(np.split(pool, n["ngram_counts"])[1:], 1):
        grams = np.searchsorted(words, listed).reshape(-1, size)
        own, done = columns[done : done + len(grams)], done + len(grams)
        if not (len(grams) and n["min_gram_length"] <= size <= n["max_gram_length"]):
            continue
        for stride in range(1, 2 + n["max_skip_count"] * (size > 1)):
            ranks, seen = np.zeros(len(grams), np.int64), g.filled(0, tokens.tensor)
            for place in range(size):
                ahead = g.pad(tokens, len(words), axes=[1], pads=[0, place * stride])
                token = g.part(ahead, 1, place * stride, place * stride + length)
                keys, ranks = np.unique(ranks * radix + grams[:, place], return_inverse=True)
                seen = _found(g, keys, g.add(g.mul(seen, radix), token))
            places = np.full(len(keys) + 1, width)  # a spare column counts all other grams
            places[ranks] = own
            index = g.gather(g.literal(places), shown_below(g, seen, len(places)))
            ones = g.filled(1, TensorType(index.tensor.shape, F32))
            counts = g.scatter_elements(counts, index, ones, axis=1, reduction="add")
    y = g.shaped(g.part(counts, 1, 0, width), (*batch, width))
    if n["mode"] == "TF":
        return y
    weights = np.ones(width, np.float32)
    weights[columns] = array_in(g, n, "weights", default=np.ones(1))
    return g.mul(g.min(y, 1) if n["mode"] == "IDF" else y, g.literal(weights))
