"""The `labels`, `units` and `missing` of `load`, applied to frames, whole datasets and tables."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lazygraph.common.arguments import check_choice
from lazygraph.convert.frames import Block, Columns, Frame
from lazygraph.convert.toolkits import ATOM_RESULTS, TOTAL_ENERGIES, VOIGT
from lazygraph.errors import StructureError
from lazygraph.io.labels.units import POSITIONS, Unit, parse_unit
from lazygraph.report import LabelNote, Remark
from lazygraph.structures import Structures
from lazygraph.structures.mixtures import is_occupant, occupant_columns

Value = TypeVar("Value")

_EXTENSIVE = (*TOTAL_ENERGIES, "virial", "virials")
PER_ATOM = re.compile(r"(?:per|/)[\s_-]*(?:atom|site)|_pa$", re.IGNORECASE)
# ALIGNN's "stresses" is the cell's, unlike ASE's.
_OF_THE_ATOMS = [name for name in ATOM_RESULTS if name != "stresses"]
_NAMES_SHOWN = 60


@dataclass
class LabelLog:
    """What was met on the way, for the messages at the end. The dicts are ordered sets."""

    offered: dict[str, None] = field(default_factory=dict)  # The source's names, chosen or not.
    warnings: dict[Remark, None] = field(default_factory=dict)

    def update(self, other: LabelLog) -> None:
        self.offered |= other.offered
        self.warnings |= other.warnings


class InUse(frozenset[str]):
    """As `labels`: any of these may be absent, and no other label is checked or taken from a table."""


@dataclass(frozen=True)
class LabelChoice:
    sources: dict[str, str] | None = None  # New name -> the source's. None keeps all.
    units: dict[str, Unit] = field(default_factory=dict)
    missing: str = "raise"
    in_use: InUse | None = None

    @staticmethod
    def of(labels: Any = None, units: Any = None, missing: str = "raise") -> LabelChoice:
        """Check the arguments of `load`."""
        check_choice("missing", missing, ("raise", "nan"))
        in_use = labels if isinstance(labels, InUse) else None
        sources = None if labels is in_use else _as_sources(labels)
        if units is not None and not (isinstance(units, Mapping) and _are_names(units)):
            raise ValueError(f'units is {units!r}, but must map names to units, as in {{"energy": "Ry"}}.')
        if "cell" in (units or ()) and "cell" not in (sources or ()):
            raise ValueError(f"units names 'cell', which has the unit of {POSITIONS!r}. Name that instead.")
        parsed = {name: parse_unit(name, unit) for name, unit in sorted((units or {}).items())}
        if sources is not None and (unknown := sorted(parsed.keys() - {POSITIONS, *sources})):
            raise ValueError(
                f"units names {unknown}, but labels keeps only {list(sources)}. Use the names after renaming."
            )
        return LabelChoice(sources, parsed, missing, in_use)

    @property
    def changes_nothing(self) -> bool:
        return self.sources is None and not self.units

    def keeps(self, source: str) -> bool:
        if self.in_use is not None:
            return self.asks_for(source)
        return self.sources is None or source in self.sources.values()

    def asks_for(self, source: str) -> bool:
        """Tell whether the user named it."""
        named = self.units if self.sources is None else self.sources.values()
        return source in named or source in (self.in_use or ())

    def is_total_energy(self, name: str) -> bool:
        """A total energy stays one under a new name, and an energy per atom never becomes one."""
        source = (self.sources or {}).get(name, name)
        return source in _EXTENSIVE or (name in _EXTENSIVE and not PER_ATOM.search(source))

    def pick(self, named: Mapping[str, Value]) -> dict[str, Value]:
        """Return the chosen entries, under their new names."""
        if self.sources is None:
            return dict(named)
        return {name: named[source] for name, source in self.sources.items() if source in named}

    def rename_tags(self, tags: Mapping[str, Value]) -> dict[str, Value]:
        """Tags are kept whether or not they are chosen."""
        return {name: text for name, text in tags.items() if not self.keeps(name)} | self.pick(tags)

    def apply_to_table(self, columns: Columns) -> tuple[Columns, list[Remark]]:
        """Return the chosen columns in lazygraph's units, and how they were converted."""
        columns = {name: _as_tensor(name, values, 1) for name, values in self.pick(columns).items()}
        factors = {name: unit.factor for name, unit in self.units.items() if name in columns}
        return _scaled(columns, factors), self._remarks(factors)

    def apply_to_frame(self, frame: Frame, log: LabelLog, overridden: Collection[str] = ()) -> Frame:
        """`overridden` are the labels that a table will give it in place of its own."""
        if not self.changes_nothing:
            for theirs, ours in frame.aliases:
                if theirs in (self.sources or {}).values():
                    frame.atom_properties[theirs] = frame.atom_properties[ours]
            notes = tuple(note for note in frame.notes if self._still_doubts(note))
            frame = replace(frame, notes=notes, **self._changes(frame, log, overridden))
            # Under another name, a reader cannot tell the forces on three atoms from a tensor of the cell.
            for name in _OF_THE_ATOMS:
                if name in frame.properties and (self.sources or {}).get(name, name) != name:
                    frame.atom_properties[name] = frame.properties.pop(name)
        for name, values in frame.atom_properties.items():
            if values.shape[:1] != frame.numbers.shape:
                raise StructureError(
                    f"{name!r} has shape {values.shape}, for {len(frame.numbers)} atoms. "
                    "Give each a row, or leave it out of labels."
                )
        return frame

    def apply_to_dataset(self, structures: Structures) -> tuple[Structures, list[Remark]]:
        """Return them with all that is unchanged shared, so that a store stays mapped; and new warnings."""
        block, log = Block.from_structures(structures), LabelLog()
        block = block._replace(**self._changes(block, log, ()))
        self.check_found(log, {*block.properties, *block.atom_properties}, block.tags, {})
        report = replace(
            structures.report,
            warnings=[*structures.report.warnings, *log.warnings],
            incomplete=self.pick(structures.report.incomplete),
            converted=list(block.converted),
        )
        chosen = block.to_structures(report)
        chosen._reading = structures._reading
        return chosen, list(log.warnings)

    def check_found(
        self, log: LabelLog, labels: Collection[str], tags: Collection[str], uneven: Mapping[str, Remark]
    ) -> None:
        """Raise if a name that the user gave is not among the `labels` and `tags` that were loaded."""
        for name in (*(self.sources or ()), *self.units):
            if name in uneven:
                raise StructureError(uneven[name].reason)
        offered = str(list(log.offered)[:_NAMES_SHOWN]) + " and more" * (len(log.offered) > _NAMES_SHOWN)
        sources = self.sources or {}
        if lacking := [source for name, source in sources.items() if name not in labels and name not in tags]:
            raise StructureError(
                f"labels names {lacking}, which no structure has. The source has {offered}. Name only those."
            )
        for name in self.units:
            if name != POSITIONS and name not in labels:
                cause = "holds text" if name in tags else "no structure has"
                raise StructureError(
                    f"units names {name!r}, which {cause}. The source has {offered}. "
                    f"Name only {POSITIONS!r} and labels that hold numbers."
                )

    def _still_doubts(self, note: str) -> bool:
        """A reader's doubt about a label ends when the label is dropped, or the user gives its unit."""
        if not isinstance(note, LabelNote) or not note.label:
            return True
        return any(name not in self.units for name in self.pick({note.label: note}))

    def _changes(self, item: Frame | Block, log: LabelLog, overridden: Collection[str]) -> dict[str, Any]:
        """Return the new fields of one structure or of many."""
        names = (*item.properties, *item.atom_properties, *item.tags)
        log.offered |= {name: None for name in names if not is_occupant(name)}
        properties, atom_properties = (
            {name: values for name, values in self.pick(columns).items() if name not in overridden}
            for columns in (item.properties, item.atom_properties)
        )
        present = {POSITIONS, *properties, *atom_properties}
        sources = {name: (self.sources or {}).get(name, name) for name in present}
        converted = [
            Remark(name, remark.reason)
            for remark in item.converted
            for name in sorted(present)
            if sources[name] == remark.id
        ]
        factors = {name: unit.factor for name, unit in self.units.items() if name in present}
        for name, how in converted:
            if factors.pop(name, 1) != 1:
                reason = f"it is already in lazygraph's units ({how.rstrip('.')}), so the unit "
                reason += f"{self.units[name].spelling!r} is not applied again. Remove it from units."
                log.warnings[Remark(name, reason)] = None
        row_axes = int(isinstance(item, Block))
        properties = {name: _as_tensor(name, values, row_axes) for name, values in properties.items()}
        scale = factors.get(POSITIONS, 1)
        return {
            **({"positions": item.positions * scale, "cell": item.cell * scale} if scale != 1 else {}),
            "properties": _scaled(properties, factors),
            "atom_properties": _scaled(atom_properties, factors) | occupant_columns(item.atom_properties),
            "tags": self.rename_tags(item.tags),
            "converted": (*converted, *self._remarks(factors)),
        }

    def _remarks(self, factors: Mapping[str, float]) -> list[Remark]:
        return [
            Remark(name, f"multiplied by {factor:.10g}, as units gives it in {self.units[name].spelling}")
            for name, factor in factors.items()
            if factor != 1
        ]


def _as_sources(labels: Any) -> dict[str, str]:
    names = [labels] if isinstance(labels, str) else labels
    if isinstance(names, set | frozenset):
        names = sorted(names, key=str)
    if isinstance(names, Iterable):
        pairs = list(names.items()) if isinstance(names, Mapping) else [(name, name) for name in names]
        if all(map(_are_names, pairs)):
            return {str(name): str(source) for name, source in pairs}
    raise ValueError(
        f"labels is {labels!r}, but must be a list of names, or map new names to the source's, "
        'as in {"energy": "REF_energy"}.'
    )


def _are_names(names: Iterable[object]) -> bool:
    return all(isinstance(name, str) and name for name in names)


def _scaled(columns: Columns, factors: Mapping[str, float]) -> Columns:
    return {
        name: values if factors.get(name, 1) == 1 else _times(values, factors[name])
        for name, values in columns.items()
    }


def _times(values: NDArray[Any], factor: float) -> NDArray[Any]:
    """NumPy would round the factor to the precision of the values, and make a scalar of a 0-d array."""
    exact = values[None].astype(np.result_type(values, np.float64)) * factor
    is_wide = values.dtype.kind in "fc" and values.dtype != np.float16
    return (exact.astype(values.dtype) if is_wide else exact).reshape(values.shape)


def _as_tensor(name: str, values: NDArray[Any], row_axes: int) -> NDArray[Any]:
    """Give a stress or virial the (3, 3) shape that readers give it only under its own name."""
    rows, shape = values.shape[:row_axes], values.shape[row_axes:]
    if name == "stress" and shape == (6,):
        return np.take(values, VOIGT, axis=-1)
    if name in ("stress", "virial") and shape == (9,):
        tensor = values.reshape(*rows, 3, 3)
        # Extended XYZ lists a virial by columns.
        return tensor if name == "stress" else np.ascontiguousarray(tensor.swapaxes(-1, -2))
    return values
