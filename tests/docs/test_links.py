"""Whatever the manual points to is there."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.manual import PAGES, anchor_of, parts_of
from tests.native import ROOT

each_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)


def links_of(page):
    """Yield the file and the anchor of each relative link and picture."""
    for part in parts_of(page, "link_open", "image"):
        url = urlsplit(part.token.attrs.get("href") or part.token.attrs["src"])
        if not url.scheme:
            yield (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


def anchors_of(page):
    return {anchor_of(part.heading) for part in parts_of(page, "heading_open")}


@each_page
def test_links_lead_to_files_and_headings(page):
    for path, anchor in links_of(page):
        assert path.exists()
        assert not anchor or anchor in anchors_of(path), f"{path.name} has no #{anchor}"


@each_page
def test_scripts_exist(page):
    text = page.read_text("utf-8")
    scripts = re.findall(r"(?<![\w/])(?:bench|examples)/[\w/]+\.py", text)
    scripts += [f"{name.replace('.', '/')}.py" for name in re.findall(r"-m (bench(?:\.\w+)+)", text)]
    assert [script for script in scripts if not (ROOT / script).exists()] == []


def test_readme_lists_every_page():
    readme, *pages = PAGES
    assert set(pages) - {path for path, _ in links_of(readme)} == set()
