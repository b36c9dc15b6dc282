import numpy as np
import pytest

from examples.characters import train


def test_it_learns_a_sentence_by_heart():
    sentence = b"a tensor is a box of numbers. "
    w = train.initial(np.random.default_rng(0), width=32, layers=1, context=12)
    losses = train.train(w, sentence * 4, steps=400, rows=8)
    assert losses[0] > 4 and np.mean(losses[-20:]) < 0.3
    assert train.write(w, sentence[:12], 18) == sentence[12:].decode()


def test_a_text_that_is_too_short_is_refused(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "short.txt").write_text("too short")
    monkeypatch.setattr("sys.argv", ["", str(path)])
    with pytest.raises(SystemExit):
        train.main()
    assert "more than 64 bytes" in capsys.readouterr().err
