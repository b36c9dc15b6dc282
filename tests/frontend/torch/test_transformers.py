"""Architectures of `transformers`, small and with random weights, under `torch.compile`."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.support.torch_compile import assert_close, compiled  # noqa: E402

_STACK = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
_ENCODER = {**_STACK, "intermediate_size": 96, "vocab_size": 99}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
_BOTH = {"d_model": 64, "vocab_size": 99, "pad_token_id": 0}
_BOTH |= {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 96))
}
_PIXELS = {"image_size": 32, "patch_size": 4}


def text(batch=2, length=12):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, -3:] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


def translation():
    return text() | {"decoder_input_ids": torch.randint(3, 99, (2, 5))}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def spectra():
    return {"input_features": torch.randn(2, 8, 40), "decoder_input_ids": text()["input_ids"]}


def sound():
    return {"input_values": torch.randn(2, 400)}


ARCHITECTURES = {
    "bert": (text, _ENCODER),
    "gpt2": (text, {"n_embd": 64, "n_layer": 1, "n_head": 4, "vocab_size": 99}),
    "resnet": (image, {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [1, 1]}),
    "vit": (image, {**_STACK, **_PIXELS, "intermediate_size": 96}),
    "bart": (translation, _BOTH),
    "clip_vision_model": (image, {**_STACK, **_PIXELS, "intermediate_size": 96}),
    "convnext": (image, {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}),
    "deberta-v2": (text, {**_ENCODER, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "gemma2": (text, {**_DECODER, "num_hidden_layers": 2, "sliding_window": 4}),
    "gpt_neox": (text, _ENCODER),
    "llama": (text, _DECODER),
    "mobilenet_v2": (image, {"depth_multiplier": 0.35, "initializer_range": 0.2}),
    "modernbert": (text, {**_ENCODER, "num_hidden_layers": 2, "pad_token_id": 0}),
    "qwen3": (text, _DECODER),
    "swin": (
        image,
        {**_PIXELS, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4},
    ),
    "t5": (translation, {"d_model": 64, "d_ff": 96, "num_layers": 1, "vocab_size": 99}),
    "wav2vec2": (
        sound,
        {
            **_ENCODER,
            "conv_dim": [16, 16],
            "conv_stride": [5, 2],
            "conv_kernel": [10, 3],
            "num_conv_pos_embeddings": 16,
        },
    ),
    "whisper": (spectra, {**_BOTH, "num_mel_bins": 8, "max_source_positions": 20}),
}


def model_of(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name][1])
    return transformers.AutoModel.from_config(config).eval()


@pytest.mark.sampled(6, 9, always=True)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_runs_in_generated_code(name):
    model, inputs = model_of(name), ARCHITECTURES[name][0]()
    fast, programs = compiled(model)
    with torch.no_grad():
        assert_close(fast(**inputs).last_hidden_state, model(**inputs).last_hidden_state)
    (program,) = programs
    assert all(key.startswith("generated/") for key in program.plan["capsules"])
    if model.config._attn_implementation == "sdpa":
        assert any("attend" in key for key in program.plan["capsules"])


@pytest.mark.sampled(31, always=True)
@pytest.mark.parametrize("name", ["llama", "bert", "gpt2"])
def test_one_program_takes_any_batch_and_length(name):
    fast, programs = compiled(model := model_of(name), dynamic=True)
    with torch.no_grad():
        for inputs in (text(2, 12), text(3, 7), text(5, 33)):
            assert_close(fast(**inputs).last_hidden_state, model(**inputs).last_hidden_state)
    assert len(programs) == 1
