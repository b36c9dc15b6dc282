"""The page in Chromium, opened as a file and driven by the mouse and the keyboard."""

import json

import numpy as np
import pytest

from tests.explore.pages import FLOW, LAYERS, NAME, PRODUCTS, explore, odd_model, tensmith
from tests.support.browser import open_browser

WATCH = """window.faults = [];
addEventListener("error", (event) => faults.push(event.message));
addEventListener("unhandledrejection", (event) => faults.push(String(event.reason)));
addEventListener("securitypolicyviolation", (event) => faults.push(event.violatedDirective));"""
SETTLED = """async () => {
  await started;
  await drawing;
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return faults.splice(0);
}"""
CENTRE = """(selector, text) => {
  const all = [...document.querySelectorAll(selector)];
  const element = all.find((x) => x.textContent.includes(text));
  element.scrollIntoView({block: "nearest"});
  const box = element.getBoundingClientRect();
  return {x: box.x + box.width / 2, y: box.y + box.height / 2};
}"""
MARKED_SOURCE = "#source .marked .gutter"


class Reader:
    """No step of theirs may cause an error in the page."""

    def __init__(self, browser):
        self.browser, self.path = browser, None
        browser.send("Page.addScriptToEvaluateOnNewDocument", source=WATCH)
        size = {"width": 1366, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.send("Emulation.setDeviceMetricsOverride", **size)

    def settle(self):
        assert self.browser.call(SETTLED) == []

    def open(self, page, fragment=""):
        if page.path == self.path:  # as by a link to another view
            self.browser.call("(x) => { location.hash = x; return drawFragment(); }", fragment)
        else:
            self.browser.open(f"{page.path.as_uri()}#{fragment}")
        self.path = page.path
        self.settle()

    def click(self, selector, text=""):
        at = {**self.browser.call(CENTRE, selector, text), "button": "left", "clickCount": 1}
        for kind in ("mousePressed", "mouseReleased"):
            self.browser.send("Input.dispatchMouseEvent", type=kind, **at)
        self.settle()

    def press(self, *keys):
        for key in keys:
            text = key if len(key) == 1 else ""
            self.browser.send("Input.dispatchKeyEvent", type="keyDown", key=key, text=text)
        self.settle()

    def texts(self, selector):
        script = "(x) => [...document.querySelectorAll(x)].map((y) => y.textContent.trim())"
        return self.browser.call(script, selector)

    @property
    def fragment(self):
        return self.browser.call("() => location.hash")


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("browser"), needs_webgpu=False) as browser:
        yield Reader(browser)


@pytest.fixture(scope="module")
def layers(reader, tmp_path_factory):
    return explore(tmp_path_factory.mktemp("layers"), LAYERS, "--target", "haswell", "--no-run")


def test_a_source_line_is_marked_at_every_stage(reader, layers):
    reader.open(layers)
    reader.click("#source .line", "%d = graph.abs")
    assert reader.texts("#pass-code .marked .text") == ["%d = graph.abs %c : tensor<4x8xf32>"]
    assert reader.texts("#pass-list .marked") == reader.texts("#pass-list button:not(.more)")
    reader.click("#pass-list button", "fuse")
    added = " ".join(reader.texts("#pass-code .added.marked .text"))
    assert added.count("graph.abs") == 1 and "kernel.contract" not in added
    reader.press("2")
    assert reader.texts(".card.marked .title .quiet")[0] == "2"
    assert reader.texts(".node.marked .op") == ["abs"]
    # This launch has the loops of the first one, which were made from other lines.
    reader.press("3", "d", "d")
    assert reader.texts("#launch-head h2") == ["Launch 2"]
    loops = " ".join(reader.texts("#launch-code .marked .text"))
    assert "loop.abs" in loops and "loop.fma" not in loops
    assert reader.fragment == "#view=launches&pass=fuse&launch=2&tab=loops&pick=line:11"


def test_loops_and_nodes_lead_back_to_the_source(reader, layers):
    reader.open(layers, "view=launches&launch=2&tab=loops")
    reader.click("#launch-code .line", "loop.fma")
    assert reader.texts(MARKED_SOURCE) == ["10"]
    reader.open(layers, "view=graph")
    reader.click(".card:nth-of-type(2) .node", "matmul")
    assert reader.texts(MARKED_SOURCE) == ["2"]
    assert "9" in (around := reader.texts("#source .around .gutter")) and "7" not in around


@pytest.mark.parametrize(("line", "launches"), [(7, "0"), (9, "1"), (2, "01"), (6, "012"), (8, "")])
def test_each_call_has_its_own_launches(reader, layers, line, launches):
    reader.open(layers, f"view=launches&pick=line:{line}")
    assert reader.texts("#launch-table .marked td:first-child") == [*launches]
    assert ("Nothing is left of it after dce" in reader.texts("#trail")[0]) == (not launches)


def test_a_rewritten_op_belongs_to_all_that_it_replaces(reader, tmp_path):
    attention = LAYERS.replace("graph.matmul %x, %w", "graph.softmax %x")
    attention = attention.replace("graph.abs %product", "graph.matmul %product, %w")
    page = explore(tmp_path, attention, "--no-run")
    reader.open(page, "view=graph&pick=line:2")
    assert reader.texts(".node.marked .op") == ["attend", "attend"]
    assert "online-softmax applied" in reader.texts("#trail")[0]
    reader.click(".card:nth-of-type(2) .node", "attend")
    assert reader.texts(MARKED_SOURCE) == ["2", "3"]
    assert "9" in (around := reader.texts("#source .around .gutter")) and "7" not in around
    reader.press("1", "]", "]")
    marked = reader.texts("#pass-code .added.marked .op")
    assert "number-nodes" in reader.fragment and marked == ["graph.softmax", "graph.matmul"]


def test_a_repeat_leads_to_its_twin(reader, tmp_path):
    again = "%again = func.call @layer(%x, %w)\n%b = func.call @layer(%again, %w)"
    page = explore(tmp_path, LAYERS.replace("%b = func.call @layer(%a, %w)", again), "--no-run")
    reader.open(page, "view=launches&pick=line:9")
    assert reader.texts("#launch-table .marked td:first-child") == ["0"]
    assert "Nothing is left" not in reader.texts("#trail")[0]
    reader.open(page, "pass=cse&show=whole&pick=line:9")
    assert reader.texts("#pass-code .marked .gutter") == ["2", "3"]


def test_shared_code_leads_to_the_lines_of_each_launch(reader, tmp_path):
    page = explore(tmp_path, PRODUCTS, "--no-run")
    reader.open(page, "view=launches&launch=1")
    details = reader.texts("#launch-details")[0]
    assert "Same code0 contraction0" in details and "size0 = " in details
    reader.open(page, "view=launches&launch=1&tab=loops")
    heading = "() => document.querySelector('#launch-code .line').offsetHeight"
    assert reader.browser.call(heading) < 300  # its count of tasks is a long expression
    reader.open(page, "view=launches&launch=1&tab=loops&pick=line:8")
    assert "loop.abs" in reader.texts("#launch-code .marked .op")
    reader.click("#launch-code .marked", "loop.abs")
    assert reader.texts(MARKED_SOURCE) == ["8"]


def test_a_gpu_launch_has_the_remarks_of_the_lint(reader, tmp_path):
    program = """func.func @main(%x: tensor<[N]xf32>) -> tensor<[N]xf32> {
      %y = loop.launch %x {kernel = @alone} : tensor<[N]xf32>
      return %y
    }
    func.func @alone(%in: !loop.buffer<[N]xf32>, %out: !loop.buffer<[N]xf32>) attributes {
        loop.tasks = 1, loop.threads = 1, loop.sizes = ["N"], loop.bytes = "8*N"} {
      loop.for {index = "$i", stop = "N"} do {
        %v = loop.load %in {at = "$i"}
        loop.store %out, %v {at = "$i"}
        loop.yield
      }
      return
    }"""
    page = explore(tmp_path, program, "--target", "gfx942", "--no-run")
    lint = json.loads(tensmith("plan", page.name, "--target", "gfx942", "--json").stdout)["lint"]
    reader.open(page, "view=launches")
    assert "idle" in reader.texts("#launch-table td")
    details = reader.texts("#launch-details")[0]
    assert lint["remarks"][0]["message"] in details and lint["unchecked"][0] in details
    assert f"assumed N = {lint['sizes']['N']}" in details
    assert not hasattr(
        explore(tmp_path, program, "--target=gfx942", "--no-run", "--no-lint"), "lint"
    )


def test_the_keyboard_and_the_search(reader, layers):
    reader.open(layers, "pick=line:7")
    reader.press("j", "]", "]", "]")
    assert reader.fragment == "#view=passes&pass=dce&pick=line:8"
    assert [x.split(" {")[0] for x in reader.texts("#pass-code .removed .text")] == [
        "%unused = graph.exp %out"
    ]
    reader.press("/", *"ABS %", "ArrowDown", "Enter")
    assert reader.texts(MARKED_SOURCE) == ["11"]
    reader.press("Escape")
    assert reader.texts("#source .marked, #pass-code .marked") == []
    colour = "() => getComputedStyle(document.body).backgroundColor"
    light = reader.browser.call(colour)
    reader.press("t")
    assert reader.browser.call(colour) != light


@pytest.mark.parametrize(
    "fragment",
    [
        "view=x&pass=x&pick=line:99:7",
        "view=launches&launch=length&tab=constructor&pick=origin:-1,x",
    ],
)
def test_a_link_that_leads_nowhere(reader, layers, fragment):
    reader.open(layers, fragment)
    assert reader.texts("#trail h2") == ["Choose a line"]


def test_the_page_may_load_nothing(reader, layers):
    reader.open(layers)
    fetch = "(address) => fetch(address, {mode: 'no-cors'}).then(() => 'loaded', () => 'refused')"
    assert reader.browser.call(fetch, reader.browser.address) == "refused"
    assert reader.browser.call(SETTLED) == ["connect-src"]


def test_frames_hold_the_launches_of_their_loops_and_branches(reader, tmp_path):
    page = explore(tmp_path, FLOW, "--no-run")
    reader.open(page, "view=graph&pick=line:2")
    held = reader.browser.call("""() => [...document.querySelectorAll(".frame")].map((frame) => {
      const outer = frame.getBoundingClientRect();
      const cards = [...document.querySelectorAll(".card")].filter((card) => {
        const {top, bottom, left, right} = card.getBoundingClientRect();
        return top > outer.top && bottom < outer.bottom && left > outer.left && right < outer.right;
      });
      const ops = cards.map((card) => card.querySelector(".op").textContent);
      return [frame.textContent, ...new Set(ops)];
    })""")
    assert held == [["loop", "reduce.max", "mul"], ["if true", "neg"], ["if false", "abs"]]
    assert set(reader.texts(".node.marked .op")) == {"reduce.max", "compare.gt", "mul"}
    reader.open(page, "pass=plan-memory&show=whole&pick=line:2")
    assert "graph.condition" in reader.texts("#pass-code .marked .op")


def test_only_lines_near_the_window_have_elements(reader, tmp_path):
    comments = "".join(f"// {number}\n" for number in range(1, 5001))
    reader.open(explore(tmp_path, comments + FLOW, "--no-run"), "pick=line:5007")
    assert reader.texts("#source .marked .text") == ["%half = graph.mul %u, 0.5"]
    assert len(reader.texts("#source .line")) < 500


def test_a_models_names_stay_text(reader, tmp_path):
    pytest.importorskip("onnx", reason="needs onnx: pip install onnx")
    page = explore(tmp_path, odd_model(tmp_path, np.arange(200, dtype="f")), "--device", "hip-sim")
    shown = NAME.replace("\u2028", "\\u2028").replace("\u202e", "\\u202e")
    reader.open(page, "view=graph")
    assert reader.texts(".port .clipped:first-child") == [f"x{shown}", f"y{shown}"]
    reader.click(".node", "add")
    assert reader.texts("#source .marked .tail") == [f"first{shown}"]
    reader.press("j")
    assert f"second\\n\\t{shown}" in reader.texts("#trail code")
    assert reader.texts("#source .around .op") == ["Identity"]
    reader.press("j")  # it has left no op, and leads to the node that reads it
    assert reader.texts("#source .marked .op") == ["LeakyRelu", "Identity"]
    reader.press("1", "3", "d", "d", "d", "/", *"img")
    assert reader.texts("#results mark") and reader.texts("img") == []
    assert reader.texts("title") == [f"{shown.replace('/', '')}.onnx · Tensmith"]
    assert "simulator" in reader.texts("#untimed")[0]
