"""POSCAR, CONTCAR and XDATCAR, of VASP 4 to 6. Constraints and velocities are not read."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise, takewhile

import numpy as np

from lazygraph.convert.frames import PERIODIC, Floats, Frame
from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Parse
from lazygraph.io.formats.text import excerpt, is_number, to_floats, truncated
from lazygraph.structures.elements import NUMBERS, atomic_numbers
from lazygraph.structures.ragged import Integers

_SPECIES_LINE = 5
# The first words of what VASP itself writes after the atoms.
_BLOCKS = ("lattice", "cartesian", "direct", "augmentation")
_COMMENT = re.compile("[#!].*")
# In fixed columns a minus sign can take the place of the space.
_TOUCHING = re.compile(r"-(?<=\d-)(?=\d*\.)")
_NUMBER = r"[ \t]*[-+]?[\d.]\S*"
_REMARK = r"[ \t]*(?:[#!].*)?\n"
# A scale, three vectors, and species or counts. The velocities of a CONTCAR never look so.
_HEADER = re.compile(
    rf"\n{_NUMBER}{_REMARK}(?:{_NUMBER}(?:[ \t]{_NUMBER}){{2}}{_REMARK}){{3}}"
    rf"(?=[ \t]*[A-Za-z]|(?:[ \t]*[1-9]\d*\b)+{_REMARK}[ \t]*[A-Za-z])"
)
# Until VASP 5.2 a blank line stood where "Direct configuration=" does.
_MARK = re.compile(r"\s*(?:$|direct\b|cartesian\b)", re.IGNORECASE)
_ROW = re.compile(r"\s*[-+]?[\d.]\S*\s*[-+\s][\d.]")
_SHORTEST_HEADER, _LONGEST_HEADER = 6, 1000


def split(file: File) -> Iterator[Parse]:
    text = file.read_text()
    if "Direct configuration=" in text.partition("\n")[2]:
        yield from split_xdatcar(file)
        return
    titles = [text.rfind("\n", 0, header.start()) + 1 for header in _HEADER.finditer(text)]
    for start, end in pairwise([0, *titles, len(text)]):
        if text[start:end].strip():
            yield partial(parse_poscar, text[start:end])


def split_xdatcar(file: File) -> Iterator[Parse]:
    """Each frame is a POSCAR, whose header is repeated only if the cell changes."""
    header, count = "", 0
    above: list[str] = []
    with file.text() as stream:
        for line in stream:
            is_first_row = above and _MARK.match(above[-1]) and _ROW.match(line)
            if is_first_row and len(above) > _SHORTEST_HEADER and "".join(above[:-1]).strip():
                header = _from_title(above[:-1])
                count = sum(_species_and_counts(_rows(header))[1])
            elif not (is_first_row and header and not "".join(above[:-1]).strip()):
                above.append(line)
                if len(above) > _LONGEST_HEADER:
                    break
                continue
            rows = [line, *islice(stream, max(0, count - 1))]
            if len(rows) < count:
                raise truncated(f"the last frame has {len(rows)} of its {count} atoms")
            yield partial(parse_poscar, header + (above[-1].strip() or "Direct") + "\n" + "".join(rows))
            above = []
    rest = "".join(above)
    if rest.strip() or len(above) > _LONGEST_HEADER:
        raise truncated(f"no frame follows {excerpt(rest)}")


def _from_title(lines: list[str]) -> str:
    """Blank lines may part the files of a restarted run, and the title may be blank too."""
    first = next(at for at, line in enumerate(lines) if line.strip())
    is_scale = first and any(map(_ROW.match, lines[first + 1 : first + 2]))
    return "".join(lines[first - bool(is_scale) :])


def split_words(line: str) -> list[str]:
    return _TOUCHING.sub(" -", line).split()


def _rows(text: str) -> list[list[str]]:
    return [line.split() for line in _TOUCHING.sub(" -", _COMMENT.sub("", text)).rstrip().split("\n")]


def parse_poscar(text: str) -> Frame:
    title = text.partition("\n")[0]
    rows = _rows(text)
    if len(rows) < _SPECIES_LINE + 3:
        raise truncated(f"there are {len(rows)} lines, too few for a POSCAR")
    lattice = _triples(rows, 2, 3)
    scale = _scale(rows[1], lattice)
    species, counts, start = _species_and_counts(rows)
    if _initial(rows, start) == "s":  # Selective dynamics
        start += 1
    is_cartesian = _initial(rows, start) in ("c", "k")
    start, end = start + 1, start + 1 + sum(counts)
    if len(rows) < end:
        raise truncated(f"{sum(counts)} atoms are declared, but {max(0, len(rows) - start)} are listed")
    if len(rows) > end and len(rows[end]) >= 3 and all(map(is_number, rows[end][:3])):
        raise StructureError(f"more atoms are listed than the {sum(counts)} declared. Correct the counts.")

    cell, coordinates = lattice * scale, _triples(rows, start, sum(counts))
    positions = coordinates * scale if is_cartesian else coordinates @ cell
    _check_rest(rows[end:])
    notes: tuple[str, ...] = ()
    if species:
        numbers = atomic_numbers(map(_symbol, species)).repeat(counts)
    # VASP 4 has no line of species. A row of six ends with its constraints, where F is not fluorine.
    elif all(len(row) in (4, 7) and _symbol(row[-1]) in NUMBERS for row in rows[start:end]):
        numbers = atomic_numbers(_symbol(row[-1]) for row in rows[start:end])
    else:
        numbers = _numbers_from_title(title, counts)
        notes += (f"there is no line of species, so they are taken from the title, {excerpt(title)}.",)
    if "X" in species:
        raise StructureError("the species X is no element. VASP cuts Xe to X. Write the symbol in full.")
    return Frame(numbers, positions, cell, PERIODIC, notes=notes)


def _check_rest(rows: list[list[str]]) -> None:
    """Refuse a title and a scale, or species and counts, after the atoms."""
    for words, numbers in pairwise(rows):
        is_text = words and words[0][0].isalpha() and words[0].lower() not in _BLOCKS
        is_scale = len(numbers) == 1 and is_number(numbers[0])
        if is_text and numbers and (is_scale or all(map(str.isdecimal, numbers))):
            raise StructureError(
                f"another structure seems to begin at {excerpt(' '.join(words))}, but it cannot be read. "
                "Give it a file of its own, or remove it."
            )


def _triples(rows: list[list[str]], start: int, count: int) -> Floats:
    triples = [row[:3] for row in rows[start : start + count]]
    for line, triple in enumerate(triples, start + 1):
        if len(triple) < 3:
            raise StructureError(f"line {line} is {excerpt(' '.join(triple))}. Give it three numbers.")
    return to_floats(triples).reshape(count, 3)


def _scale(words: list[str], lattice: Floats) -> Floats:
    """Return one factor, or one for each Cartesian axis. A negative one stands for the volume."""
    factors = to_floats(list(takewhile(is_number, words)))
    if len(factors) == 1 and factors[0] < 0 and (volume := abs(np.linalg.det(lattice))):
        return np.cbrt(-factors / volume)
    if len(factors) not in (1, 3) or (factors <= 0).any():
        raise StructureError(
            f"line 2 is {excerpt(' '.join(words))}. Give a scale, three of them, or a volume."
        )
    return factors


def _species_and_counts(rows: list[list[str]]) -> tuple[list[str], list[int], int]:
    """Return both lists, each of which VASP wraps after 20 entries, and the index of the next row."""
    species: list[str] = []
    counts: list[int] = []
    index = _SPECIES_LINE
    while _initial(rows, index).isalpha():
        species += rows[index]
        index += 1
    while _initial(rows, index).isdigit() and rows[index][0].isdecimal():
        counts += map(int, takewhile(str.isdecimal, rows[index]))
        index += 1
    if not counts or (species and len(species) != len(counts)):
        raise StructureError(
            f"after the lattice come {len(species)} species and {len(counts)} counts. "
            "Put the elements on line 6, and a count for each on line 7."
        )
    return species, counts, index


def _initial(rows: list[list[str]], index: int) -> str:
    return rows[index][0][0].lower() if index < len(rows) and rows[index] else ""


def _symbol(word: str) -> str:
    """Return the element of a potential's name or a site's label: Fe_pv/3a5b, H1.25, O2-."""
    return re.split(r"[^A-Za-z]", word)[0] or word


def _numbers_from_title(title: str, counts: list[int]) -> Integers:
    """Accept a symbol for each count, or a formula with the same proportions."""
    formula = re.match(r"\s*(?:[A-Z][a-z]?(?![a-z])\d*\s*)*", title)
    terms = re.findall(r"([A-Z][a-z]?)(\d*)", formula[0] if formula else "")
    if len(terms) == len(counts) and all(symbol in NUMBERS for symbol, _ in terms):
        is_list = [symbol for symbol, _ in terms] == title.split()[: len(counts)]
        ratios = {count / max(1, int(stated or 1)) for (_, stated), count in zip(terms, counts, strict=True)}
        if is_list or len(ratios) == 1:
            return atomic_numbers(symbol for symbol, _ in terms).repeat(counts)
    raise StructureError(
        f"there is no line of species, and the title, {excerpt(title)}, does not give them. "
        "Add the elements above the line of counts."
    )
