"""MPtrj, by Deng and others: a JSON dict from materials to frames to records. CHGNet's loader reads it."""

from typing import Any

from lazygraph.io.formats.sets.published import PublicSet

# The forces are the gradient of the uncorrected energy, on which MACE and SevenNet train.
_MPTRJ = PublicSet(
    "MPtrj",
    group="mp_id",
    energy="uncorrected_total_energy",
    renamed={"force": "forces", "magmom": "magmoms"},
    per_atom=("force", "magmom"),
    has_vasp_stress=True,
)
# Users write their own data in this layout for CHGNet, and not always in VASP's units.
_LOOKALIKE = PublicSet("this file", per_atom=_MPTRJ.per_atom, unconfirmed_stress="raw_stress")


def recognize(record: dict[str, Any], path: tuple[str | int, ...]) -> PublicSet | None:
    # Copies that others have converted say "forces".
    if "forces" in record:
        return None
    is_in_place = len(path) == 2 and all(isinstance(key, str) for key in path)
    has_total = "uncorrected_total_energy" in record or "corrected_total_energy" in record
    if has_total and (is_in_place or "force" in record):
        return _MPTRJ
    return _LOOKALIKE if is_in_place and "force" in record and "energy_per_atom" in record else None
