"""A force field's labels in users' files: the names that they go by, and their units.

Training and scoring both ask here, so that they read a file in the same way.
"""

from collections.abc import Collection

from torch import Tensor

from lazygraph.adapters.base import find_label
from lazygraph.errors import StructureError
from lazygraph.io.options import made_totals
from lazygraph.labels import (
    GPA_PER_EV_PER_CUBIC_ANGSTROM,
    OTHER_NAMES,
    REFERENCE_PREFIX,
    as_tensor,
    usual_name,
)
from lazygraph.report import conversions_of, provenance_of
from lazygraph.structures import Structures

# The keys that are looked for unless the user names others. ALIGNN's key for the stress implies GPa.
FORCES_KEY, STRESS_KEY = "forces", "stresses"
_FORCE_NAMES = ("forces", *OTHER_NAMES["forces"])
_STRESS_NAMES = ("stress", *OTHER_NAMES["stress"])
# The keys for which those two also stand.
USUAL_KEYS = {
    "forces": [prefix + name for prefix in ("", REFERENCE_PREFIX) for name in _FORCE_NAMES],
    "stress": [STRESS_KEY, *(prefix + name for prefix in ("", REFERENCE_PREFIX) for name in _STRESS_NAMES)],
}


def is_stress(key: str) -> bool:
    return usual_name(key) in (STRESS_KEY, *_STRESS_NAMES)


class ForceLabels:
    """The labels of `structures`, for which the user has named these `units`.

    Where no key is given, the forces and the stress have the prefix of the `energy`, such as `REF_`.

    Attributes:
        of_alignn: the labels that come from ALIGNN's own files. Whatever their keys, an energy among them is
            that of one atom, and a stress is in GPa.
    """

    def __init__(self, structures: Structures, units: Collection[str] | None, energy: str) -> None:
        self._prefix = energy[: len(energy) - len(usual_name(energy))]
        self._structures, converted = structures, conversions_of(structures)
        self._converted = {remark.id for remark in converted} | set(units or ())
        self.of_alignn = set(provenance_of(structures).of_alignn or ()) - made_totals(converted)

    def of_atoms(self, key: str) -> Tensor | None:
        """Return a label with a row for each atom, or None if there is none."""
        labels = self._structures.atom_properties
        if key == FORCES_KEY:
            key = _find_key(labels, _FORCE_NAMES) or key
        return find_label(self._structures, "forces") if key == FORCES_KEY else labels.get(key)

    def forces(self, key: str | None = None) -> Tensor | None:
        """Return (N, 3) in eV/Å, or None if there are none."""
        key = key or self._beside_energy(self._structures.atom_properties, _FORCE_NAMES) or FORCES_KEY
        forces = self.of_atoms(key)
        if forces is not None and forces.shape[1:] != (3,):
            raise _misshapen(key, forces, "three numbers for each atom")
        return forces

    def stress(self, key: str | None = None) -> Tensor | None:
        """Return (B, 3, 3) in GPa, or None if there is none."""
        labels = self._structures.properties
        key = key or self._beside_energy(labels, _STRESS_NAMES) or STRESS_KEY
        if key == STRESS_KEY and key not in labels:
            key = _find_key(labels, _STRESS_NAMES) or key
        if key not in labels:
            return None
        stress = as_tensor(labels[key].double(), row_axes=1)
        if usual_name(key) in OTHER_NAMES["stress"]:
            if labels[key].shape[1:] not in ((3, 3), (9,)):
                raise _misshapen(key, labels[key], "all nine numbers, as programs differ on the order of six")
            others = {name: values for name, values in labels.items() if name != "stress"}
            return self._in_gpa(others | {usual_name(key): labels[key]})
        if stress.shape[1:] != (3, 3):
            raise _misshapen(key, stress, "six or nine numbers")
        if key not in self._converted:
            if key == STRESS_KEY or key in self.of_alignn:
                return stress
            if usual_name(key) != "stress":
                raise StructureError(
                    f"The unit of {key!r} is unknown. Give it, as in --units {key}=eV/Ang^3 or "
                    f"--units {key}=GPa."
                )
        return self._in_gpa(labels | {"stress": stress})

    def _beside_energy(self, keys: Collection[str], names: tuple[str, ...]) -> str | None:
        found = [self._prefix + name for name in names if self._prefix + name in keys]
        return found[0] if found and self._prefix else None

    def _in_gpa(self, labels: dict[str, Tensor]) -> Tensor:
        """Return the stress among the labels, with its gaps filled from any virial."""
        stress = find_label(self._structures.replace(properties=labels), "stress")
        assert stress is not None
        return stress.double() * GPA_PER_EV_PER_CUBIC_ANGSTROM


def _find_key(keys: Collection[str], names: tuple[str, ...]) -> str | None:
    """Return the first of the `names` among the keys, or else a key such as `REF_forces`."""
    found = [name for name in names if name in keys] or [key for key in keys if usual_name(key) in names]
    return found[0] if found else None


def _misshapen(key: str, values: Tensor, wanted: str) -> StructureError:
    return StructureError(
        f"{key!r} has rows of shape {tuple(values.shape[1:])}. Give it {wanted}, or leave it out of labels."
    )
