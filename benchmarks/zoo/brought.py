"""Models as users bring them: downloaded, exported, or converted by ONNX Runtime's tools."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.engines import onnxruntime_session
from benchmarks.workload import Draw, HubFile, distance, integers, normal
from tensmith_dialect.types import Array

from .architectures import untrained
from .model import Model, Writer, ZooFile, model, quantized
from .tracing import calibrated, image, step, text, trace, trace_step

_BATCH, _ANY_IMAGE = {0: "N"}, {0: "N", 2: "H", 3: "W"}
_SMOLLM = {"layers": 30, "heads": 3, "width": 64}
_PROMPT = 128


def _hub(repository: str, file: str) -> Writer:
    return partial(_copy, HubFile(repository, file))


def _copy(file: HubFile, path: Path) -> None:
    shutil.copyfile(file.path(), path)


def _logits(path: Path, network: Any, free: Mapping[int, str]) -> None:
    trace(path, network, lambda network, x: network(x).logits, image(batch=2), {"x": free})


def _vision(kind: str, free: Mapping[int, str] = _BATCH, **settings: Any) -> Writer:
    return lambda path: _logits(path, calibrated(untrained(kind, num_labels=100, **settings)), free)


def _resnet(path: Path) -> None:
    from transformers import ResNetForImageClassification

    _logits(path, ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), _BATCH)


def _detr(path: Path) -> None:
    from transformers import ResNetConfig

    backbone = ResNetConfig(out_features=["stage4"])
    network = untrained("DetrForObjectDetection", backbone_config=backbone, num_labels=91)
    trace(path, network, lambda network, x: network(x).logits, image(256, 320), {"x": _ANY_IMAGE})


def _unet(path: Path) -> None:
    from .networks import UNet

    trace(path, UNet(), UNet.forward, image(64, 64, batch=2), {"x": _ANY_IMAGE})


def _detector(path: Path) -> None:
    from .networks import Detector

    trace(path, calibrated(Detector()), Detector.forward, image(320, 320), {})


def _smollm(path: Path) -> None:
    from transformers import LlamaForCausalLM

    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    trace_step(path, LlamaForCausalLM.from_pretrained(repository, dtype="float32"), **_SMOLLM)


def _optimize(source: Model, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source.path()), "bert", 12, 384).save_model_to_file(str(path))


def _to_f16(source: Model, path: Path) -> None:
    import onnx
    from onnxruntime.transformers import float16

    onnx.save(float16.convert_float_to_float16(str(source.path()), keep_io_types=True), path)


def _to_int8(form: str, source: Model, path: Path) -> None:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    samples = SimpleNamespace(get_next=partial(next, iter([source.draw().inputs]), None))
    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}
    quantize_static(source.path(), path, samples, QuantFormat[form], per_channel=True, **types)


def _to_int4(source: Model, path: Path) -> None:
    from onnxruntime.quantization import matmul_nbits_quantizer

    settings = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
    tool = matmul_nbits_quantizer.MatMulNBitsQuantizer(str(source.path()), **settings)
    tool.process()
    tool.model.save_model_to_file(str(path))


def _converted(
    source: Model, suffix: str, tool: Callable[[Model, Path], None], target: float, **fields: Any
) -> Model:
    return model(f"{source.name}_{suffix}", partial(tool, source), source.inputs, target, **fields)


def _read_prompt(path: Path) -> None:
    random, draws = np.random.default_rng(1), step(**_SMOLLM, past=0, length=_PROMPT)
    session = onnxruntime_session(str(_DECODER.path()), (*draws,), 1)
    np.save(path, session(*(draw(random) for draw in draws.values()))[1:])


def _after_prompt() -> dict[str, Draw]:
    """A step after the keys and values that the float model gave. After random ones, a last bit
    changes a quantized model's scores altogether, and no result could be called wrong."""

    def past(number: int, _: np.random.Generator) -> Array:
        return np.array(np.load(PAST.path(), mmap_mode="r")[number])

    given = {f"past_{n}": partial(past, n) for n in range(2 * _SMOLLM["layers"])}
    return {**step(**_SMOLLM, past=_PROMPT), **given}


def _spectra(samples: Array) -> Array:
    """Of frames of 512 samples, without phases, and compressed as loudness is.

    Kokoro reads the phases of its source's spectrum, which jump between pi and -pi with a rounding.
    If its style changes by 1e-6, ONNX Runtime's own magnitudes move by 0.5, and these by 0.2.
    """
    frames = np.lib.stride_tricks.sliding_window_view(samples.ravel(), 512)[::256]
    return np.cbrt(np.abs(np.fft.rfft(frames * np.hanning(512))))


PAST = ZooFile("smollm_past", _read_prompt, ".npy")
_MINILM_HUB = partial(_hub, "Xenova/all-MiniLM-L6-v2")
_SENTENCE = text(1, 128) | {"token_type_ids": integers(1, 128, high=1)}
_MINILM = model("minilm", _MINILM_HUB("onnx/model.onnx"), _SENTENCE, 1.15)
_RESNET = model("resnet", _resnet, image(), 1.15)
_DECODER = model("smollm", _smollm, step(**_SMOLLM, past=2000), 1.2)
_ALL = (
    _MINILM,
    _converted(_MINILM, "optimized", _optimize, 1.15),
    _converted(_MINILM, "f16", _to_f16, 1.15, tolerance=1e-2),
    quantized(_MINILM, "int8", _MINILM_HUB("onnx/model_quantized.onnx"), 1.2),
    quantized(_MINILM, "int4", partial(_to_int4, _MINILM), 1.1),
    _RESNET,
    quantized(_RESNET, "qdq", partial(_to_int8, "QDQ", _RESNET), 1.1),
    quantized(_RESNET, "qoperator", partial(_to_int8, "QOperator", _RESNET), 1.1),
    model(
        "mobilenet", _vision("MobileNetV2ForImageClassification", tf_padding=False), image(), 1.15
    ),
    model(
        "convnext",
        _vision("ConvNextForImageClassification", layer_scale_init_value=0.5),
        image(),
        1.2,
    ),
    model(
        "efficientnet",
        _vision(
            "EfficientNetForImageClassification",
            image_size=224,
            hidden_dim=1280,
            depth_coefficient=1.0,
            width_coefficient=1.0,
        ),
        image(),
        1.2,
        tolerance=1e-3,
    ),
    model("segformer", _vision("SegformerForSemanticSegmentation", _ANY_IMAGE), image(), 1.2),
    model("unet", _unet, image(256, 256), 1.2),
    model("detr", _detr, image(480, 640), 1.15),
    model("detector", _detector, image(320, 320), 1.15),
    _DECODER,
    quantized(_DECODER, "int4", partial(_to_int4, _DECODER), 1.1, _after_prompt()),
    model(
        "piper",
        _hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        {
            "input": integers(1, 60, low=1, high=120),
            "input_lengths": lambda _: np.array([60]),
            "scales": lambda _: np.array([0, 1, 0], np.float32),  # no noise, and the usual pace
        },
        1.15,
        tolerance=1e-2,
    ),
    model(
        "kokoro",
        _hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        {
            "input_ids": integers(1, 12, low=1, high=150),
            "style": normal(1, 256, scale=0.1),
            "speed": lambda _: np.ones(1, np.float32),
        },
        1.15,
        tolerance=0.7,  # silence is at 1, and so is the same sound backwards
        error=lambda *sounds: distance(*map(_spectra, sounds)),
    ),
)

ZOO = {entry.name: entry for entry in _ALL}
