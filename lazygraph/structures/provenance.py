"""How `load` read some structures. They and their slices carry it, and a store keeps it."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Provenance(NamedTuple):
    """None stands for what is not known."""

    primitive: bool | None = None  # Whether every crystal without per-atom labels is in its primitive cell.
    tolerance: float | None = None
    reader: str | None = "lazygraph"
    reduced: bool = False  # Whether any cell is smaller than it was in its file.
    extensive: list[str] | None = None  # The labels that were scaled with such a cell.


def provenance_of(structures: Any) -> Provenance:
    """Return that of a `Structures`, which has only a part of it if an earlier release pickled it."""
    fields = structures._reading or {}
    return (
        Provenance(**fields)
        if "reduced" in fields
        else Provenance(**fields, reduced=bool(structures.report.reduced))
    )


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
    )
