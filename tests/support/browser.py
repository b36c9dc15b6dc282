"""Headless Chromium with WebGPU, on pages that a loopback server of the test's own serves.

It is driven through the DevTools protocol on a pipe, so nothing else has to be installed.
"""

import base64
import contextlib
import functools
import http.server
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest

from tensmith.backends.registry import backend_named
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith_dialect.types import ELEMENTS

_FLAGS = (
    *("--headless", "--enable-unsafe-webgpu", "--remote-debugging-pipe", "--disable-gpu-watchdog"),
    *("--disable-quic", "--no-first-run", "--disable-sync", "--window-size=1000,900"),
    *("--disable-background-networking", "--disable-component-update"),
)
_PATIENCE = 900  # seconds
_CALL = """async (folder, inputs) => {
  const programs = (globalThis.programs ??= {});
  programs[folder] ??= await (await import(`/${folder}/tensmith.js`)).load();
  for (const x of Object.values(inputs)) {
    x.data = new globalThis[x.type](Uint8Array.from(atob(x.data), (c) => c.charCodeAt(0)).buffer);
  }
  const letters = ({ buffer }) => Array.from(new Uint8Array(buffer), (c) => String.fromCharCode(c));
  const results = Object.entries(await programs[folder].run(inputs));
  return results.map(([name, { data, shape }]) => [name, [btoa(letters(data).join("")), shape]]);
}"""


class PageError(Exception):
    """What a script has thrown."""


class _Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class Browser:
    def __init__(self, root, address, commands, replies):
        self.root, self.address, self._commands, self._replies = root, address, commands, replies
        self._unread, self._numbers, self._session = b"", itertools.count(1), {}
        page = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **page)
        self.send("Page.enable")

    def _wait_for(self, is_wanted):
        while True:
            while b"\0" not in self._unread:
                assert select.select([self._replies], [], [], _PATIENCE)[0], "Chromium hangs"
                more = os.read(self._replies, 1 << 20)
                assert more, "Chromium has ended"
                self._unread += more
            text, self._unread = self._unread.split(b"\0", 1)
            if is_wanted(message := json.loads(text)):
                return message

    def send(self, method, **parameters):
        message = {"id": next(self._numbers), "method": method, "params": parameters}
        self._commands.write(json.dumps(message | self._session).encode() + b"\0")
        self._commands.flush()
        reply = self._wait_for(lambda x: x.get("id") == message["id"])
        assert "error" not in reply, reply
        return reply["result"]

    def visit(self, path=""):
        self.open(f"{self.address}/{path}")

    def open(self, url):
        self.send("Page.navigate", url=url)
        self._wait_for(lambda x: x.get("method") == "Page.loadEventFired")

    def call(self, function, *arguments):
        """The result of a JavaScript function, which is given as text."""
        script = f"({function})(...{json.dumps(arguments)})"
        reply = self.send(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        if "exceptionDetails" in reply:
            raise PageError(reply["result"].get("description", reply))
        return reply["result"].get("value")

    def compile(self, module, **options):
        """As `tensmith.compile`, for a program that is emitted and then run by its loader."""
        executable = compile_module(module, Options(machine="webgpu", **options))
        folder = self.root / f"program{next(self._numbers)}"
        backend_named("wgsl").formats["wgsl"].files(executable, None, None, folder, "program")
        return PageProgram(self, executable, folder)


def _typed_array(dtype):
    if dtype.kind in "fc" and dtype.itemsize > 2:
        return f"Float{np.finfo(dtype).bits}Array"
    sign = "Int" if dtype.kind == "i" else "Uint"
    return f"{'Big' * (dtype.itemsize == 8)}{sign}{8 * dtype.itemsize}Array"


class PageProgram:
    def __init__(self, browser, executable, folder):
        self.browser, self.executable, self.folder = browser, executable, folder
        self.plan = executable.plan

    def run(self, inputs):
        given = {
            name: {
                "type": _typed_array(x.dtype),
                "data": base64.b64encode(x.tobytes()).decode(),
                "shape": x.shape,
            }
            for name, x in zip(inputs, map(np.asarray, inputs.values()), strict=True)
        }
        got, results = dict(self.browser.call(_CALL, self.folder.name, given)), []
        for output in json.loads((self.folder / "launch.json").read_text())["outputs"]:
            data, shape = got[output["name"]]
            dtype = ELEMENTS[output["element"]].dtype
            results.append(np.frombuffer(base64.b64decode(data), dtype).reshape(shape))
        return results[0] if len(results) == 1 else tuple(results)


@contextlib.contextmanager
def open_browser(folder, needs_webgpu=True):
    """On an empty page. What is written to its `root` is served."""
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium: apt install chromium")
    (root := folder / "served").mkdir()
    (root / "index.html").write_text("<!doctype html>")
    flags = [*_FLAGS, f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # without which it refuses to run as root
    (given, commands), (replies, written) = os.pipe(), os.pipe()
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(_Files, directory=root)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # It takes the pipe as its descriptors 3 and 4.
    process = subprocess.Popen(
        ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags],
        stdin=given,
        stdout=written,
        start_new_session=True,
    )
    os.close(given), os.close(written)
    try:
        with open(commands, "wb") as pipe:
            browser = Browser(root, f"http://127.0.0.1:{server.server_port}", pipe, replies)
            browser.visit()
            has_adapter = "async () => !!(await navigator.gpu?.requestAdapter())"
            if needs_webgpu and not browser.call(has_adapter):
                pytest.skip("this Chromium has no WebGPU adapter")
            yield browser
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(replies)
        server.shutdown()
        server.server_close()
