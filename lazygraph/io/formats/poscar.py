"""POSCAR and CONTCAR files, also several of them end to end."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from lazygraph.io.formats import xdatcar
from lazygraph.io.formats._poscar_text import parse_poscar
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Parse

_NUMBER = r"[ \t]*[-+]?[\d.]\S*"
_REMARK = r"[ \t]*(?:[#!].*)?\n"
# A scale, three vectors, and species or counts. The velocities of a CONTCAR never look so.
_HEADER = re.compile(
    rf"\n{_NUMBER}{_REMARK}(?:{_NUMBER}(?:[ \t]{_NUMBER}){{2}}{_REMARK}){{3}}"
    rf"(?=[ \t]*[A-Za-z]|(?:[ \t]*[1-9]\d*\b)+{_REMARK}[ \t]*[A-Za-z])"
)


def split(file: File) -> Iterator[Parse]:
    text = file.read_text()
    if "Direct configuration=" in text.partition("\n")[2]:
        yield from xdatcar.split(file)
        return
    titles = [text.rfind("\n", 0, header.start()) + 1 for header in _HEADER.finditer(text)]

    for start, end in pairwise([0, *titles, len(text)]):
        if text[start:end].strip():
            yield partial(parse_poscar, text[start:end])
