"""The README and the pages under docs/, taken apart."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

from tests.native import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


class Part(NamedTuple):
    token: Token
    heading: str  # of the section that holds it
    opens_row: bool  # whether it is in the first cell of a table's row


def parts_of(page, *kinds):
    """Yield the page's blocks and spans of these kinds, such as "fence" or "code_inline", in order."""
    tokens = MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))
    heading = ""
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = "".join(span.content for span in tokens[index + 1].children)
        opens_row = token.type == "inline" and tokens[index - 2].type == "tr_open"
        for each in token.children or [token]:
            if each.type in kinds:
                yield Part(each, heading, opens_row)


def anchor_of(heading):
    """Return the anchor that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def typed_lines(block):
    """Return what a reader would type: a diff's added lines, a transcript's commands, or a whole script."""
    text = block.content.replace("\\\n", " ")
    if block.info in ("sh", "bash", "shell"):
        return [line.strip() for line in text.splitlines()]
    return re.findall(r"^\+ *(.*)" if block.info == "diff" else r"^\$ (.*)", text, re.MULTILINE)
