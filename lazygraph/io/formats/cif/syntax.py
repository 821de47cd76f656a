"""Parsing a CIF with gemmi, also one that breaks the syntax where no atom depends on it."""

import re
from typing import Any

import gemmi

from lazygraph.errors import StructureError
from lazygraph.io.formats.text import MINUS_SIGNS

# Loops of reflections, bonds and the like can be far larger than the structure.
READ = re.compile(r"_(?:atom_site(?![._]aniso)|symmetry|space_group|cell|chemical_formula)", re.IGNORECASE)
_TEXT_FIELD = re.compile(r"^;(.*?)^;", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"(?<!\S)#.*")
_HEAD = re.compile(r"(^[ \t]*data_.*|(?<!\S)loop_(?:\s+_\S+)+|(?<!\S)_\S+)", re.MULTILINE | re.IGNORECASE)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_COORDINATES = re.compile(r"\n.*?(?:[ \t]-?[\d.][\d.()]*){3}")


def parse_document(text: str) -> Any:
    # gemmi's checks are off, as they refuse a repeated name even in a part that is never read.
    try:
        return gemmi.cif.read_string(text, check_level=0)
    except (RuntimeError, ValueError):
        try:
            return gemmi.cif.read_string(_mend(text), check_level=0)
        except (RuntimeError, ValueError) as error:
            cause = re.sub(r"^(?:string|data):(\d+)\S*", r"line \1:", str(error))
            raise StructureError(f"this is not valid CIF, or is cut short ({cause}). Correct it.") from error


def _mend(text: str) -> str:
    """Leave out the items that are never read and quote the rest, keeping each on its line.

    pymatgen's parser takes such files too, but keeps only the first word of `P 21/c`.
    """
    # gemmi takes other characters only between quotes. No element or number has them.
    text = _NOT_ASCII.sub(lambda found: " " if found[0].isspace() else "~", text.translate(MINUS_SIGNS))
    flat = _TEXT_FIELD.sub(lambda field: _in_place(gemmi.cif.quote(_one_line(field[1])), field[0]), text)
    title, *parts = _HEAD.split(_COMMENT.sub("", flat))
    if not parts or "\n;" in flat:
        return text
    items = list(zip(parts[::2], parts[1::2], strict=True))
    mended = [_in_place(_mend_item(head, body), head + body) for head, body in items]
    # The last item may be broken because the file is cut short.
    if not (text.endswith("\n") and items[-1][1].strip()):
        mended[-1] = "".join(items[-1])
    return _in_place("", title) + "".join(mended)


def _mend_item(head: str, body: str) -> str:
    first, *others = head.split()
    if first.lower() == "loop_":
        return head + body if READ.match(others[0]) else ""
    if _COORDINATES.search(body) and "'" not in body:  # Atoms that have lost their loop.
        return head + body
    if not first.startswith("_"):
        return "_".join([first, *others])
    if not READ.match(first):
        return ""
    value = _one_line(body)
    if quoted := re.fullmatch(r"""(['"])(.*)\1[,;.]?""", value):
        value = quoted[2]
    return f"{first} {value if value in ('', '?', '.') else gemmi.cif.quote(value)}"


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _in_place(new: str, old: str) -> str:
    return new + " " + "\n" * (old.count("\n") - new.count("\n"))
