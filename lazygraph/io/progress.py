"""A progress bar that shows only on a terminal, and only for long work."""

from typing import Any

QUIET_SECONDS = 1.0


def progress_bar(title: str, total: int | None, is_shown: bool = True) -> Any:
    from tqdm import tqdm

    # With disable=None, tqdm asks whether it has a terminal.
    disable = None if is_shown else True
    return tqdm(
        desc=title, total=total, unit=" structures", delay=QUIET_SECONDS, leave=False, disable=disable
    )
