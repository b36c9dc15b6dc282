"""Linear models, and what all predictors do with their scores."""

from __future__ import annotations

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith.frontend.source import Unsupported
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F32, I64, Array
from tensmith_dialect.views import shown_below

from .attributes import ML, array_in

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_COUNTS_AS_ZERO = 1e-7  # for ONNX Runtime's SOFTMAX_ZERO


def as_rows(g: Graph, x: Value) -> Value:
    if x.tensor.rank not in (1, 2):
        raise CompileError(f"it takes rows of features, not a {x.type}")
    return g.unsqueeze(x, axes=[0]) if x.tensor.rank == 1 else x


def transformed(g: Graph, scores: Value, transform: str) -> Value:
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return g.sigmoid(scores)
        case "SOFTMAX":
            return g.softmax(scores, axis=1)
        case "SOFTMAX_ZERO":
            is_zero = g.compare(g.abs(scores), _COUNTS_AS_ZERO, kind="le")
            return g.softmax(g.select(is_zero, -np.inf, scores), axis=1)
    raise Unsupported(f"the post_transform '{transform}' is not supported")


def label_at(g: Graph, labels: Array, index: Value) -> Value:
    flat = g.shaped(g.to(index, I64), index.tensor.shape[:1])
    return g.gather(g.literal(labels), shown_below(g, flat, len(labels)))


def _scores(g: Graph, n: Node, x: Value, count: int) -> Value:
    weights = array_in(g, n, "coefficients").reshape(count, -1)
    y = g.matmul(g.to(as_rows(g, x), F32), g.literal(weights.T.copy()))
    return g.add(y, g.literal(array_in(g, n, "intercepts"))) if n["intercepts"] else y


@imports(f"{ML}.LinearRegressor")
def _linear_regressor(g: Graph, n: Node, x: Value) -> Value:
    return transformed(g, _scores(g, n, x, n["targets"]), n["post_transform"])


@imports(f"{ML}.LinearClassifier")
def _linear_classifier(g: Graph, n: Node, x: Value) -> list[Value]:
    labels = array_in(g, n, "classlabels_ints")
    scores = _scores(g, n, x, len(n["intercepts"] or labels))
    if scores.tensor.shape[1] != len(labels):
        raise Unsupported("one score for two classes is not supported")
    best = g.reduce(scores, kind="argmax", axes=[1])
    return [label_at(g, labels, best), transformed(g, scores, n["post_transform"])]
