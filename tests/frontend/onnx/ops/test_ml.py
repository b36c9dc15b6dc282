import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import assert_as_onnx_runtime, normal, onnx

helper = onnx.helper
X = normal(9, 4).round(1)
HOLES = np.where(normal(9, 4, seed=1) > 1, np.nan, X)
IDS = np.array([[3, 7, 3, 9], [7, 3, -1, 7], [3, 7, 7, 3]])


def single(op, x, outputs=1, version=3, **attributes):
    names, domain = [f"y{at}" for at in range(outputs)], "ai.onnx.ml" * (op != "TfIdfVectorizer")
    node = helper.make_node(op, ["x"], names, domain=domain, **attributes)
    code = helper.np_dtype_to_tensor_dtype(x.dtype)
    inputs = [helper.make_tensor_value_info("x", code, ["N", x.shape[1]])]
    graph = helper.make_graph(
        [node], op, inputs, [*map(helper.make_empty_tensor_value_info, names)]
    )
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def forest(prefix, targets, modes, trees=5, depth=4, features=4, least=-1):
    """Trees of uneven depths."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def grow(tree, level, first):
        nodes.append(node := [tree, len(nodes) - first, "LEAF", 0, 0.0, 0, 0, 0])
        if level < depth and rng.random() > 0.15:
            test = [str(rng.choice(modes)), int(rng.integers(features)), round(rng.normal(), 1)]
            node[2:] = *test, grow(tree, level + 1, first), grow(tree, level + 1, first), level % 2
        else:
            weights.extend((tree, node[1], at, rng.uniform(least, 1) / 3) for at in range(targets))
        return node[1]

    for tree in range(trees):
        grow(tree, 0, len(nodes))
    names = "treeids nodeids modes featureids values truenodeids falsenodeids"
    names = [f"nodes_{x}" for x in (*names.split(), "missing_value_tracks_true")]
    names += [f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    columns = (*zip(*nodes, strict=True), *zip(*weights, strict=True))
    return dict(zip(names, map(list, columns), strict=True))


MODES = [f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
LINEAR = {"coefficients": normal(12).tolist(), "intercepts": [0.5, 0.0, -1.0]}
TWO = {"outputs": 2, "classlabels_int64s": [4, 6]}
GRAMS = {"pool_int64s": [7, 9, 3, 7, 3, 3, 3, 7, 3], "ngram_counts": [0, 2, 6], "max_skip_count": 1}
# fmt: off
CASES = [
    ("Scaler", X, {"offset": [1.0, 0, 2, 3], "scale": [2.0, 1, 0, -1]}),
    ("Normalizer", X, {"norm": "MAX"}),
    ("Normalizer", X * 0, {"norm": "L2"}),
    ("Imputer", HOLES, {"imputed_value_floats": [1.0, 2, 3, 4], "replaced_value_float": np.nan}),
    ("FeatureVectorizer", IDS, {"inputdimensions": [6]}),
    ("OneHotEncoder", IDS, {"cats_int64s": [7, 3]}),
    ("LabelEncoder", IDS, {"keys_int64s": [9, 3, 9, 4], "values_floats": [1.0, 2, 3, 4]}),
    ("LabelEncoder", HOLES, {"keys_floats": [np.nan, X[0, 0]], "values_int64s": [5, 6],
                             "version": 4}),
    ("TfIdfVectorizer", IDS, {**GRAMS, "min_gram_length": 1, "max_gram_length": 3, "mode": "TFIDF",
                              "ngram_indexes": [1, 0, 4, 2, 3], "weights": [1.0, 2, 3, 4, 5]}),
    ("LinearRegressor", X, {**LINEAR, "targets": 3}),
    ("LinearClassifier", X, {**LINEAR, "classlabels_ints": [5, 1, 3], "outputs": 2,
                             "post_transform": "SOFTMAX"}),
    ("TreeEnsembleRegressor", HOLES, {**forest("target", 2, MODES), "n_targets": 3,
                                      "aggregate_function": "MAX", "base_values": [1.0, 2, 0]}),
    ("TreeEnsembleRegressor", X, {**forest("target", 1, MODES[:1]), "n_targets": 1,
                                  "aggregate_function": "AVERAGE"}),
    ("TreeEnsembleClassifier", X, {**forest("class", 3, MODES[:2]), "classlabels_int64s": [5, 1, 3],
                                   "outputs": 2, "post_transform": "SOFTMAX_ZERO"}),
    ("TreeEnsembleClassifier", X, {**forest("class", 1, MODES[:1], least=-0.0), **TWO}),
    ("TreeEnsembleClassifier", X, {**forest("class", 1, MODES[:1], least=-0.0), **TWO,
                                   "base_values": [-0.5], "post_transform": "LOGISTIC"}),
    ("TreeEnsembleClassifier", X, {**forest("class", 1, MODES[:1]), **TWO, "base_values": [0.1],
                                   "post_transform": "LOGISTIC"}),
]
# fmt: on


@pytest.mark.parametrize(("op", "x", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_as_onnx_runtime(op, x, attributes):
    source = single(op, x, **attributes)
    assert_as_onnx_runtime(source, tensmith.compile(source), x=x)


def test_an_unknown_category_fails_the_call():
    program = tensmith.compile(single("OneHotEncoder", IDS, cats_int64s=[7, 3], zeros=0))
    assert program(IDS[2:]).sum() == 4
    with pytest.raises(tensmith.InputError, match="index"):
        program(IDS)


def test_a_tree_with_a_cycle_is_refused():
    tree = forest("target", 1, MODES[:1], trees=1)
    tree["nodes_truenodeids"][0] = 0
    with pytest.raises(tensmith.CompileError, match="its nodes form a cycle"):
        tensmith.compile(single("TreeEnsembleRegressor", X, n_targets=1, **tree))
