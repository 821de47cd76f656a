"""What `load` reduced and skipped, and how it read the structures."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazygraph.common.printable import printable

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


class Provenance(NamedTuple):
    """How `load` read some structures. Their slices and their store keep it. None means unknown."""

    primitive: bool | None = None  # Whether every crystal without per-atom labels is in its primitive cell.
    tolerance: float | None = None
    reader: str | None = "lazygraph"
    reduced: bool = False  # Whether any cell is smaller than it was in its file.
    extensive: list[str] | None = None  # The labels that were scaled with such a cell.
    of_alignn: list[str] | None = None  # The labels that an id_prop file gave, and so have ALIGNN's units.
    converted: list[list[str]] | None = None  # As in the report, which a slice does not keep.


class LabelNote(str):
    """A reader's warning about a label. However many structures share it, the report has it once."""

    label: str

    def __new__(cls, text: str, label: str = "") -> "LabelNote":
        note = super().__new__(cls, text)
        note.label = label
        return note


class LabelFault(LabelNote):
    """A note that becomes an error if its label is chosen."""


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
        unknown_labels: the labels that kept cells from being reduced, as they may grow with the cell.
    """

    reduced: list[Reduction] = field(default_factory=list)
    skipped: list[Remark] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    ordered: list[str] = field(default_factory=list)
    warnings: list[Remark] = field(default_factory=list)
    incomplete: dict[str, int] = field(default_factory=dict)
    converted: list[Remark] = field(default_factory=list)
    unknown_labels: list[str] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Report()) | state)  # Older pickles lack the later fields.

    def __repr__(self) -> str:
        counts = [f"{len(entries):,} {kind}" for kind, entries in vars(self).items() if entries]
        return f"Report({', '.join(counts)})"


def without_repeats(warnings: Iterable[Remark]) -> list[Remark]:
    """Return the warnings, with each `LabelNote` only where it first occurs."""
    kept, seen = [], set()
    for remark in warnings:
        if not isinstance(remark.reason, LabelNote) or remark.reason not in seen:
            kept.append(remark)
            seen.add(remark.reason)
    return kept


def warning_lines(report: Report) -> list[str]:
    """Return what a user who never opens the report should still be warned of."""
    lines = []
    if report.skipped:
        lines.append(f"Skipped {report.skipped[0].reason}{_and_more(len(report.skipped), 'skipped')}")
    if report.warnings:
        name, reason = report.warnings[0]
        lines.append(f"{name}: {reason}{_and_more(len(report.warnings), 'warnings')}")
    if report.unknown_labels:
        lines.append(
            f"Cells with the labels {report.unknown_labels[:10]} were not reduced, since those may grow with "
            "the cell. To reduce them, pass primitive=True if none does, or else extensive=[...] with all "
            "that do, total energies included."
        )
    return list(map(printable, lines))


def _and_more(count: int, kind: str) -> str:
    return f" See .report.{kind} for {count - 1:,} more." if count > 1 else ""


def provenance_of(structures: Any) -> Provenance:
    """Return how a `Structures` was read."""
    fields = structures._reading or {}
    if "reduced" in fields:
        return Provenance(**fields)
    # An earlier release did not record this.
    return Provenance(**fields, reduced=bool(structures.report.reduced))


def conversions_of(structures: Any) -> list[Remark]:
    """Return the conversions that the labels of a `Structures` have had, even if it is a slice."""
    remembered = (structures._reading or {}).get("converted") or ()
    return structures.report.converted or [Remark(*each) for each in remembered]


def join_provenances(provenances: Sequence[Provenance]) -> Provenance:
    """Return what holds for structures that were read in all of these ways."""

    def shared(values: list[Any]) -> Any:
        return values[0] if values and values.count(values[0]) == len(values) else None

    return Provenance(
        primitive=shared([each.primitive for each in provenances]),
        tolerance=shared([each.tolerance for each in provenances]),
        reader=shared([each.reader for each in provenances]),
        reduced=any(each.reduced for each in provenances),
        extensive=shared([each.extensive for each in provenances if each.reduced]),
        of_alignn=shared([each.of_alignn for each in provenances]),
        converted=shared([each.converted for each in provenances]),
    )
