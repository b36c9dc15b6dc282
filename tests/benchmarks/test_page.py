import re
from xml.etree import ElementTree

import pytest

from benchmarks.catalog import RACES
from benchmarks.figures import FILE, Figures
from benchmarks.page import BLOCKS, MARKED, ROOT, pages
from benchmarks.page.cells import judged
from benchmarks.page.chart import chart
from benchmarks.record import SUITES

PAGE = ROOT / "docs/performance.md"


def raced(suite, seconds):
    """A row in which Tensmith takes so long, and every peer a second. None is a wrong result."""
    ours = {"rounds": [seconds]} if seconds else {"status": "wrong", "reason": "it is off"}
    engines = {
        name: ours if name.startswith("tensmith") else {"rounds": [1]}
        for name in RACES[suite].engines
    }
    return {"commit": "abc", "rounds": 1, "engines": engines}


def zoo():
    rows = {"minilm": 0.25, "unet": 2, "resnet": 0.5, "detr": None}
    rows = {name: raced("zoo", seconds) for name, seconds in rows.items()}
    rows |= {"piper": {"commit": "abc", "rounds": 1, "failed": "no file"}, "kokoro": None}
    return Figures("<a machine>", suites={"zoo": rows})


def words(text):
    return " ".join(text.replace("|", " ").split())


def test_the_manual_shows_the_recorded_figures():
    for path, text in pages(Figures.read(FILE)).items():
        assert path.read_text("utf-8") == text, "run python -m benchmarks.page"


def test_every_suite_has_its_place_on_the_page():
    shown = MARKED.findall(PAGE.read_text("utf-8"))
    assert sorted(shown) == sorted(BLOCKS.keys() - {"headlines"})
    assert {BLOCKS[name].suite for name in shown} == {*SUITES, None}


def test_a_suite_that_was_not_recorded_shows_only_its_command():
    for block in BLOCKS.values():
        if block.suite:
            command = f"`python -m benchmarks.record {block.suite}`"
            assert block.text(Figures()) == f"Not recorded. {command} measures it."


@pytest.mark.parametrize(
    ("ratio", "target", "shown"),
    [
        (1.15, {"least": 1.15}, "1.15"),
        (1.1, {"least": 1.15}, "1.10, missed"),
        (1.1496, {"least": 1.15}, "1.1496, missed"),
        (0.4, {"most": 0.5}, "0.40"),
        (12.04, {"most": 12}, "12.04, missed"),
        (0.3, {}, "0.30"),
    ],
)
def test_a_miss_is_not_rounded_away(ratio, target, shown):
    assert judged(ratio, **target) == shown


def test_no_row_is_hidden():
    table = words(BLOCKS["zoo"].text(zoo()))
    assert "MiniLM 250 1000 1000 4.00 1.15" in table
    assert "U-Net 2000 1000 1000 0.50, missed 1.2 DETR wrong" in table
    assert "Geometric mean 1.59 (3 of 6)" in table
    assert "It failed on piper. The record has only 5 of its 6 rows." in table
    assert "3 of 6 1.59 1.25 0.50 U-Net 3" in words(BLOCKS["summary"].text(zoo()))
    assert "DETR not measured" in words(BLOCKS["memory"].text(zoo()))
    assert "3 of 6 ONNX models" in BLOCKS["headlines"].text(zoo())
    assert BLOCKS["behind"].text(zoo()).endswith(": U-Net")


def test_the_summary_links_to_each_races_section():
    suites = {name: {next(iter(x.workloads)): raced(name, 0.5)} for name, x in RACES.items()}
    page = pages(Figures(suites=suites))[PAGE]
    for heading, anchor in (links := re.findall(r"^\| \[(.+?)\]\(#(.+?)\)", page, re.MULTILINE)):
        assert f"\n## {heading}\n" in page
        assert anchor == re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    assert len(set(links)) == len(RACES)


def test_the_chart_has_every_model_from_the_best_to_the_worst():
    svg = ElementTree.fromstring(chart(zoo()))
    text = " ".join(text.text for text in svg.iterfind("{*}text"))
    assert re.search(r"MiniLM 4.00 250 .* ResNet-50 2.00 500 .* U-Net 0.50 2000 ", text)
    assert text.endswith("DETR failed Piper failed Kokoro not recorded <a machine>")
    bars = [(float(x.get("x")), float(x.get("width"))) for x in svg.iterfind("{*}rect")]
    (one, four), (also_one, two), (start, half) = bars
    assert (also_one, start + half, four, half) == pytest.approx((one, one, 2 * two, two), abs=0.2)
