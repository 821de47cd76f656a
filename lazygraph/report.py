"""What `load` reduced and skipped, and why."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

__all__ = ["Reduction", "Remark", "Report"]


class Reduction(NamedTuple):
    """A structure that was replaced by its primitive cell."""

    id: str
    atoms_read: int
    atoms_kept: int


class Remark(NamedTuple):
    """What there is to say of one structure, file or property."""

    id: str
    reason: str


@dataclass(repr=False)
class Report:
    """What `load` reduced and skipped, and why.

    Attributes:
        reduced: the structures that were replaced by their primitive cells.
        skipped: the structures that `errors="skip"` left out.
        unlisted: the files and frames left out because the label table does not list them.
        ignored: the files left out because they have no structure format.
        ordered: the ids of the structures that `disorder="majority"` changed.
        warnings: what was loaded but looks wrong, such as a formula or a density.
        incomplete: property -> the number of structures that lack it, and hold NaN.
        converted: each label that was brought into lazygraph's units and signs, and how.
    """

    reduced: list[Reduction] = field(default_factory=list)
    skipped: list[Remark] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    ordered: list[str] = field(default_factory=list)
    warnings: list[Remark] = field(default_factory=list)
    incomplete: dict[str, int] = field(default_factory=dict)
    converted: list[Remark] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Report()) | state)  # Older pickles lack the later fields.

    def __repr__(self) -> str:
        counts = [f"{len(entries):,} {kind}" for kind, entries in vars(self).items() if entries]
        return f"Report({', '.join(counts)})"
