"""How a public set names its fields, and what brings its labels to lazygraph's conventions."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lazygraph.convert.frames import Frame
from lazygraph.io.formats.parsing import LabelFault
from lazygraph.report import LabelNote, Remark


@dataclass(frozen=True)
class PublicSet:
    """The defaults change nothing."""

    name: str = ""
    id_key: str | None = None  # Among the record's fields, or those under its `data`.
    group: str = "group"  # The tag for the key above a record's own.
    energy: str | None = None  # The label that also serves as `energy`.
    renamed: dict[str, str] = field(default_factory=dict)  # Per-atom labels: the set's name -> ASE's.
    per_atom: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()  # Tags, although many of their values look like numbers.
    unused: tuple[str, ...] = ()  # Fields that only repeat what the structure says.
    has_vasp_stress: bool = False  # In kbar, compression positive.
    unconfirmed_stress: str | None = None  # The name under which a stress of unknown unit is kept.

    def take_id(self, record: dict[str, Any]) -> Any:
        if self.id_key is None:
            return None
        if self.id_key not in record and isinstance(record.get("data"), dict):
            record["data"] = dict(record["data"])
            return record["data"].pop(self.id_key, None)
        return record.pop(self.id_key, None)

    def convert(self, frame: Frame) -> None:
        labels, atom_labels = frame.properties, frame.atom_properties
        if self.energy in labels and "energy" not in labels:
            labels["energy"] = labels[self.energy]
            frame.converted += (Remark("energy", f"is {self.name}'s {self.energy}, in eV"),)
        for theirs, ours in self.renamed.items():
            if theirs in atom_labels and ours not in atom_labels:
                atom_labels[ours] = atom_labels.pop(theirs)
                frame.aliases += ((theirs, ours),)
                frame.converted += (Remark(ours, f"is {self.name}'s {theirs}, with its values unchanged"),)
        if self.has_vasp_stress and "stress" in labels:
            if (shape := labels["stress"].shape) != (3, 3):
                frame.notes += (LabelFault(f"'stress' has shape {shape}. Give it 6 or 9 numbers.", "stress"),)
            labels["stress"] = labels["stress"] * self._per_kbar
            how = f"from {self.name}'s kbar, compression positive, to eV/Å³, tension positive"
            frame.converted += (Remark("stress", how),)
        if (name := self.unconfirmed_stress) is not None:
            if "stress" in labels and name not in labels:
                labels[name] = labels.pop("stress")
            if name in labels:
                frame.notes += (self._doubt,)

    @cached_property
    def _per_kbar(self) -> float:
        from ase.units import GPa

        return -0.1 * GPa

    @cached_property
    def _doubt(self) -> LabelNote:
        name = str(self.unconfirmed_stress)
        return LabelNote(
            f"the unit and sign of {self.name}'s stress could not be confirmed, so it is kept unchanged as "
            f"{name!r}, which no adapter reads. If you know them, say so, as in "
            f'labels={{"stress": "{name}", ...}} and units={{"stress": "-kbar"}}.',
            name,
        )
