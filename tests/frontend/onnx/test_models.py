"""Pretrained models, against ONNX Runtime."""

import importlib.util

import numpy as np
import pytest

import tensmith
from benchmarks.exports import EXPORTS
from tests.examples import minilm
from tests.frontend.onnx.texts import normal, onnx_runtime

MINILM = "Xenova/all-MiniLM-L6-v2"


def exported(name):
    for package in ("transformers", "onnxscript", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"it needs {package}")
    minilm.download(EXPORTS[name].repository, "model.safetensors")
    return EXPORTS[name].path()


def assert_matches(path, calls, blocked_attentions):
    """One compilation serves all the calls, and nothing is left spelled out."""
    program, theirs = tensmith.compile(path), onnx_runtime(path)
    for inputs in calls:
        (expected,) = theirs(**inputs)
        # A language model's logits reach 100, where 1e-4 is only 13 steps of an f32.
        np.testing.assert_allclose(program(**inputs), expected, rtol=2e-6, atol=1e-4)
    assert len(program.variants) == 1
    ops = [group["op"] for group in program.plan["groups"]]
    assert ops.count("attend") == blocked_attentions
    assert {"erf", "tanh", "sqrt", "softmax", "is_nan"}.isdisjoint(ops)


def test_minilm():
    calls = [minilm.tokenize(texts) for texts in (minilm.SENTENCES, [""], ["word " * 510])]
    assert_matches(minilm.download(MINILM, "onnx/model.onnx"), calls, 6)


def test_quantized_minilm():
    path, tokens = (
        minilm.download(MINILM, "onnx/model_quantized.onnx"),
        minilm.tokenize(minilm.SENTENCES),
    )
    ours, theirs = (
        np.einsum("bsd,bs->bd", hidden, tokens["attention_mask"])
        for hidden in (tensmith.compile(path)(**tokens), *onnx_runtime(path)(**tokens))
    )
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    assert (np.vecdot(ours, theirs) / lengths).min() >= 0.99


@pytest.mark.parametrize(("name", "attentions"), [("resnet50", 0), ("vit", 12)])
def test_an_image_classifier(name, attentions):
    calls = [{"pixel_values": normal(batch, 3, 224, 224)} for batch in (1, 3)]
    assert_matches(exported(name), calls, attentions)


def test_distilgpt2():
    ids = np.random.default_rng(0).integers(0, 50257, (3, 70))
    padded = (np.arange(70) >= np.array([[0], [9], [69]])).astype(np.int64)
    calls = [
        {"input_ids": ids, "attention_mask": padded},
        {"input_ids": ids[:1, :1], "attention_mask": padded[:1, :1]},
    ]
    assert_matches(exported("distilgpt2"), calls, 6)
