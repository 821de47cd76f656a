"""The public data sets: how each is recognized, how it names its labels, and its columns in Parquet."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazygraph.errors import StructureError
from lazygraph.labels import VASP_STRESS, as_tensor
from lazygraph.report import LabelFault, LabelNote, Remark
from lazygraph.structures.elements import atomic_numbers
from lazygraph.structures.frames import NO_CELL, PERIODIC, Frame


@dataclass(frozen=True)
class PublicSet:
    """How a data set names its ids and labels. The defaults change nothing."""

    name: str = ""
    id_key: str | None = None  # Among the record's fields, or those under its `data`.
    group: str = "group"  # The tag for the key above a record's own.
    energy: str | None = None  # The label that also serves as `energy`.
    renamed: dict[str, str] = field(default_factory=dict)  # Per-atom labels: the set's name -> ASE's.
    per_atom: tuple[str, ...] = ()
    per_spin: tuple[str, ...] = ()  # Labels with a second value only where the spins differ.
    texts: tuple[str, ...] = ()  # Tags, although many of their values look like numbers.
    unused: tuple[str, ...] = ()  # Fields that only repeat what the structure says.
    stress_unit: str | None = None
    raw_stress: str | None = None  # Where the set does not document its unit, this keeps the stress as it is.

    def take_id(self, record: dict[str, Any]) -> Any:
        """Remove the set's own id from `record`, and return it."""
        if self.id_key is None:
            return None
        if self.id_key not in record and isinstance(record.get("data"), dict):
            record["data"] = dict(record["data"])
            return record["data"].pop(self.id_key, None)
        return record.pop(self.id_key, None)

    def convert(self, frame: Frame) -> None:
        """Give the labels of `frame` their usual names, and state the unit of its stress."""
        labels, atom_labels = frame.properties, frame.atom_properties
        if self.energy in labels and "energy" not in labels:
            labels["energy"] = labels[self.energy]
            frame.converted += (Remark("energy", f"is {self.name}'s {self.energy}, in eV"),)
        for theirs, ours in self.renamed.items():
            if theirs in atom_labels and ours not in atom_labels:
                atom_labels[ours] = atom_labels.pop(theirs)
                frame.aliases += ((theirs, ours),)
                frame.converted += (Remark(ours, f"is {self.name}'s {theirs}, with its values unchanged"),)
        for name in self.per_spin:
            if name in labels and labels[name].size == 1:
                labels[name] = np.append(labels[name], np.nan)

        if self.raw_stress is None:
            stress = labels.get("stress")
        elif "stress" in labels and self.raw_stress in labels:
            return  # Somebody has converted it.
        else:
            stress = labels.pop("stress", labels.get(self.raw_stress))
        if stress is not None:
            self._convert_stress(frame, stress)

    def _convert_stress(self, frame: Frame, stress: NDArray[Any]) -> None:
        if self.raw_stress:
            frame.properties[self.raw_stress] = stress
        if self.stress_unit:
            frame.properties["stress"], frame.units["stress"] = as_tensor(stress), self.stress_unit
            if self.raw_stress:
                frame.aliases += ((self.raw_stress, "stress"),)
            if frame.properties["stress"].shape != (3, 3):
                fault = f"'stress' has shape {stress.shape}. Give it 6 or 9 numbers."
                frame.notes += (LabelFault(fault, "stress"),)
        elif self.raw_stress:
            frame.notes += (_UNKNOWN_UNIT,)


_UNKNOWN_UNIT = LabelNote(
    "the unit and sign of its stress could not be confirmed, so it is kept unchanged as 'raw_stress', which "
    'no adapter reads. If you know them, say so, as in labels={"stress": "raw_stress", ...} and '
    f'units={{"stress": "{VASP_STRESS}"}}.',
    "raw_stress",
)
_NO_SET = PublicSet()
_DDEC6 = "bond_order_sums spin_moments dipoles rsquared_moments rcubed_moments rfourth_moments".split()
_MATPES = PublicSet(
    "MatPES",
    id_key="matpes_id",
    renamed={"magmom": "magmoms"},
    per_atom=(*_DDEC6, *(f"ddec6_{name}" for name in _DDEC6)),
    texts=("point_group",),
    unused=("builder_meta", "elements"),
    stress_unit=VASP_STRESS,
)
# The forces are the gradient of the uncorrected energy, on which MACE and SevenNet train.
_MPTRJ = PublicSet(
    "MPtrj",
    group="mp_id",
    energy="uncorrected_total_energy",
    renamed={"force": "forces", "magmom": "magmoms"},
    per_atom=("force", "magmom"),
    stress_unit=VASP_STRESS,
)
# The unit of these two stresses is known from their users. See docs/datasets.md.
_LEMAT = PublicSet(
    "LeMat",
    id_key="immutable_id",
    renamed={"magnetic_moments": "magmoms"},
    per_atom=("magnetic_moments",),
    unused=("elements", "elements_ratios"),
    stress_unit=VASP_STRESS,
    raw_stress="stress_tensor",
)
_OPTIMADE = replace(_LEMAT, stress_unit=None, raw_stress="raw_stress")
_ALEXANDRIA = PublicSet(
    "Alexandria",
    id_key="mat_id",
    group="mat_id",
    energy="energy_total",
    renamed={"magmom": "magmoms"},
    stress_unit=VASP_STRESS,
    raw_stress="raw_stress",
)
# Users write their own data in the layouts of MatPES and MPtrj, and not always in VASP's units.
_LOOKALIKE = PublicSet(per_atom=_MPTRJ.per_atom, raw_stress="raw_stress")
_OMAT = PublicSet("OMat24", id_key="sid", unused=("elements",))
_OMOL = PublicSet("OMol25", id_key="source", per_spin=("homo_energy", "homo_lumo_gap"))


def recognize(record: dict[str, Any], path: tuple[str | int, ...]) -> PublicSet:
    """Return the set that a record is from. `path` has the keys and positions that lead to it."""
    # The isolated atoms of MatPES have no id.
    if "matpes_id" in record or {"functional", "cohesive_energy_per_atom", "provenance"} <= record.keys():
        return _MATPES
    if {"lattice", "pbc", "species", "positions"} <= record.keys():
        return _LOOKALIKE
    if "cartesian_site_positions" in record:
        return _LEMAT if "stress_tensor" in record else _OPTIMADE
    # Copies of MPtrj that others have converted say "forces".
    if "forces" not in record:
        is_in_place = len(path) == 2 and all(isinstance(key, str) for key in path)
        has_total = "uncorrected_total_energy" in record or "corrected_total_energy" in record
        if has_total and (is_in_place or "force" in record):
            return _MPTRJ
        if is_in_place and "force" in record and "energy_per_atom" in record:
            return _LOOKALIKE
    is_entry = isinstance(record.get("data"), dict) and "mat_id" in record["data"]
    is_step = len(path) == 4 and path[2] == "steps" and str(path[0]).startswith("agm")
    return _ALEXANDRIA if is_entry or is_step else _NO_SET


def recognize_fair(fields: dict[str, Any]) -> PublicSet:
    """Return the set of a row of an .aselmdb file. In others than OMol25, a source is seldom an id."""
    is_omol = "source" in fields and not {"data_id", "homo_lumo_gap", "spin"}.isdisjoint(fields)
    return _OMOL if is_omol and "sid" not in fields else _OMAT


class FlatLayout(NamedTuple):
    """The columns that hold a structure in a row of Parquet. Positions are Cartesian."""

    symbols: str
    positions: str
    cell: str
    pbc: str


_MATPES_COLUMNS = FlatLayout("species", "positions", "lattice", "pbc")
_OPTIMADE_COLUMNS = FlatLayout(
    "species_at_sites", "cartesian_site_positions", "lattice_vectors", "dimension_types"
)


def flat_layout(row: dict[str, Any]) -> FlatLayout | None:
    """Return the columns over which `row` spreads a structure, if it does."""
    if _MATPES_COLUMNS.positions in row and all(name in row for name in _MATPES_COLUMNS):
        return _MATPES_COLUMNS
    if (
        _OPTIMADE_COLUMNS.positions in row
        and _OPTIMADE_COLUMNS.symbols in row
        and _OPTIMADE_COLUMNS.cell in row
    ):
        return _OPTIMADE_COLUMNS
    return None


def from_flat_row(layout: FlatLayout, row: dict[str, Any]) -> Frame:
    symbols, positions, cell, pbc = (row.get(name) for name in layout)
    periodic = PERIODIC if pbc is None else np.array(pbc, bool).reshape(3)
    if symbols is None or positions is None or (cell is None and periodic.any()):
        empty = next(name for name in layout if row.get(name) is None)
        raise StructureError(f"its {empty!r} is empty. Fill it, or remove the row.")
    if layout == _OPTIMADE_COLUMNS and isinstance(row.get("species"), list):
        for kind in row["species"]:
            if isinstance(kind, dict) and kind.get("concentration") not in (None, [1]):
                raise StructureError(f"species {kind.get('name')!r} is partly occupied. Load it from a CIF.")
    are_numbers = np.asarray(symbols).dtype.kind in "iu"
    numbers = np.array(symbols, np.int64) if are_numbers else atomic_numbers(symbols)
    positions = np.array(positions, np.float64)
    if positions.size != 3 * len(numbers) or positions.shape[1:] not in ((), (3,)):
        raise StructureError(
            f"{layout.positions!r} has shape {positions.shape}, for {len(numbers)} atoms. Give each three."
        )
    cell = NO_CELL if cell is None else np.array(cell, np.float64).reshape(3, 3)
    return Frame(numbers, positions.reshape(-1, 3), cell, periodic)
