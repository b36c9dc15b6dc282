"""How the page writes a name and a figure."""

from __future__ import annotations

from collections.abc import Iterable

_ENGINES = {
    "tensmith": "Tensmith under `approximate`",
    "tensmith-stablehlo": "Tensmith from StableHLO",
    "tensmith-jit": "`tensmith.jit`",
    "tensmith-torch-step": "Tensmith under `torch.compile`",
    "numpy": "NumPy",
    "scipy": "SciPy",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-fused": "ONNX Runtime, optimized",
    "openvino": "OpenVINO",
    "openvino-bf16": "OpenVINO",
    "torch": "PyTorch",
    "torch-compile": "Inductor",
    "eager": "Eager",
    "inductor": "Inductor",
    "xla": "XLA",
    "jax": "JAX",
}
_WORKLOADS = {
    "minilm": "MiniLM",
    "minilm_optimized": "MiniLM, optimized",
    "minilm_f16": "MiniLM, f16",
    "minilm_int8": "MiniLM, int8",
    "minilm_int4": "MiniLM, int4",
    "resnet": "ResNet-50",
    "resnet_qdq": "ResNet-50, QDQ",
    "resnet_qoperator": "ResNet-50, QOperator",
    "mobilenet": "MobileNetV2",
    "convnext": "ConvNeXt",
    "efficientnet": "EfficientNet",
    "segformer": "SegFormer",
    "unet": "U-Net",
    "detr": "DETR",
    "detector": "Detector",
    "smollm": "SmolLM2",
    "smollm_int4": "SmolLM2, int4",
    "piper": "Piper",
    "kokoro": "Kokoro",
    "minilm_1x128": "MiniLM, 1 x 128 tokens",
    "minilm_8x512": "MiniLM, 8 x 512 tokens",
    "resnet50": "ResNet-50",
    "vit": "ViT-base",
    "distilgpt2": "DistilGPT-2, 128 tokens",
    "train_mlp": "MLP",
    "train_resnet": "ResNet",
    "train_gpt": "GPT",
}


def engine_title(name: str) -> str:
    plain = "Tensmith" if name.startswith("tensmith") else name
    return _ENGINES.get(name) or _ENGINES.get(name.removesuffix("-step"), plain)


def title(name: str) -> str:
    return _WORKLOADS.get(name.removesuffix("_bf16").removesuffix("_module"), name)


def listed(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def mebibytes(size: float | None) -> str:
    return f"{size / 2**20:.0f}" if size else ""


def judged(ratio: float, least: float | None = None, most: float | None = None) -> str:
    """A ratio that misses its target says so, and has the digits that tell the two apart."""
    digits = 1 if ratio >= 10 else 2
    if (least is None or ratio >= least) and (most is None or ratio <= most):
        return f"{ratio:.{digits}f}"
    while round(ratio, digits) in (least, most):
        digits += 1
    return f"{ratio:.{digits}f}, missed"
