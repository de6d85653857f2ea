"""The manual is true: its examples run, its links lead somewhere, and its configurations load."""

import re
import runpy
import shlex
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from squnitary import experiments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST_PAGES = "README", "getting-started", "tutorial", "concepts"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def script(text):
    """A page's Python blocks, on the lines that they have in the page."""
    code = ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(page)))
    for link in re.findall(r"(?:\]\(|\b(?:src|href)=\")([^)\"\s]+)", prose):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        heading = parts.fragment if target.suffix == ".md" else None
        if not target.exists() or (heading and heading not in anchors(target)):
            yield link


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(page, id=page.name, marks=() if page.stem in FIRST_PAGES else pytest.mark.slow)
        for page in PAGES
        if script(read(page))
    ],
)
def test_the_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"{path.name}.py").write_text(script(read(path)), encoding="utf-8")
    runpy.run_path(f"{path.name}.py", run_name="example")


@each(PAGES)
def test_relative_links_lead_somewhere(path):
    assert list(broken_links(path)) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# One `two`\n[a](#one-two) [b](a.md#three) ![c](c.png) `[d](e)` [f](http://g)")
    assert list(broken_links(page)) == ["a.md#three", "c.png"]


@each(sorted(ROOT.glob("configs/**/*.yaml")))
def test_every_configuration_loads(path):
    assert experiments.load(path).output


def test_the_training_commands_name_real_files_and_keys():
    text = "\n".join(map(read, PAGES)).replace("\\\n", "")
    commands = re.findall(r"(?:squnitary train|\.py) (configs/[a-z0-9_/-]+\.yaml[^`|\n]*)", text)
    assert commands
    for command in commands:
        config, *words = shlex.split(command, comments=True)
        experiments.load(ROOT / config, [word for word in words if re.match(r"[\w.]+=", word)])


def test_the_map_of_the_paper_names_real_tests():
    named = re.findall(r"\| (\w+/test_\w+\.py) \| `(test_\w+)`", read(ROOT / "docs" / "paper.md"))
    assert named
    assert [name for file, name in named if f"def {name}(" not in read(ROOT / "tests" / file)] == []
