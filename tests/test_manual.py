"""The manual stays true: the tutorials are followed step by step, and every link leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.support import outside_environment
from tests.virtual.test_as_cuda import needs_cpu_or_cuda_wheel

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors_of(page):
    tokens = tokens_of(page)
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(page):
    for token in tokens_of(page):
        for child in token.children or ():
            if target := child.attrGet("href") or child.attrGet("src"):
                yield target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in links_of(page):
        if link.startswith("https://"):
            continue
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def apply_diff(path, diff):
    lines = diff.splitlines(keepends=True)
    before = "".join(line[1:] for line in lines if not line.startswith("+"))
    after = "".join(line[1:] for line in lines if not line.startswith("-"))
    assert path.read_text().count(before) == 1
    path.write_text(path.read_text().replace(before, after))


def check_session(folder, session):
    for step in session.split("$ ")[1:]:
        command, *shown = step.splitlines()
        ran = subprocess.run(
            [sys.executable, "-m", *command.split()],
            cwd=folder,
            env=outside_environment(),
            capture_output=True,
            text=True,
            check=False,
        )
        output = ran.stdout + ran.stderr
        for line in shown:
            assert line in output, output
        assert ran.returncode == (1 if re.search(r"error\[|\d failed, ", step) else 0), output


def follow(page, folder, edited):
    for block in (token for token in tokens_of(ROOT / page) if token.type == "fence"):
        if block.info == "python":
            name = block.content.splitlines()[0].removeprefix("# ")
            (folder / name).write_text(block.content)
        elif block.info == "diff":
            apply_diff(folder / edited, block.content)
        else:
            check_session(folder, block.content)


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(tmp_path):
    assert [token.info for token in tokens_of(ROOT / "docs/tutorial.md")].count("diff") == 3
    follow("docs/tutorial.md", tmp_path, "train.py")


@pytest.mark.slow
@pytest.mark.timeout(900)
@needs_cpu_or_cuda_wheel
def test_the_porting_page_does_what_it_says(tmp_path):
    follow("docs/porting.md", tmp_path, "test_model.py")
    assert "virtual-xpu" in (tmp_path / "known-failures.toml").read_text()
