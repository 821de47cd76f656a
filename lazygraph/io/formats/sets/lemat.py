"""LeMat-Bulk and LeMat-Traj, by LeMaterial: Parquet with OPTIMADE's columns."""

from typing import Any

from lazygraph.io.formats.sets.published import PublicSet

# Its fetcher passes on the stress of each source database, and states no unit for it.
_LEMAT = PublicSet(
    "LeMat",
    id_key="immutable_id",
    renamed={"magnetic_moments": "magmoms"},
    per_atom=("magnetic_moments",),
    unused=("elements", "elements_ratios"),
    unconfirmed_stress="stress_tensor",
)


def recognize(record: dict[str, Any], path: tuple[str | int, ...]) -> PublicSet | None:
    return _LEMAT if "cartesian_site_positions" in record else None
