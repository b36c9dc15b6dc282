"""The manual's examples run, its links lead somewhere, and its generated parts are current.

A page's blocks run in order, in a folder with the files that the tutorial makes.

    mlir     Runs on random inputs, or is only compiled if it needs weights. One that opens with
             `// NAME.mlir` is saved as that, for the commands after it.
    python   Runs with the names of the blocks before it. One that opens with `# NAME.py` is also
             saved as that. One that opens with `# In FILE,` has that file's names instead, and one
             that opens with `# Needs` is only compiled.
    console  Each `$ tensmith` runs, and prints what is shown. `...` stands for anything. It has to
             fail if `error:` is shown, and else to succeed.
    sh       Needs more than a test has, so only the flags of its `tensmith` commands are parsed.
"""

import importlib
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import tensmith
from tensmith.cli import main
from tools.write_reference import DOCS, pages

ROOT = DOCS.parent
TUTORIAL = DOCS / "tutorial.md"
PAGES = [ROOT / "README.md", *sorted([*DOCS.rglob("*.md"), *ROOT.glob("examples/*/*.md")])]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def output_of(*arguments, input=None, status=0):
    result = CliRunner().invoke(main, arguments, input, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result.stderr + result.stdout


def run_mlir(text):
    if named := re.match(r"// (\w+\.mlir)\n", text):
        Path(named[1]).write_text(text, "utf-8")
    else:
        output_of("emit" if "graph.parameter" in text else "run", "-", input=text)


def run_python(text, names):
    for package in re.findall(r"^import (torch|jax|onnx)\b", text, re.MULTILINE):
        pytest.importorskip(package)
    code = compile(text, "<example>", "exec")
    if named := re.match(r"# (\w+\.py)\n", text):
        Path(named[1]).write_text(text, "utf-8")
    if home := re.match(r"# In (?:compiler/|dialect/)?(\S+)\.py,", text):
        names = dict(vars(importlib.import_module(home[1].replace("/", "."))))
    if not text.startswith("# Needs"):
        exec(code, names)


def run_console(text):
    before, *sessions = re.split(r"^\$ tensmith ", text, flags=re.MULTILINE)
    assert sessions and not before
    for command, _, shown in (session.partition("\n") for session in sessions):
        status = 1 if "error:" in shown else 0
        printed = " ".join(output_of(*shlex.split(command), status=status).split())
        parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
        assert not shown or re.fullmatch(".*".join(parts), printed), printed


def parse_flags(text):
    for line in re.findall(r"^(?:\w+=\S+ )*tensmith ([^>\n]*)", text, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        main.get_command(click.Context(main), name).make_context(name, arguments)


def run_examples(page):
    names = {}
    runners = {
        "mlir": run_mlir,
        "python": lambda text: run_python(text, names),
        "console": run_console,
        "sh": parse_flags,
    }
    for language, text in FENCED.findall(page.read_text("utf-8")):
        if language not in ("c", "js", "json", "lua", "text", "toml"):
            assert language in runners, "a block has to name a language that this file knows"
            runners[language](text)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder that following the tutorial leaves."""
    with chdir(folder := tmp_path_factory.mktemp("tutorial")):
        run_examples(TUTORIAL)
    return folder


@each([page for page in PAGES if page != TUTORIAL and FENCED.search(page.read_text("utf-8"))])
def test_examples_run(page, tutorial, tmp_path):
    with chdir(shutil.copytree(tutorial, tmp_path / "work")):
        run_examples(page)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


@each(PAGES)
def test_named_source_files_exist(page):
    homes = ROOT, ROOT / "compiler/tensmith", ROOT / "dialect/tensmith_dialect"
    for path in re.findall(r"[` ](\w+/[\w/]+\.py)\b", page.read_text("utf-8")):
        assert any((home / path).exists() for home in homes), path


def test_the_readme_lists_every_page():
    """Or else the page's index does: `rewrites.md` is that of the folder `rewrites`."""
    listed = {target for target, _ in links(ROOT / "README.md")}
    for index in [page for page in listed if page.suffix == ".md"]:
        listed |= {target for target, _ in links(index) if target.parent == index.with_suffix("")}
    assert set(DOCS.rglob("*.md")) - listed == set()


def test_generated_parts_are_current():
    for path, text in pages().items():
        assert path.read_text("utf-8") == text, "run tools/write_reference.py"


def test_every_member_of_a_program_is_described():
    members = {name for name in vars(tensmith.Program) if not name.startswith("_")}
    assert members <= set(re.findall(r"`program\.(\w+)", prose(DOCS / "reference/python.md")))
