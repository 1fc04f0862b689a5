"""What the docs point to exists."""

import re
from pathlib import Path

import pytest
from helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCE = ("omni_runtime", "stages")
FOLDERS = (*SOURCE, "deploy_configs", "tests", "benchmarks", "examples", "docker", "docs", ".ci")
REPOSITORY_PATH = re.compile(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./-]*\w")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_and_anchors_resolve(page):
    assert [link for link in relative_links(page) if not resolves(link, page)] == []


@each_page
def test_named_paths_exist(page):
    paths = REPOSITORY_PATH.findall(page.read_text("utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_pages_that_other_files_name_exist():
    files = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    texts = [p.read_text("utf-8") for p in files if p.suffix in (".py", ".yaml", ".js", ".html")]
    links = re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", "\n".join(texts))
    assert links
    assert [link for link in links if not resolves(link, ROOT / "README.md")] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / link for link in relative_links(index)}
    assert set(index.parent.rglob("*.md")) - listed == {index}


def test_the_architecture_draws_the_tree_as_it_is():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    drawn, parents = set(), []
    for line in text.partition("## The tree")[2].split("```")[1].strip().splitlines():
        depth = (len(line) - len(line.lstrip())) // 2
        parents[depth:] = [line.split()[0]]
        drawn.add(Path(ROOT, *parents))
    packages = {path.parent for folder in SOURCE for path in (ROOT / folder).rglob("__init__.py")}
    assert packages - drawn == set()
    assert [path for path in drawn if not path.exists()] == []
