"""A builder asks a shape rule once for equal ops. That must change no op, and hide no error."""

import math

import numpy as np
import pytest

import tensmith
from tensmith.fuse.fusion import fuse
from tensmith.options import Options
from tensmith_dialect import builder as builders
from tensmith_dialect import sizes
from tensmith_dialect.errors import Location
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F32, TensorType

N, M = sizes.symbol("N"), sizes.symbol("M")


def tensor(*shape):
    return Value(TensorType(shape, F32))


@pytest.fixture
def asked(monkeypatch):
    """The names of the ops whose shape rule has run."""
    names, infer = [], builders.infer
    monkeypatch.setattr(builders, "infer", lambda name, *x: names.append(name) or infer(name, *x))
    return names


def test_equal_ops_keep_what_is_their_own(asked):
    b, ops = tensmith.Builder(), []
    for node in range(3):
        b.location, b.discardable = Location("model", node, 1), {"plan.nodes": [node]}
        ops.append(b.create("graph.add", [tensor(N, 4), tensor(M, 4)]))
        assert ops[-1].result.name is None
        ops[-1].result.name = f"sum{node}"
    assert asked == ["graph.add"]
    assert [op["plan.nodes"] for op in ops] == [(0,), (1,), (2,)]
    assert [op.location.line for op in ops] == [0, 1, 2]
    assert [[*map(str, op.conditions)] for op in ops] == [["N == M"]] * 3
    b.discardable = {}
    assert b.create("graph.add", [tensor(N, 4), tensor(M, 4)]).attributes == {}


@pytest.mark.parametrize("perm", [[True, False], [1.0, 0.0], [1, 1], "10"])
def test_an_attribute_that_only_equals_a_valid_one_is_refused(perm):
    b = tensmith.Builder()
    assert b.graph("transpose", tensor(2, 3), perm=[1, 0]).tensor.shape == (3, 2)
    for _ in range(2):
        with pytest.raises(tensmith.CompileError, match="transpose: "):
            b.graph("transpose", tensor(2, 3), perm=perm)


@pytest.mark.parametrize("nodes", ["1", [True], [1.0], 1])
def test_wrong_node_numbers_are_refused_at_their_op(nodes):
    b = tensmith.Builder()
    b.create("graph.exp", [tensor(3)], {"plan.nodes": [1]})
    b.location = Location("model", 7, 1)
    with pytest.raises(tensmith.CompileError, match=r"model:7:1: graph\.exp: 'plan\.nodes' must"):
        b.create("graph.exp", [tensor(3)], {"plan.nodes": nodes})


def test_a_list_in_place_of_a_type_is_refused():
    with pytest.raises(tensmith.CompileError, match=r"must be a tensor, not \[3, 5\]"):
        tensmith.Builder().graph("iota", type=[3, 5], axis=0)


@pytest.mark.parametrize("kind", [np.int64, float])
def test_a_shape_of_other_numbers_does_not_answer_for_one_of_integers(kind):
    rows = 7919 + (kind is float)
    assert tensor(kind(rows), 5).tensor.count == 5 * rows
    assert type(tensor(rows, 5).tensor.count) is int


def test_the_two_zeros_stay_apart():
    b = tensmith.Builder()
    norms = [b.graph("rms_norm", tensor(2), tensor(2), epsilon=x) for x in (0.0, -0.0, 0.0)]
    assert [math.copysign(1, x.op["epsilon"]) for x in norms] == [1, -1, 1]


def test_fusion_checks_the_scalars_of_a_repeated_layer_once(asked):
    def rules_run(layers):
        steps = "".join(
            f"%p{n} = graph.matmul %v{n}, %w  %v{n + 1} = graph.tanh %p{n}\n" for n in range(layers)
        )
        rows = "tensor<[N]x8xf32>"
        module = tensmith.parse(
            f"func.func @main(%v0: {rows}, %w: tensor<8x8xf32>) -> {rows} {{"
            f"{steps} return %v{layers} }}"
        )
        asked.clear()
        fused = fuse.run(module, Options())
        assert str(fused).count("kernel.contract") == layers
        return [name for name in asked if name != "kernel.compute"]

    assert rules_run(6) == rules_run(1) != []
