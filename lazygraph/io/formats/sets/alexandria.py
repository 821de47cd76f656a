"""Alexandria, by Schmidt, Marques and others: pymatgen's entries, and the steps of their relaxations."""

from typing import Any

from lazygraph.io.formats.sets.published import PublicSet

# Those who convert it disagree on the unit of its stress.
_ALEXANDRIA = PublicSet(
    "Alexandria",
    id_key="mat_id",
    group="mat_id",
    energy="energy_total",
    renamed={"magmom": "magmoms"},
    unconfirmed_stress="raw_stress",
)


def recognize(record: dict[str, Any], path: tuple[str | int, ...]) -> PublicSet | None:
    is_entry = isinstance(data := record.get("data"), dict) and "mat_id" in data
    is_step = len(path) == 4 and path[2] == "steps" and str(path[0]).startswith("agm")
    return _ALEXANDRIA if is_entry or is_step else None
