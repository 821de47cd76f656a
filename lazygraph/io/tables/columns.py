"""Whether a column of a table holds numbers or text, and which of its cells are missing."""

import re
from collections import Counter
from collections.abc import Sequence

from lazygraph.io.tables.spreadsheet import BOOLEANS, NO_VALUE, is_plain_number

# Unlike an infinity or #DIV/0!, these only say that there is no value.
_MISSING = re.compile(r"|[-+]?nan|#?n/?a|null|none|<na>|[-–\N{EM DASH}]+|\?", re.IGNORECASE)

_WHOLE = r"[-+\N{MINUS SIGN}–]?\d+"
_DECIMAL = rf"{_WHOLE}[.,]\d+(?:[eE][-+]?\d+)?"
_EITHER = rf"(?:{_DECIMAL}|{_WHOLE})"
_COMMON_UNIT = r"(?:%|(?:[mk]?eV|[kMG]?Pa|K|Å|nm|kJ|kcal|Ha|Ry)\b\S*)"
# Cells that are meant as numbers, and must fail as such. Dates, DOIs and names such as 2H-MoS2 are not.
_QUANTITY = re.compile(
    "|".join(
        (
            rf"{_DECIMAL} ?[^\W\d_]+(?:/\S+)?",  # 3.2 μB
            rf"{_EITHER}\s?{_COMMON_UNIT}",  # 300K
            rf"[<>≤≥~≈$€£]=? ?{_EITHER}",  # <0.1
            rf"{_EITHER}(?:\(\d+\)|\*+| ?(?:±|\+/?-) ?{_EITHER})",  # 3.2(1)
            rf"\({_DECIMAL}\)|{_DECIMAL}-|'{_EITHER}",  # A bookkeeper's minus, and Excel's mark of text.
            r"=[A-Z(].*",  # A formula that was never calculated.
        )
    )
)
# Such as "failed" and "timeout", which may fill most of a column of results.
_FEW_WORDS = 2


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def is_meant_as_number(cell: str) -> bool:
    return is_plain_number(cell) or cell.lower() in BOOLEANS or _QUANTITY.fullmatch(cell) is not None


def holds_text(cells: Sequence[str]) -> bool:
    """Tell a column of text from one of numbers, in which a word is a fault."""
    counts = Counter(cells)
    words = [cell for cell in counts if cell and not (is_meant_as_number(cell) or NO_VALUE.fullmatch(cell))]
    if not words:
        return False
    numbers = list(filter(is_meant_as_number, counts))
    if len(words) <= _FEW_WORDS and any(re.search(_DECIMAL, cell) for cell in numbers):
        return False
    return sum(map(counts.__getitem__, words)) > sum(map(counts.__getitem__, numbers))
