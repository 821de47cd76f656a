"""What lazygraph prints: users' text, sizes and progress."""

import re
from contextlib import nullcontext
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

# Work that ends sooner shows no bar.
QUIET_SECONDS = 1.0
_BYTE_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3}
# All but the newline. With them go the controls of the writing direction, and what UTF-8 cannot hold.
_CONTROLS = re.compile("[\x00-\t\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters but for newlines, so that a file's name cannot steer the terminal."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def one_line(text: str) -> str:
    """Spell out newlines too, so that a name cannot pass for a line of lazygraph's own."""
    return printable(text).replace("\n", "\\n")


def format_bytes(size: float) -> str:
    """Return, say, "512 bytes" or "50.7 kB"."""
    for unit, factor in _BYTE_UNITS.items():
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size:.0f} bytes"


def progress_bar(title: str, total: int | None, is_shown: bool = True) -> Any:
    """Return a bar that shows only on a terminal, and only for long work."""
    if find_spec("tqdm") is None:  # An offline machine with a GPU may have little but torch.
        return nullcontext(SimpleNamespace(update=lambda count=1: None))
    from tqdm import tqdm

    # With disable=None, tqdm asks whether it has a terminal.
    disable = None if is_shown else True
    return tqdm(
        desc=title, total=total, unit=" structures", delay=QUIET_SECONDS, leave=False, disable=disable
    )
