"""Ensembles of decision trees. Every row descends every tree at once, a level in each step."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith.frontend.source import Unsupported
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F32, I32, Array, float_for

from .attributes import ML, array_in
from .predictors import TRANSFORMS, as_rows, label_at, transformed

# How a feature can lie to a threshold. A node's test is the set of those that take its true branch.
_BELOW, _EQUAL, _ABOVE, _MISSING = 1, 2, 4, 8
_TESTS = {
    "BRANCH_LEQ": _BELOW | _EQUAL,
    "BRANCH_LT": _BELOW,
    "BRANCH_GTE": _ABOVE | _EQUAL,
    "BRANCH_GT": _ABOVE,
    "BRANCH_EQ": _EQUAL,
    "BRANCH_NEQ": _BELOW | _ABOVE | _MISSING,
    "BRANCH_MEMBER": _EQUAL,
    "LEAF": 0,
}
_MEMBER = 6
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


@dataclass(frozen=True)
class _Forest:
    """An entry for each node. Both of a leaf's `children`, the false and the true, are itself."""

    roots: Array
    features: Array
    thresholds: Array
    tests: Array
    children: Array
    # Each weight's leaf and target.
    leaves: Array
    targets: Array
    weights: Array

    def depth(self) -> int:
        level = self.roots
        for depth in range(len(self.children) + 1):
            inner = level[(self.children[level] != level[:, None]).any(axis=1)]
            if not inner.size:
                return depth
            level = np.unique(self.children[inner])
        raise CompileError("its nodes form a cycle")


def _tests(g: Graph, n: Node, modes: Array) -> Array:
    tracks = array_in(g, n, "nodes_missing_value_tracks_true", default=np.zeros(len(modes)))
    return np.array([*_TESTS.values()], np.int32)[modes] | np.where(tracks, _MISSING, 0)


def _numbered(g: Graph, n: Node, prefix: str) -> _Forest:
    """From the first form, in which a node goes by its tree's number and its own."""
    trees, ids = array_in(g, n, "nodes_treeids"), array_in(g, n, "nodes_nodeids")
    places = {pair: at for at, pair in enumerate(zip(trees.tolist(), ids.tolist(), strict=True))}

    def located(trees: Array, ids: Array) -> Array:
        return np.array([places[pair] for pair in zip(trees.tolist(), ids.tolist(), strict=True)])

    modes = np.array([[*_TESTS].index(mode) for mode in n["nodes_modes"]])
    is_leaf = modes == len(_TESTS) - 1
    sides = (array_in(g, n, f"nodes_{side}nodeids") for side in ("false", "true"))
    return _Forest(
        np.unique(trees, return_index=True)[1],
        np.where(is_leaf, 0, array_in(g, n, "nodes_featureids")),
        array_in(g, n, "nodes_values_as_tensor", "nodes_values"),
        _tests(g, n, modes),
        np.stack([located(trees, np.where(is_leaf, ids, side)) for side in sides], axis=1),
        located(array_in(g, n, f"{prefix}_treeids"), array_in(g, n, f"{prefix}_nodeids")),
        array_in(g, n, f"{prefix}_ids"),
        array_in(g, n, f"{prefix}_weights_as_tensor", f"{prefix}_weights"),
    )


def _positional(g: Graph, n: Node) -> _Forest:
    """From TreeEnsemble. The leaves follow its nodes, and a set becomes a chain of tests."""
    modes, weights = array_in(g, n, "nodes_modes"), array_in(g, n, "leaf_weights")
    leaves = len(modes) + np.arange(len(weights))
    sides = (
        array_in(g, n, f"nodes_{side}nodeids") + len(modes) * array_in(g, n, f"nodes_{side}leafs")
        for side in ("false", "true")
    )
    given = array_in(g, n, "nodes_featureids"), array_in(g, n, "nodes_splits"), _tests(g, n, modes)
    nodes = [[*node] for node in zip(*given, *sides, strict=True)]
    nodes += ([0, 0, 0, leaf, leaf] for leaf in leaves)
    members = array_in(g, n, "membership_values", default=np.zeros(0))
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    for at in np.flatnonzero(modes == _MEMBER):
        (feature, _, test, false, true), values = nodes[at], sets.pop(0)
        for member in values[~np.isnan(values)]:
            nodes.append([feature, member, test, false, true])
            false = len(nodes) - 1
        nodes[at] = [feature, 0, test & _MISSING, false, true]
    features, thresholds, tests, *children = map(np.array, zip(*nodes, strict=True))
    roots, targets = array_in(g, n, "tree_roots"), array_in(g, n, "leaf_targetids")
    return _Forest(
        roots, features, thresholds, tests, np.stack(children, 1), leaves, targets, weights
    )


def _descended(g: Graph, forest: _Forest, x: Value) -> Value:
    """[trees, rows] of leaves."""
    (rows, width), count = x.tensor.shape, len(forest.children)
    if forest.features.min() < 0 or not g.at_least(width, int(forest.features.max()) + 1, True):
        raise CompileError(f"its trees read a feature that a {x.type} lacks")
    if min(forest.children.min(), forest.roots.min()) < 0:
        raise CompileError("a node's number is negative")
    columns, inner = g.transpose(x), forest.tests[forest.children[:, 0] != np.arange(count)]

    def step(number: Value, node: Value) -> list[Value]:
        def entry(table: Array, at: Value = node) -> Value:
            return g.gather(g.literal(table), g.clamp(at, 0, len(table) - 1))

        feature = g.clamp(entry(forest.features.astype(np.int32)), 0, int(forest.features.max()))
        value = g.gather_elements(columns, feature, axis=0)
        threshold = entry(forest.thresholds.astype(x.tensor.element.dtype))
        outcome = g.scalar(_MISSING, I32)
        for kind, bit in ("lt", _BELOW), ("eq", _EQUAL), ("gt", _ABOVE):
            outcome = g.select(g.compare(value, threshold, kind=kind), bit, outcome)
        test = int(inner[0]) if len({*inner}) == 1 else entry(forest.tests.astype(np.int32))
        side = g.to(g.compare(g.and_(outcome, test), 0, kind="ne"), I32)
        return [entry(forest.children.astype(np.int32).ravel(), g.add(g.add(node, node), side))]

    roots = g.literal(forest.roots.astype(np.int32)[:, None])
    start = g.broadcast(roots, shape=(len(forest.roots), rows))
    return g.clamp(g.repeat(forest.depth(), [start], step)[0], 0, count - 1)


def _scores(g: Graph, forest: _Forest, x: Value, targets: int, aggregate: str) -> Value:
    """[rows, targets]. A target that no tree has a weight for is 0."""
    if aggregate not in _AGGREGATES:
        raise CompileError(f"it has no aggregate_function '{aggregate}'")
    x = g.to(as_rows(g, x), element := float_for(x.tensor.element))
    joins = {"MIN": (np.minimum, np.inf, "min"), "MAX": (np.maximum, -np.inf, "max")}
    join, nothing, kind = joins.get(aggregate, (np.add, 0, "sum"))
    table = np.full((len(forest.children), targets), nothing, element.dtype)
    join.at(table, (forest.leaves, forest.targets), forest.weights)
    weights = g.gather(g.literal(table), _descended(g, forest, x))
    y = g.reduce(weights, kind=kind, axes=[0], keepdims=False)
    y = g.select(g.compare(y, nothing, kind="eq"), 0, y) if nothing else y
    return g.div(y, len(forest.roots)) if aggregate == "AVERAGE" else y


def _with_base(g: Graph, n: Node, scores: Value) -> Value:
    base = array_in(g, n, "base_values_as_tensor", "base_values", default=np.zeros(1))
    return g.to(g.add(scores, g.literal(base.astype(scores.tensor.element.dtype))), F32)


@imports(f"{ML}.TreeEnsemble")
def _ensemble(g: Graph, n: Node, x: Value) -> Value:
    y = _scores(g, _positional(g, n), x, n["n_targets"], _AGGREGATES[n["aggregate_function"]])
    return g.to(transformed(g, y, TRANSFORMS[n["post_transform"]]), x.tensor.element)


@imports(f"{ML}.TreeEnsembleRegressor")
def _regressor(g: Graph, n: Node, x: Value) -> Value:
    y = _scores(g, _numbered(g, n, "target"), x, n["n_targets"], n["aggregate_function"])
    return transformed(g, _with_base(g, n, y), n["post_transform"])


@imports(f"{ML}.TreeEnsembleClassifier")
def _classifier(g: Graph, n: Node, x: Value) -> list[Value]:
    """ONNX does not say what one score means for two classes. To ONNX Runtime it is the second's
    probability if no weight is negative, and else its margin. A logistic transform takes either
    for a logit."""
    labels, forest = array_in(g, n, "classlabels_int64s"), _numbered(g, n, "class")
    if len(labels) > 2:
        scores = _with_base(g, n, _scores(g, forest, x, len(labels), "SUM"))
        best = g.reduce(scores, kind="argmax", axes=[1])
        return [label_at(g, labels, best), transformed(g, scores, n["post_transform"])]
    score = _with_base(g, n, _scores(g, replace(forest, targets=0 * forest.targets), x, 1, "SUM"))
    is_one = len(labels) == 2 and not forest.targets.any() and score.tensor.shape[1] == 1
    if not is_one or n["post_transform"] not in ("NONE", "LOGISTIC"):
        raise Unsupported(
            "for two classes, only one score that is left as it is or logistic is supported"
        )
    is_margin = bool(forest.weights.min() < 0)
    is_logit = is_margin or n["post_transform"] == "LOGISTIC"
    scores = g.concat(g.neg(score) if is_logit else g.sub(1, score), score, axis=1)
    label = label_at(g, labels, g.compare(score, 0 if is_margin else 0.5, kind="gt"))
    return [label, transformed(g, scores, n["post_transform"])]
