import re
import runpy
import struct
import zlib

import numpy as np

import tensmith
from examples.waves import double_slit


def test_a_few_steps_match_the_interpreter(device):
    given = {**double_slit.tank(100), "steps": 6}
    u = tensmith.compile(double_slit.PROGRAM, device=device).run(given)
    np.testing.assert_allclose(u, tensmith.interpret(double_slit.PROGRAM, given), atol=1e-5)
    assert abs(u).max() > 0.1


def test_the_picture_has_dark_fringes_where_the_two_paths_differ_by_half_a_wave(
    tmp_path, monkeypatch
):
    path = tmp_path / "waves.png"
    monkeypatch.setattr("sys.argv", ["", str(path), "--height", "200", "--steps", "1000"])
    double_slit.main()
    data = path.read_bytes()
    assert data.startswith(b"\x89PNG") and struct.unpack(">II", data[16:24]) == (400, 200)
    rows = np.frombuffer(zlib.decompress(data[41:-16]), np.uint8).reshape(200, -1)
    # How far from white each row gets, over one wavelength of 10 cells, 200 cells behind the wall.
    strength = (255 - rows[:, 1:].reshape(200, 400, 3)[:, 283:293, 1]).max(axis=1)
    fringe = 200 * np.tan(np.arcsin(0.5 / 3.5))
    assert abs(np.argmin(strength[100:145]) - fringe) < 3
    assert strength[100] > 4 * strength[100:145].min()


def test_descent_finds_the_hidden_obstacle(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(double_slit.PROGRAM.parent)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), "--size", "48"])
    runpy.run_module("hidden_obstacle", run_name="__main__")
    first, last, wrong = re.search(r"from (.+) to (.+)\n(\d+) of", capsys.readouterr().out).groups()
    assert float(last) < float(first) / 100 and int(wrong) < 10
    pictures = {path.stem: path.read_bytes() for path in tmp_path.glob("*.png")}
    assert pictures.keys() == {"waves", "obstacle", "recovered"}
    assert {struct.unpack(">II", data[16:24]) for data in pictures.values()} == {(192, 192)}
