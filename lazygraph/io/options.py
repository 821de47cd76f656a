"""The arguments of `load` that decide what it returns, checked once."""

from dataclasses import dataclass

from lazygraph._arguments import check_choice, check_length
from lazygraph.io.formats import resolve_format

SKIP_REMEDY = 'Pass errors="skip" to leave it out.'


@dataclass
class Options:
    primitive: bool = True
    tolerance: float = 1e-3
    extensive: tuple[str, ...] | None = None
    disorder: str = "raise"
    errors: str = "raise"
    format: str | None = None

    def __post_init__(self) -> None:
        check_choice("disorder", self.disorder, ("raise", "majority"))
        check_choice("errors", self.errors, ("raise", "skip"))
        check_length("tolerance", self.tolerance)
        if self.format is not None:
            self.format = resolve_format(self.format)
