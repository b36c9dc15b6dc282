"""Speaks a line of phonemes with a Piper voice, and writes a WAV file."""

from __future__ import annotations

import json
import unicodedata
import wave
from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

import tensmith

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
START, GAP, END = "^", "_", "$"


def download_voice() -> Path:
    """The model's path. Its settings lie beside it."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(REPOSITORY, f"{VOICE}.json")
        return Path(hf_hub_download(REPOSITORY, VOICE))
    except Exception as error:  # the hub and its HTTP client each have error types of their own
        raise tensmith.ResourceError(f"cannot download {VOICE} of {REPOSITORY}: {error}") from error


def encode(phonemes: str, table: Mapping[str, Sequence[int]]) -> NDArray[np.int64]:
    """A voice is trained with a gap after each phoneme, and with accents apart from letters."""
    symbols = unicodedata.normalize("NFD", " ".join(phonemes.split()))
    if unknown := sorted({*symbols} - table.keys()):
        raise tensmith.InputError(f"the voice has no phoneme {', '.join(map(repr, unknown))}")
    spaced = GAP.join([START, *symbols, END])
    return np.array([[number for symbol in spaced for number in table[symbol]]], np.int64)


def write_wav(path: Path, samples: NDArray[np.float32], rate: int) -> None:
    with path.open("wb") as file, wave.open(file, "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(2)
        sound.setframerate(rate)
        sound.writeframes(np.round(samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())


@click.command()
@click.argument("phonemes")
@click.option("-o", "--output", type=Path, default="speech.wav", show_default=True)
@click.option("--voice", type=Path, help="A Piper model, with its .onnx.json beside it.")
@click.option("--seed", type=click.IntRange(0), help="Repeats an earlier run's intonation.")
def main(phonemes: str, output: Path, voice: Path | None, seed: int | None) -> None:
    """Speaks PHONEMES, which are in the International Phonetic Alphabet."""
    try:
        voice = voice or download_voice()
        settings = json.loads(Path(f"{voice}.json").read_bytes())
        ids = encode(phonemes, settings["phoneme_id_map"])
        scales = [settings["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
        inputs = {
            "input": ids,
            "input_lengths": np.array([ids.size]),
            "scales": np.array(scales, "f"),
        }
        inputs |= {"sid": np.array([0])} if settings["num_speakers"] > 1 else {}
        inputs |= {} if seed is None else {"seed": np.array(seed, np.uint64)}
        samples, rate = tensmith.compile(voice)(**inputs).ravel(), settings["audio"]["sample_rate"]
        write_wav(output, samples, rate)
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}; run pip install '.[examples,onnx]'") from None
    except (json.JSONDecodeError, KeyError) as error:
        raise click.ClickException(f"{voice}.json is not a voice's settings: {error}") from None
    except (OSError, tensmith.Error) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"{output}: {len(samples) / rate:.2f} s at {rate} Hz")


if __name__ == "__main__":
    main()
