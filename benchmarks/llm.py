"""Races SmolLM2-135M against llama.cpp, on the same quantized weights and threads.

Each engine lives in a process of its own, and they take turns. A turn reads a prompt and then
decodes one token at a time, from Python, with the scores of each as a NumPy array.
"""

from __future__ import annotations

import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import tensmith
from examples.llm import generate
from tensmith_runtime.threads import thread_count

from .race import NoTime
from .workload import distance

# (tokens, their position) -> the next token's scores
Reader = Callable[[Sequence[int], int], Any]
FORMATS, _EXACT = ("q8_0", "q4_0"), "Tensmith, f32 activations"
PROMPT, DECODED = 128, 64  # tokens
_OURS: dict[str, dict[str, Any]] = {
    "Tensmith": {},
    _EXACT: {"settings": {"accuracy-level": False}},
}
_THEIRS = {"llama.cpp": False, "llama.cpp, flash attention": True}
ENGINES = (*_OURS, *_THEIRS)
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}
# Long enough for an engine's threads to stop spinning before the next one starts.
_PAUSE_SECONDS = 0.2
_reader: Reader


def write_gguf(path: Path, parameters: dict[str, Any], weights: str) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(generate.POSITIONS)
    writer.add_embedding_length(576)
    writer.add_feed_forward_length(1536)
    writer.add_block_count(generate.LAYERS)
    writer.add_head_count(9)
    writer.add_head_count_kv(3)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e5)
    writer.add_vocab_size(49152)
    writer.add_tokenizer_model("no_vocab")
    for name, tensor in parameters.items():
        if "q_proj" in name or "k_proj" in name:  # its rotary pairs are neighbours
            tensor = tensor.reshape(-1, 2, 32, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        for ours, theirs in _GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        if tensor.ndim == 2:
            writer.add_tensor(name, tensor, raw_dtype=gguf.GGMLQuantizationType[weights.upper()])
        else:
            writer.add_tensor(name, tensor.astype("f"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _ours(engine: str, folder: Path, weights: str, threads: int, capacity: int) -> Reader:
    module, constants = generate.decoder_for(weights), folder / "model.safetensors"
    decoder = tensmith.compile(module, constants=constants, threads=threads, **_OURS[engine])
    conversation = generate.Conversation(decoder, capacity)

    def read(tokens: Sequence[int], position: int) -> Any:
        conversation.length = position
        return conversation.read(tokens)

    return read


def _theirs(flash: bool, folder: Path, threads: int, capacity: int) -> tuple[Reader, str]:
    """Through its C interface: the wrapper's own loop would add to its time. It also says what
    llama.cpp was built for, and how much it repacked for its fastest kernels."""
    import llama_cpp as llama

    log = list[bytes]()
    logger = llama.llama_log_callback(lambda _, text, __: log.append(text))
    llama.llama_log_set(logger, None)
    llama.llama_backend_init()
    path = bytes(folder / "model.gguf")
    model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_batch, settings.flash_attn_type = capacity, capacity, int(flash)
    settings.n_threads = settings.n_threads_batch = threads
    context = llama.llama_init_from_model(model, settings)

    def read(tokens: Sequence[int], position: int, alive: object = logger) -> Any:
        if position == 0:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        given = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(context, llama.llama_batch_get_one(given, len(tokens))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), [49152])

    features = re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode())
    found = re.search(rb"REPACK model buffer size = *([\d.]+)", b"".join(log))
    repacked = f"{float(found[1]) if found else 0:.0f} MiB"
    return read, f"llama-cpp-python {llama.__version__} ({' '.join(features)}) repacked {repacked}"


def _start(engine: str, folder: Path, weights: str, threads: int, capacity: int) -> str:
    global _reader
    if engine in _THEIRS:
        _reader, build = _theirs(_THEIRS[engine], folder, threads, capacity)
        return build
    _reader = _ours(engine, folder, weights, threads, capacity)
    return ""


def _turn(tokens: list[int], prompt: int) -> tuple[float, float, Any]:
    """The seconds for the prompt, the median for a token after it, and the scores of each call."""
    times, scores = [], []
    for first, end in pairwise([0, *range(prompt, len(tokens) + 1)]):
        start = time.perf_counter()
        given = _reader(tokens[first:end], first)
        times.append(time.perf_counter() - start)
        scores.append(given.copy())
    return times[0], statistics.median(times[1:]), np.array(scores)


def bandwidth_meter(threads: int) -> Callable[[], float]:
    """It gives the bytes a second at which these threads sum a gigabyte, at best of three."""
    text = """func.func @main(%x: tensor<4096x65536xf32>) -> tensor<4096x1xf32> {
      %y = graph.reduce %x {kind = "sum", axes = [1]}
      return %y
    }"""
    program, x = (
        tensmith.compile(tensmith.parse(text), threads=threads),
        np.ones((4096, 65536), "f"),
    )
    return lambda: x.nbytes / min(program.time_launches({"x": x})[0] for _ in range(3))


def against_llama_cpp(weights: str, rounds: int) -> dict[str, Any]:
    """Each engine's seconds for the prompt and for a token, as the medians of its rounds."""
    if not find_spec("llama_cpp"):
        raise NoTime("missing", "it needs llama.cpp; run pip install llama-cpp-python")
    from safetensors.numpy import save_file

    text, threads = generate.chat("Why is the sky blue? " * (PROMPT + DECODED)), thread_count(None)
    tokens = generate.load_tokenizer().encode(text).ids[: PROMPT + DECODED]
    parameters, turns = generate.parameters_for(weights), {name: list[Any]() for name in ENGINES}
    bandwidth, peaks = bandwidth_meter(threads), []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_file(parameters, folder / "model.safetensors")
        write_gguf(folder / "model.gguf", parameters, weights)
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in ENGINES}
        given = folder, weights, threads, len(tokens)
        starts = [worker.submit(_start, name, *given) for name, worker in workers.items()]
        *_, build = [started.result() for started in starts]
        for _ in range(rounds):
            peaks.append(bandwidth())
            for name, worker in workers.items():
                time.sleep(_PAUSE_SECONDS)
                turns[name].append(worker.submit(_turn, tokens, PROMPT).result())
            time.sleep(_PAUSE_SECONDS)

    def figures(own: list[Any]) -> dict[str, float]:
        prompt, token = np.median([turn[:2] for turn in own], 0).tolist()
        return {"prompt": prompt, "token": token, "error": distance(own[0][2], turns[_EXACT][0][2])}

    # A token reads every weight once, and the keys and values before it.
    cached = (PROMPT + len(tokens)) / 2 * generate.LAYERS * 6 * 64 * 2
    return {
        "build": build,
        "bytes": sum(x.nbytes for x in parameters.values()) + cached,
        "bandwidth": statistics.median(peaks),
        "engines": {name: figures(own) for name, own in turns.items()},
    }
