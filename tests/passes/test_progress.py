"""The line that a long compilation shows on a terminal."""

import fcntl
import os
import pty
import select
import struct
import sys
import termios
import time
from types import SimpleNamespace

import pytest

import tensmith
from tensmith import driver
from tensmith.passes import progress

TEXT = "func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> { %y = graph.exp %x  return %y }"
CLEAR = "\r\x1b[K"


class Screen:
    def __init__(self, reader, writer):
        self.reader, self.file, self.text = reader, os.fdopen(writer, "w"), ""

    def read(self, seconds=0.0):
        while select.select([self.reader], [], [], seconds)[0]:
            self.text, seconds = self.text + os.read(self.reader, 4096).decode(), 0.0
        return self.text

    def all(self):
        """A terminal hands on what is written a little later."""
        print(end="$", file=self.file, flush=True)
        while not self.read(30).endswith("$"):
            pass
        return self.text.removesuffix("$")


@pytest.fixture
def screen(request, monkeypatch):
    opened = Screen(*getattr(request, "param", pty.openpty)())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_INTERVAL", 0.01)
    yield opened
    opened.file.close()
    os.close(opened.reader)


def compile_slowly(screen, monkeypatch, during, patience=0.0):
    original = driver.new_blueprint

    def slow(module, options, timing):
        with timing.stage("waiting"):
            during()
        return original(module, options, timing)

    monkeypatch.setattr(driver, "new_blueprint", slow)
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setattr(sys, "stderr", screen.file)
    tensmith.compile(tensmith.parse(TEXT))


def until(screen, text):
    deadline = time.monotonic() + 30
    while text not in screen.read(1):
        assert time.monotonic() < deadline, screen.text


def test_it_names_the_stage_and_is_erased(screen, monkeypatch):
    compile_slowly(screen, monkeypatch, lambda: until(screen, " s, waiting"))
    assert screen.all().startswith(f"{CLEAR}tensmith: compiling for ")
    assert screen.text.endswith(f"{CLEAR}$") and "\n" not in screen.text


@pytest.mark.parametrize("error", [tensmith.CompileError("no"), KeyboardInterrupt()])
def test_it_is_erased_before_an_error_and_comes_again(screen, monkeypatch, error):
    def fail():
        until(screen, "waiting")
        raise error

    for _ in range(2):
        screen.text = ""
        with pytest.raises(type(error)), monkeypatch.context() as patch:
            compile_slowly(screen, patch, fail)
        assert screen.all().endswith(CLEAR)


def test_it_fits_a_narrow_terminal(screen, monkeypatch):
    fcntl.ioctl(screen.reader, termios.TIOCSWINSZ, struct.pack("4H", 24, 13, 0, 0))
    compile_slowly(screen, monkeypatch, lambda: until(screen, "tensmith"))
    assert set(screen.all().split(CLEAR)) == {"", "tensmith: co"}


@pytest.mark.parametrize(
    ("screen", "term", "patience"),
    [(pty.openpty, "xterm", 3600), (pty.openpty, "dumb", 0), (os.pipe, "xterm", 0)],
    indirect=["screen"],
    ids=["soon done", "dumb", "pipe"],
)
def test_nothing_is_written(screen, monkeypatch, term, patience):
    monkeypatch.setenv("TERM", term)
    compile_slowly(screen, monkeypatch, lambda: time.sleep(0.1), patience)
    assert screen.all() == ""


def test_a_notebook_writes_nothing_to_its_server_s_terminal(screen, monkeypatch):
    cell = SimpleNamespace(fileno=screen.file.fileno, isatty=lambda: False)
    compile_slowly(SimpleNamespace(file=cell), monkeypatch, lambda: time.sleep(0.1))
    assert screen.all() == ""
