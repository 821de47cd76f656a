"""Which character separates the cells of a text table."""

import csv
from itertools import islice

from lazygraph.io.tables.headers import Rows, is_id_heading
from lazygraph.io.tables.spreadsheet import looks_numeric, split_rows

# On a tie the earlier wins: "cu;0,5" has two cells with either a semicolon or a comma.
_MARKS = "\t;,|"
_ROWS_SAMPLED = 200
_CHARACTERS_SAMPLED = 2**17


def find_delimiter(text: str) -> str:
    """Return the delimiter that sets an id's heading apart, or under which most rows hold a number."""
    samples = {delimiter: _sample(text[:_CHARACTERS_SAMPLED], delimiter) for delimiter in f"{_MARKS} "}
    splits = {mark: sum(len(cells) > 1 for cells in samples[mark]) for mark in _MARKS}
    usual = [mark for mark in _MARKS if 2 * splits[mark] > len(samples[mark])]
    # A column of text may hold any delimiter, and numbers too. A header seldom does.
    for mark in usual:
        if any(_is_header(cells) for cells in samples[mark]):
            return mark

    candidates = (
        [mark for mark in _MARKS if 2 * splits[mark] > max(splits.values())] if usual else list(samples)
    )
    scores = {
        delimiter: sum(any(map(looks_numeric, cells[1:])) for cells in samples[delimiter])
        for delimiter in candidates
    }
    # A spoiled label or two must not hand the table to the next delimiter.
    good = [delimiter for delimiter in candidates if 2 * scores[delimiter] > max(scores.values())]
    if not good and not any(splits.values()) and any(map(_is_header, samples[" "][:1])):
        return " " if len({len(cells) for cells in samples[" "]}) == 1 else ","
    return good[0] if good else max(_MARKS, key=splits.__getitem__)


def _sample(text: str, delimiter: str) -> Rows:
    try:
        return [cells for _, cells in islice(split_rows(text, delimiter), _ROWS_SAMPLED) if any(cells)]
    except csv.Error:
        return []


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and is_id_heading(cells[0]) and not any(mark in cells[0] for mark in _MARKS)
