import json
import wave

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from examples.piper import speak
from tests.examples.minilm import download

LINE = "həlˈəʊ wˈɜːld."  # noqa: RUF001


def test_phonemes_are_decomposed_and_spaced():
    table = {symbol: [number] for number, symbol in enumerate("_^$ c\u0327")}
    assert speak.encode(" \u00e7\tc\n", table).tolist() == [[1, 0, 4, 0, 5, 0, 3, 0, 4, 0, 2]]
    with pytest.raises(tensmith.InputError, match="no phoneme 'x'"):
        speak.encode("cx", table)


def test_a_voice_without_noise_gives_onnx_runtimes_samples(tmp_path):
    from tests.frontend.onnx.texts import onnx_runtime

    with open(download(speak.REPOSITORY, f"{speak.VOICE}.json"), "rb") as file:
        settings = json.load(file)
    settings["inference"] |= {"noise_scale": 0, "noise_w": 0}
    (voice := tmp_path / "voice.onnx").symlink_to(download(speak.REPOSITORY, speak.VOICE))
    (tmp_path / "voice.onnx.json").write_text(json.dumps(settings))
    ids = speak.encode(LINE, settings["phoneme_id_map"])
    (expected,) = onnx_runtime(str(voice))(
        input=ids, input_lengths=np.array([ids.size]), scales=np.float32([0, 1, 0])
    )

    result = CliRunner().invoke(speak.main, [LINE, "--voice", voice, "-o", tmp_path / "a.wav"])

    assert result.exit_code == 0, result.output
    with wave.open(str(tmp_path / "a.wav")) as sound:
        assert sound.getframerate() == 22050
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(samples / 32767, expected.ravel(), atol=1e-3)
