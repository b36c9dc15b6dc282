"""Embeds sentences with all-MiniLM-L6-v2 and prints how similar they are."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

import tensmith

ENCODER = Path(__file__).with_name("encoder.mlir")
REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
POSITIONS = 512


def download(repository: str, file: str) -> str:
    """The path of a file from the Hugging Face hub. A cached one needs no network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, file), str):
        return cached
    try:
        return hf_hub_download(repository, file)
    except Exception as error:  # the hub and its HTTP client each have error types of their own
        raise tensmith.ResourceError(f"cannot download {file} of {repository}: {error}") from error


def tokenize(sentences: Sequence[str]) -> dict[str, NDArray[np.int64]]:
    """The encoder's arguments, padded to the longest sentence. Nothing is cut off."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from version 1
        from tokenizers import Padding

        rows = tokenizer.compile().encode_batch(sentences, padding=Padding(), truncation=None)
    else:
        tokenizer.enable_padding()
        tokenizer.no_truncation()
        rows = tokenizer.encode_batch(list(sentences))
    for number, row in enumerate(rows, 1):
        if (length := sum(row.attention_mask)) > POSITIONS:
            raise tensmith.InputError(
                f"sentence {number} has {length} tokens, and the model takes at most {POSITIONS}"
            )
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


@click.command()
@click.argument("sentences", nargs=-1, required=True)
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda, webgpu and so on.")
@click.option(
    "--profile", default="default", show_default=True, help="reproducible, default or approximate."
)
def main(sentences: Sequence[str], device: str, profile: str) -> None:
    """Prints the cosine similarity of each pair of SENTENCES."""
    try:
        tokens = tokenize(sentences)
        weights = download(REPOSITORY, "model.safetensors")
        encoder = tensmith.compile(ENCODER, constants=weights, device=device, profile=profile)
        _, embeddings = encoder(**tokens)
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}; run pip install '.[examples]'") from None
    except tensmith.Error as error:
        raise click.ClickException(str(error)) from None

    click.echo("   " + "".join(f"{number:7}" for number in range(1, len(sentences) + 1)))
    similarities = embeddings @ embeddings.T  # they have length 1
    for number, (sentence, row) in enumerate(zip(sentences, similarities, strict=True), 1):
        click.echo(f"{number:3}" + "".join(f"{cosine:7.3f}" for cosine in row) + f"  {sentence}")


if __name__ == "__main__":
    main()
