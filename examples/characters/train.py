"""Trains a small transformer to predict the next character of a text, and then lets it write.

python examples/characters/train.py [--steps 600] [--device cpu] [TEXT ...]

The text is Tensmith's manual unless files are given. The model is plain NumPy, and a whole step of
training is one call, which updates the weights and Adam's moments in place.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from rich.progress import Progress

import tensmith

Weights: TypeAlias = dict[str, Any]
MANUAL = Path(__file__).parents[2] / "docs"
BYTES, HEAD = 256, 32


def initial(random: np.random.Generator, width: int, layers: int, context: int) -> Weights:
    def matrix(rows: int, columns: int, scale: float = 1) -> Any:
        return random.standard_normal((rows, columns), np.float32) * (scale * width**-0.5)

    def layer() -> Weights:
        attention = {name: matrix(width, width) for name in ("q", "k", "v")}
        ends = {"out": matrix(width, width, 0.1), "down": matrix(4 * width, width, 0.1)}
        return {**attention, "up": matrix(width, 4 * width), **ends}

    tables = {"bytes": matrix(BYTES, width), "places": matrix(context, width)}
    return tables | {f"{at}.{name}": x for at in range(layers) for name, x in layer().items()}


def norm(x: Any) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def logits(w: Weights, tokens: Any) -> Any:
    x = w["bytes"][tokens] + w["places"]
    seen = np.arange(x.shape[1]) <= np.arange(x.shape[1])[:, None]
    for at in range(sum(name.endswith(".q") for name in w)):
        h = norm(x)
        q, k, v = (
            (h @ w[f"{at}.{name}"]).reshape(*tokens.shape, -1, HEAD).swapaxes(1, 2)
            for name in "qkv"
        )
        mixed = softmax(np.where(seen, q @ k.mT * HEAD**-0.5, -np.inf)) @ v
        x = x + mixed.swapaxes(1, 2).reshape(x.shape) @ w[f"{at}.out"]
        x = x + np.maximum(norm(x) @ w[f"{at}.up"], 0) @ w[f"{at}.down"]
    return norm(x) @ w["bytes"].T


def loss(w: Weights, batch: Any) -> Any:
    """In nats for each character."""
    z = logits(w, batch[:, :-1])
    z = z - z.max(-1, keepdims=True)
    right = np.take_along_axis(z, batch[:, 1:, None], -1)[..., 0]
    return (np.log(np.exp(z).sum(-1)) - right).mean()


def step(w: Weights, means: Weights, squares: Weights, rate: Any, batch: Any) -> Any:
    value, gradients = tensmith.value_and_grad(loss)(w, batch)
    for name, gradient in gradients.items():
        means[name] += 0.1 * (gradient - means[name])
        squares[name] += 0.01 * (gradient * gradient - squares[name])
        w[name] -= rate * means[name] / (np.sqrt(squares[name]) + 1e-8)
    return value


def train(w: Weights, text: bytes, steps: int, rows: int, device: str = "cpu") -> list[float]:
    random, fast, losses = np.random.default_rng(0), tensmith.jit(step, device=device), []
    means, squares = ({name: np.zeros_like(x) for name, x in w.items()} for _ in range(2))
    tokens = np.frombuffer(text, np.uint8).astype(np.int32)
    passages = np.lib.stride_tricks.sliding_window_view(tokens, len(w["places"]) + 1)
    with Progress() as progress:
        bar = progress.add_task("compiling", total=steps)
        for count in range(1, steps + 1):
            unbiased = (1 - 0.99**count) ** 0.5 / (1 - 0.9**count)
            rate = 5e-3 * min(count / 20, 1) * (1 - 0.9 * count / steps) * unbiased
            batch = passages[random.integers(len(passages), size=rows)]
            losses.append(float(fast(w, means, squares, np.float32(rate), batch)))
            progress.update(bar, advance=1, description=f"loss {np.mean(losses[-20:]):.2f}")
    return losses


def write(w: Weights, start: bytes, length: int) -> str:
    random, context, text = np.random.default_rng(0), len(w["places"]), [*start]
    chances = tensmith.jit(lambda w, tokens: softmax(logits(w, tokens)[0, -1] / 0.7))
    for _ in range(length):
        text.append(random.choice(BYTES, p=chances(w, np.array([text[-context:]], np.int32))))
    return bytes(text[len(start) :]).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="*", type=Path, default=sorted(MANUAL.rglob("*.md")))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--device", default="cpu")
    given, context = parser.parse_args(), 64
    try:
        text = b"\n".join(path.read_bytes() for path in given.text)
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    if len(text) <= context or given.steps < 1:
        parser.error(f"training needs more than {context} bytes of text, and at least one step")
    w = initial(np.random.default_rng(0), width=128, layers=2, context=context)
    losses = train(w, text, given.steps, rows=16, device=given.device)
    print(f"The loss fell from {losses[0]:.2f} to {np.mean(losses[-20:]):.2f}.\n")
    print(write(w, text[:context], 400))


if __name__ == "__main__":
    main()
