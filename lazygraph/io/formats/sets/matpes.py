"""MatPES, by Kaplan and others: JSON records up to 2025.2, then Parquet. Its package states the units."""

from typing import Any

from lazygraph.io.formats.sets.published import PublicSet

ID_KEY = "matpes_id"

_DDEC6 = (
    "bond_order_sums",
    "spin_moments",
    "dipoles",
    "rsquared_moments",
    "rcubed_moments",
    "rfourth_moments",
)
_MATPES = PublicSet(
    "MatPES",
    id_key=ID_KEY,
    renamed={"magmom": "magmoms"},
    per_atom=(*_DDEC6, *(f"ddec6_{name}" for name in _DDEC6)),
    texts=("point_group",),
    unused=("builder_meta", "elements"),
    has_vasp_stress=True,
)
_LOOKALIKE = PublicSet("this file", unconfirmed_stress="raw_stress")


def recognize(record: dict[str, Any], path: tuple[str | int, ...]) -> PublicSet | None:
    # The isolated atoms have no id.
    if ID_KEY in record or {"functional", "cohesive_energy_per_atom", "provenance"} <= record.keys():
        return _MATPES
    return _LOOKALIKE if {"lattice", "pbc", "species", "positions"} <= record.keys() else None
