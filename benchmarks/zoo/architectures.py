"""Architectures from `transformers` configurations, with random weights.

Layers have their published widths, but there are only a few of them, and vocabularies stop at
32,000. Mixtral's are a quarter as wide. Both of PyTorch's exporters take part.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.workload import Draw, integers, normal

from .model import Model, model
from .tracing import calibrated, image, step, text, trace, trace_step

_TARGET = 1.0
_VOCABULARY = 32000


def untrained(name: str, **settings: Any) -> Any:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings)).eval()


def _whole(
    name: str,
    kind: str,
    inputs: Mapping[str, Draw],
    free: Mapping[int, str],
    dynamo: bool = False,
    **settings: Any,
) -> Model:
    """A model without a cache. The axes that are `free` are so in each of its inputs."""

    def forward(network: Any, *tensors: Any) -> Any:
        named = dict(zip(inputs, tensors, strict=True))
        return (network(*tensors) if "x" in named else network(**named))[0]

    def write(path: Path) -> None:
        import torch

        network = untrained(kind, **settings)
        network.config.use_cache = False
        if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules()):
            calibrated(network)
        # An exporter takes an example's size of 1 for a constant.
        batch = 2 if 0 in free else 1
        examples = {n: lambda r, draw=draw: draw(r).repeat(batch, 0) for n, draw in inputs.items()}
        axes = {
            n: {a: f"{size}_decoded" if a and "decoder" in n else size for a, size in free.items()}
            for n in inputs
        }
        trace(path, network, forward, examples, axes, dynamo)

    return model(name, write, inputs, _TARGET)


def _text(name: str, kind: str, length: int = 128, **settings: Any) -> Model:
    return _whole(name, kind, text(1, length), {0: "B", 1: "T"}, vocab_size=_VOCABULARY, **settings)


def _translator(name: str, kind: str, **settings: Any) -> Model:
    inputs = text(1, 128) | {"decoder_input_ids": integers(1, 32, low=3, high=20000)}
    return _whole(name, kind, inputs, {0: "B", 1: "T"}, vocab_size=_VOCABULARY, **settings)


def _speech(name: str, kind: str, **settings: Any) -> Model:
    return _whole(name, kind, {"input_values": normal(1, 48000)}, {0: "B", 1: "S"}, **settings)


def _vision(name: str, kind: str, side: int = 224, **settings: Any) -> Model:
    return _whole(name, kind, image(side, side), {0: "B"}, **settings)


def _decoder(
    name: str, kind: str, heads: int, width: int, dynamo: bool = False, **settings: Any
) -> Model:
    """One step after 1,000 tokens. `heads` and `width` are those of the keys."""

    def write(path: Path) -> None:
        decoder = untrained(kind, vocab_size=_VOCABULARY, num_hidden_layers=2, **settings)
        trace_step(path, decoder, 2, heads, width, dynamo)

    return model(name, write, step(2, heads, width, past=1000), _TARGET)


def _widths(hidden: int, inner: int, heads: int, **more: Any) -> dict[str, Any]:
    return {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads} | more


_TWO = {"num_hidden_layers": 2}
_BASE = _widths(768, 3072, 12) | _TWO
_STACKS = {"encoder_layers": 2, "decoder_layers": 2}
_ALL = (
    _text("albert", "AlbertModel", **_BASE),
    _text(
        "deberta",
        "DebertaV2Model",
        **_BASE,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        position_biased_input=False,
    ),
    _text("mobilebert", "MobileBertModel", num_hidden_layers=4),
    _text("modernbert", "ModernBertModel", 512, dynamo=True, num_hidden_layers=3, pad_token_id=0),
    _text("mpnet", "MPNetModel", **_TWO),
    _whole(
        "longformer",
        "LongformerModel",
        text(1, 1024),
        {},  # tracing pins its chunks
        **_TWO,
        max_position_embeddings=4098,
    ),
    _translator("t5", "T5ForConditionalGeneration", num_layers=2),
    _translator("bart", "BartForConditionalGeneration", **_STACKS),
    _whole(
        "whisper",
        "WhisperForConditionalGeneration",
        {"input_features": normal(1, 80, 3000), "decoder_input_ids": integers(1, 16, high=20000)},
        {0: "B"},
        dynamo=True,
        **_STACKS,
    ),
    _speech("wav2vec2", "Wav2Vec2ForCTC", **_TWO),
    _speech("wavlm", "WavLMModel", **_TWO, feat_extract_norm="layer", do_stable_layer_norm=True),
    _vision("swin", "SwinForImageClassification", depths=[2, 2, 2, 2], num_labels=100),
    _vision("beit", "BeitModel", **_TWO, use_relative_position_bias=True),
    _vision("dinov2", "Dinov2Model", dynamo=True, **_TWO, image_size=518, patch_size=14),
    _vision("clip", "CLIPVisionModel", dynamo=True, **_TWO),
    _vision("mobilevit", "MobileViTForImageClassification", 256, num_labels=100),
    _vision("levit", "LevitForImageClassification", depths=[2, 2, 2], num_labels=100),
    _vision("regnet", "RegNetForImageClassification", depths=[1, 1, 2, 1], num_labels=100),
    _vision("yolos", "YolosForObjectDetection", 512, **_widths(384, 1536, 6), **_TWO),
    _vision(
        "dpt",
        "DPTForDepthEstimation",
        num_hidden_layers=4,
        image_size=224,
        backbone_out_indices=[0, 1, 2, 3],
    ),
    _decoder("gpt_neox", "GPTNeoXForCausalLM", 12, 64, **_widths(768, 3072, 12)),
    _decoder(
        "qwen3",
        "Qwen3ForCausalLM",
        8,
        128,
        dynamo=True,
        **_widths(1024, 3072, 16, num_key_value_heads=8),
    ),
    _decoder(
        "gemma3", "Gemma3ForCausalLM", 1, 256, **_widths(1152, 6912, 4, num_key_value_heads=1)
    ),
    _text(
        "mixtral",
        "MixtralForCausalLM",
        64,
        experts_implementation="eager",
        **_widths(1024, 3584, 8, num_key_value_heads=2, num_hidden_layers=1),
    ),
    _whole(
        "mamba",
        "MambaForCausalLM",
        {"input_ids": integers(1, 32, high=20000)},
        {},  # tracing unrolls its scan
        dynamo=True,
        vocab_size=_VOCABULARY,
        **_TWO,
    ),
)

ARCHITECTURES = {entry.name: entry for entry in _ALL}
