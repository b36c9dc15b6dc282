"""MiniLM as WGSL: on the device, and in the example page."""

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from examples.web import build
from tests.examples import minilm
from tests.examples.minilm import ENCODER, SENTENCES

_SETTLED = """async () => {
  while (document.body.dataset.state === "busy") await new Promise((go) => setTimeout(go, 50));
  return [document.body.dataset.state, document.getElementById("status").textContent];
}"""
_LISTEN = """() => {
  document.addEventListener("embedded", ({ detail }) => (globalThis.embedded = detail));
  document.getElementById("query").select();
}"""


@pytest.fixture(scope="module")
def on_cpu():
    encoder = tensmith.compile(ENCODER, constants=minilm.weights())
    return lambda sentences: encoder(**minilm.tokenize(sentences))


@pytest.mark.sampled(10**6)
@pytest.mark.parametrize("form", ["text", "onnx"])
def test_the_device_embeds_a_sentence(webgpu, on_cpu, form):
    if form == "onnx":
        pytest.importorskip("onnx")
        model = minilm.download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        encoder = tensmith.compile(model, device="webgpu")
    else:
        encoder = tensmith.compile(ENCODER, constants=minilm.weights(), device="webgpu")
    results = encoder(**minilm.tokenize(SENTENCES[:1]))
    hidden = results[0] if form == "text" else results
    np.testing.assert_allclose(hidden, on_cpu(SENTENCES[:1])[0], rtol=0, atol=2e-5, equal_nan=False)


@pytest.mark.sampled(10**6)
def test_the_page_embeds_what_is_typed(browser, on_cpu):
    minilm.weights(), minilm.tokenize(SENTENCES)  # or it skips
    result = CliRunner().invoke(build.main, [str(browser.root / "web")], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    browser.visit("web/")
    try:
        assert browser.call(_SETTLED)[0] == "ready"
        browser.call(_LISTEN)
        browser.send("Input.insertText", text=(typed := "My kitten is napping <b>outside"))
        assert browser.call(_SETTLED)[0] == "ready"
        text, vector = browser.call("() => [embedded.text, [...embedded.vector]]")
        assert text == typed
        np.testing.assert_allclose(vector, on_cpu([typed])[1][0], rtol=0, atol=1e-5)
        best = browser.call("() => document.querySelector('#ranking span').textContent")
        assert best == "The cat sleeps in the sun."

        browser.send("Input.insertText", text=" word" * 600)
        state, message = browser.call(_SETTLED)
        assert state == "failed" and "of at most 512" in message

        texts = [*SENTENCES, "", "ΟΔΟΣ İstanbul ß", "a\u200bb\tc\x07 $1+2=3 «x» 🙂 y", "z" * 101]
        ids = browser.call(
            """async (texts) => {
              const { tokenize } = await import("./tokenizer.js");
              const response = await fetch("vocabulary.json");
              const numbers = new Map(Object.entries(await response.json()));
              return texts.map((text) => tokenize(text, numbers).map((x) => numbers.get(x)));
            }""",
            texts,
        )
        assert ids == [minilm.tokenize([text])["input_ids"][0].tolist() for text in texts]
    finally:
        browser.visit()
