"""The language model example, on the published weights."""

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from examples.llm import generate
from tests.examples.minilm import download


@pytest.fixture(scope="module")
def tokenizer():
    pytest.importorskip("tokenizers")
    for file in "tokenizer.json", "model.safetensors", "config.json":
        download(generate.REPOSITORY, file)
    return generate.load_tokenizer()


@pytest.mark.parametrize(("weights", "cache"), [("q4_0", "f16"), ("bf16", "f32")])
def test_the_text_takes_other_weights(weights, cache):
    module = generate.decoder_for(weights)
    assert module.functions["linear"].arguments[1].tensor.element.name.endswith(weights)
    assert module.entry.arguments[-1].tensor.element.name == cache


def test_greedy_tokens_in_f32_are_those_of_transformers(tokenizer):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    folder = generate.Path(generate.download("config.json")).parent
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    constants = generate.download("model.safetensors")
    decoder = tensmith.compile(generate.decoder_for("f32"), constants=constants)
    # The second prompt is longer than a block of the online softmax.
    for question, count in ("Why is the sky blue?", 32), ("Count on: " + "1, 2, 3, " * 30, 4):
        prompt = tokenizer.encode(generate.chat(question)).ids
        conversation = generate.Conversation(decoder, len(prompt) + count - 1)
        reply = list(conversation.reply(prompt))
        assert len(reply) == count and conversation.caches[-1][:, -1].any()
        with torch.no_grad():  # each token is the likeliest after those before it
            logits = model(torch.tensor([prompt + reply[:-1]])).logits[0, -count:].numpy()
        assert reply == logits.argmax(-1).tolist()
    conversation.length -= 1
    np.testing.assert_allclose(conversation.read(reply[-2:-1]), logits[-1], atol=1e-3)


def test_the_command_answers_with_quantized_weights(tokenizer):
    pytest.importorskip("gguf")
    arguments = ["What is the capital of France?", "--tokens", "7"]
    result = CliRunner().invoke(generate.main, arguments)
    assert (result.exit_code, result.stdout) == (0, "The capital of France is Paris.\n")
