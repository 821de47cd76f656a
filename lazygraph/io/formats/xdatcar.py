"""XDATCAR of VASP 5 and 6: each frame is a POSCAR, whose header is repeated only if the cell changes."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

from lazygraph.io.formats._poscar_text import count_atoms, parse_poscar
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Parse
from lazygraph.io.formats.text import excerpt, truncated

# Until VASP 5.2 a blank line stood where "Direct configuration=" does.
_MARK = re.compile(r"\s*(?:$|direct\b|cartesian\b)", re.IGNORECASE)
_ROW = re.compile(r"\s*[-+]?[\d.]\S*\s*[-+\s][\d.]")
_SHORTEST_HEADER = 6


def split(file: File) -> Iterator[Parse]:
    header, count = "", 0
    above: list[str] = []
    with file.text() as stream:
        for line in stream:
            is_first_row = above and _MARK.match(above[-1]) and _ROW.match(line)
            if is_first_row and len(above) > _SHORTEST_HEADER and "".join(above[:-1]).strip():
                header = _from_title(above[:-1])
                count = count_atoms(header)
            elif not (is_first_row and header and not "".join(above[:-1]).strip()):
                above.append(line)
                continue
            rows = [line, *islice(stream, max(0, count - 1))]
            if len(rows) < count:
                raise truncated(f"the last frame has {len(rows)} of its {count} atoms")
            yield partial(parse_poscar, header + (above[-1].strip() or "Direct") + "\n" + "".join(rows))
            above = []
    if rest := "".join(above).strip():
        raise truncated(f"no frame follows {excerpt(rest)}")


def _from_title(lines: list[str]) -> str:
    """Blank lines may part the files of a restarted run, and the title may be blank too."""
    first = next(at for at, line in enumerate(lines) if line.strip())
    is_scale = first and any(map(_ROW.match, lines[first + 1 : first + 2]))
    return "".join(lines[first - bool(is_scale) :])
