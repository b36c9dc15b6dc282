import json
from importlib.util import find_spec

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.__main__ import main
from benchmarks.catalog import RACES
from benchmarks.race import NoTime, checked_error
from benchmarks.zoo import ZOO
from benchmarks.zoo.model import FOLDER_VARIABLE


def test_a_worker_can_tell_the_suites_names_apart():
    names = [name for suite in RACES.values() for name in suite.workloads]
    assert len(set(names)) == len(names)


def test_a_voice_may_differ_in_phase_but_not_in_pitch():
    kokoro, time = ZOO["kokoro"], np.arange(4096)
    checked_error(np.cos(0.3 * time), np.sin(0.3 * time), kokoro.tolerance, kokoro.check)
    with pytest.raises(NoTime, match="against ONNX Runtime"):
        checked_error(np.sin(0.4 * time), np.sin(0.3 * time), kokoro.tolerance, kokoro.check)


def test_a_quantized_model_is_held_to_onnx_runtimes_distance_from_its_original(
    tmp_path, monkeypatch
):
    onnx, _ = map(pytest.importorskip, ("onnx", "onnxruntime"))
    for name, factor in ("resnet", 1), ("resnet_qdq", 1.1):
        text = f"""<ir_version: 9, opset_import: ["": 17]>
        main (float[N, 3, H, W] x) => (float[N, 3, H, W] y) <float k = {{{factor}}}> {{
            y = Mul(x, k)
        }}"""
        onnx.save(onnx.parser.parse_model(text), tmp_path / f"{name}.onnx")
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    model = ZOO["resnet_qdq"]
    (original,) = reference = model.reference()
    checked_error(0.9 * original, original, model.limit(reference), model.check)
    with pytest.raises(NoTime, match="against the float model"):
        checked_error(1.12 * original, original, model.limit(reference), model.check)


def test_a_ready_file_is_raced_without_telemetry(tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    for peer in ("onnxruntime", "openvino"):
        if not find_spec(peer):
            pytest.skip(f"needs {peer}")
    text = """<ir_version: 9, opset_import: ["": 17]>
    main (float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Relu(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "unet.onnx")
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv(FOLDER_VARIABLE, "")  # so that it is restored
    figures = tmp_path / "figures.json"
    options = ["--zoo", f"--folder={tmp_path}", "--memory", "--rounds=1", f"--json={figures}"]
    result = CliRunner().invoke(main, ["unet", *options])
    assert result.exit_code == 0 and "Peak memory" in result.output, result.output
    engines = json.loads(figures.read_text())["workloads"]["unet"]["engines"]
    assert {name: (e["status"], bool(e["peak"])) for name, e in engines.items()} == {
        "tensmith-default": ("timed", True),
        "onnxruntime": ("timed", True),
        "openvino": ("timed", False),
    }
