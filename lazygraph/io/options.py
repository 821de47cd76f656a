"""The options of `load`, checked once, and how its `labels` and `units` apply to what is read."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lazygraph.errors import StructureError, check_choice, check_length
from lazygraph.io.formats import resolve_format
from lazygraph.labels import (
    ATOM_LABELS,
    POSITIONS,
    TARGET,
    in_usual_shape,
    is_intensive,
    is_per_atom,
    is_total,
    stated_unit,
    unit_of,
)
from lazygraph.report import LabelFault, LabelNote, Remark, Report
from lazygraph.structures.elements import NUMBERS, occupant_columns
from lazygraph.structures.frames import Block, Columns, Frame
from lazygraph.units import Unit

Value = TypeVar("Value")

TOLERANCE = 1e-3
# ALIGNN's "stresses" is the cell's, unlike ASE's.
_ATOM_LABELS = [name for name in ATOM_LABELS if name != "stresses"]
_NAMES_SHOWN = 60
# How the report says that a label was stated per atom, and has become a total.
_TIMES_ATOMS = " and by the number of atoms"


class InUse(frozenset[str]):
    """The labels that a model reads, as `labels`. Any may be absent, and no other is checked."""


class Conversion(NamedTuple):
    """How the labels of a structure or a table come into lazygraph's units, by their new names."""

    factors: dict[str, float]
    per_atom: list[str]  # Totals that are stated per atom. They await the number of atoms.
    converted: list[Remark]
    notes: list[LabelNote]

    def add(self, name: str, source: str, unit: Unit, giver: str) -> None:
        """Convert the label `name` from `unit`, which `giver` gave, unless that changes nothing."""
        times_atoms = unit.is_per_atom and _is_total(name, source)
        if unit.factor is None or (unit.factor == 1 and not times_atoms):
            return
        self.factors[name] = unit.factor
        amount = f"{unit.factor:.10g}"
        if times_atoms:
            self.per_atom.append(name)
            amount += _TIMES_ATOMS
        self.converted.append(Remark(name, f"multiplied by {amount}, as {giver} gives it in {unit.spelling}"))

    def scale(self, columns: Columns) -> Columns:
        scaled = {
            name: _times(columns[name], factor) for name, factor in self.factors.items() if name in columns
        }
        return columns | scaled

    def shape_and_scale(self, columns: Columns, row_axes: int) -> Columns:
        return self.scale({name: in_usual_shape(name, values, row_axes) for name, values in columns.items()})


@dataclass(frozen=True)
class LabelChoice:
    """Which labels to keep, under which names, and in which units the source has them."""

    sources: dict[str, str] | None = None  # New name -> the source's. None keeps all.
    units: dict[str, Unit] = field(default_factory=dict)
    missing: str = "raise"
    in_use: tuple[str, ...] | None = None  # Sorted, as a set's `repr` differs between processes.

    @staticmethod
    def of(labels: Any = None, units: Any = None, missing: str = "raise") -> LabelChoice:
        """Check the arguments of `load`."""
        check_choice("missing", missing, ("raise", "nan", "keep"))
        in_use = tuple(sorted(labels)) if isinstance(labels, InUse) else None
        sources = None if labels is None or in_use is not None else _as_sources(labels)
        if units is not None and not (isinstance(units, Mapping) and _are_names(units)):
            raise ValueError(f'units is {units!r}, but must map names to units, as in {{"energy": "Ry"}}.')
        if "cell" in (units or ()) and "cell" not in (sources or ()):
            raise ValueError(f"units names 'cell', which has the unit of {POSITIONS!r}. Name that instead.")
        parsed = {name: _given_unit(name, unit) for name, unit in sorted((units or {}).items())}
        unknown = sorted(parsed.keys() - {POSITIONS, *(sources or ())})
        if sources is not None and unknown:
            raise ValueError(
                f"units names {unknown}, but labels keeps only {list(sources)}. Use the names after renaming."
            )
        return LabelChoice(sources, parsed, missing, in_use)

    @property
    def changes_nothing(self) -> bool:
        return self.sources is None and not self.units

    def source_of(self, name: str) -> str:
        return name if self.sources is None else self.sources.get(name, name)

    def keeps(self, source: str) -> bool:
        if self.in_use is not None:
            return self.asks_for(source)
        return self.sources is None or source in self.sources.values()

    def asks_for(self, source: str) -> bool:
        """Tell whether the user named the label or tag that the source calls `source`."""
        named = self.units if self.sources is None else self.sources.values()
        return source in named or source in (self.in_use or ())

    def pick(self, named: Mapping[str, Value]) -> dict[str, Value]:
        """Return the chosen entries, under their new names."""
        if self.sources is None:
            return dict(named)
        return {name: named[source] for name, source in self.sources.items() if source in named}

    def rename_tags(self, tags: Mapping[str, Value]) -> dict[str, Value]:
        """Return all tags, and those that are chosen under their new names."""
        return {name: text for name, text in tags.items() if not self.keeps(name)} | self.pick(tags)

    def conversion(
        self, names: Iterable[str], stated: Mapping[str, str], earlier: Collection[Remark] = ()
    ) -> Conversion:
        """Decide the units of the labels `names`. The user's come before those that the source has `stated`.

        What a reader or a store has converted `earlier` is not converted again.
        """
        conversion = Conversion(factors={}, per_atom=[], converted=[], notes=[])
        for name in names:
            source, unit = self.source_of(name), self.units.get(name)
            done = [Remark(name, reason) for label, reason in earlier if label == source]
            conversion.converted.extend(done)
            if unit is None:
                if source in stated and (name == POSITIONS or self.keeps(source)):
                    conversion.add(name, source, _stated_unit(name, stated[source]), "the source")
            elif done and unit.factor != 1 and source not in stated:
                note = (
                    f"{name!r} is already in lazygraph's units ({done[0].reason.rstrip('.')}), so the unit "
                    f"{unit.spelling!r} is not applied again. Remove it from units."
                )
                conversion.notes.append(LabelNote(note))
            else:
                conversion.add(name, source, unit, "units")
        return conversion

    def apply(self, item: Frame | Block, overridden: Collection[str] = ()) -> Conversion:
        """Leave one structure or many with the chosen labels, in lazygraph's units. No array is written to.

        `overridden` are the labels that a table will give in place of its own.
        """
        properties, atom_properties = self.pick(item.properties), self.pick(item.atom_properties)
        for name in overridden:
            properties.pop(name, None)
            atom_properties.pop(name, None)
        stated, row_axes = (item.units, 0) if isinstance(item, Frame) else ({}, 1)
        conversion = self.conversion([POSITIONS, *properties, *atom_properties], stated, item.converted)
        scale = conversion.factors.get(POSITIONS, 1)
        item.positions, item.cell = _times(item.positions, scale), _times(item.cell, scale)
        item.properties = conversion.shape_and_scale(properties, row_axes)
        item.atom_properties = conversion.scale(atom_properties) | occupant_columns(item.atom_properties)
        item.tags = self.rename_tags(item.tags)  # type: ignore[assignment]
        item.converted = tuple(conversion.converted)
        return conversion

    def apply_to_frame(self, frame: Frame, overridden: Collection[str]) -> list[str]:
        """Leave a parsed structure with the chosen labels, or raise if one of them is unusable.

        Return the totals that are still to be multiplied by the number of atoms.
        """
        for note in frame.notes:
            if isinstance(note, LabelFault) and self.keeps(note.label):
                raise StructureError(str(note))
        per_atom = []
        if frame.units or not self.changes_nothing:
            self._follow_aliases(frame)
            conversion = self.apply(frame, overridden)
            frame.notes = (*filter(self._still_applies, frame.notes), *conversion.notes)
            per_atom = conversion.per_atom
            # Under another name, a reader cannot tell the forces on three atoms from a tensor of the cell.
            for name in _ATOM_LABELS:
                if name in frame.properties and self.source_of(name) != name:
                    frame.atom_properties[name] = frame.properties.pop(name)
        for name, values in frame.atom_properties.items():
            if values.shape[:1] != frame.numbers.shape:
                raise StructureError(
                    f"{name!r} has shape {values.shape}, for {len(frame.numbers)} atoms. "
                    "Give each a row, or leave it out of labels."
                )
        return per_atom

    def check_finite(self, columns: Columns, overridden: Collection[str] = ()) -> None:
        """Raise if a label in use holds an infinity. NaN stands for a missing value."""
        for name, values in columns.items():
            is_number = values.ndim == 0 and values.dtype.kind == "f"
            is_infinite = math.isinf(values) if is_number else np.isinf(values).any()
            if is_infinite and name not in overridden and self.keeps(self.source_of(name)):
                raise StructureError(infinite_label(self.source_of(name)))

    def check_found(
        self,
        offered: Collection[str],
        labels: Collection[str],
        tags: Collection[str],
        uneven: Mapping[str, Remark],
    ) -> None:
        """Raise if a name that the user gave is not among the `labels` and `tags` that were loaded."""
        for name in (*(self.sources or ()), *self.units):
            if name in uneven:
                raise StructureError(uneven[name].reason)
        others = str(list(offered)[:_NAMES_SHOWN])
        if len(offered) > _NAMES_SHOWN:
            others += " and more"
        sources = self.sources or {}
        lacking = [source for name, source in sources.items() if name not in labels and name not in tags]
        if lacking:
            raise StructureError(
                f"labels names {lacking}, which no structure has. The source has {others}. Name only those."
            )
        for name in self.units:
            if name != POSITIONS and name not in labels:
                cause = "holds text" if name in tags else "no structure has"
                raise StructureError(
                    f"units names {name!r}, which {cause}. The source has {others}. "
                    f"Name only {POSITIONS!r} and labels that hold numbers."
                )

    def _follow_aliases(self, frame: Frame) -> None:
        """Let the user choose a label by the name that its public set gives it."""
        if self.sources is None:
            return
        for theirs, ours in frame.aliases:
            if theirs in frame.properties:  # The published stress is kept beside the converted one.
                if self.source_of(ours) == theirs:
                    frame.units[theirs] = frame.units[ours]
            elif self.keeps(theirs):
                frame.atom_properties[theirs] = frame.atom_properties[ours]

    def _still_applies(self, note: str) -> bool:
        """Tell whether a note stands. One about a label ends if that is dropped, or given a unit."""
        if not isinstance(note, LabelNote) or not note.label:
            return True
        return any(name not in self.units for name in self.pick({note.label: note}))


@dataclass
class Options:
    """The arguments of `load`, which describes them. Their `repr` is part of a store's fingerprint."""

    choice: LabelChoice = field(default_factory=LabelChoice)
    primitive: bool | None = None
    tolerance: float = TOLERANCE
    extensive: Any = None
    disorder: str = "raise"
    errors: str = "raise"
    format: str | None = None
    elements: Any = None
    reader: str = "lazygraph"

    def __post_init__(self) -> None:
        check_choice("disorder", self.disorder, ("raise", "majority", "mix"))
        check_choice("errors", self.errors, ("raise", "skip"))
        check_choice("reader", self.reader, ("lazygraph", "alignn"))
        self.tolerance = float(self.tolerance)
        check_length("tolerance", self.tolerance)
        if self.format is not None:
            self.format = resolve_format(self.format)
        if self.elements is not None:
            self.elements = _atomic_numbers_by_type(self.elements)
        if self.extensive is not None:
            self.extensive = [self.extensive] if isinstance(self.extensive, str) else sorted(self.extensive)
        if self.primitive is not None:
            self.primitive = bool(self.primitive)
        elif self.extensive is not None:
            self.primitive = True
        if self.reader == "alignn" and (self.primitive or self.disorder == "mix"):
            raise ValueError(
                "ALIGNN's reader reduces CIFs and nothing else, and cannot keep mixed sites. "
                'To choose, pass reader="lazygraph".'
            )

    @property
    def reduces(self) -> bool:
        return self.primitive is not False and self.reader != "alignn"

    def grows(self, name: str) -> bool | None:
        """Tell whether a label is proportional to the number of atoms. None means that nobody knows."""
        if self.extensive is not None:
            return name in self.extensive
        source = self.choice.source_of(name)
        if _is_total(name, source):
            return True
        if self.primitive or is_intensive(source) or (name != TARGET and is_intensive(name)):
            return False
        return None

    def skip_or_raise(self, remark: Remark, report: Report, cause: Exception | None = None) -> None:
        """Add `remark` to the skipped structures, or raise it unless `errors` allows skipping."""
        if self.errors == "raise":
            raise StructureError(f'{remark.reason}\nPass errors="skip" to leave it out.') from cause
        report.skipped.append(remark)


def _is_total(name: str, source: str) -> bool:
    """Tell whether a label is a total by its new name or by the source's, and neither says per atom."""
    return (is_total(name) or is_total(source)) and not (is_per_atom(name) or is_per_atom(source))


def made_totals(converted: Iterable[Remark]) -> set[str]:
    """Return the labels that were stated per atom, and have been multiplied by the number of atoms."""
    return {name for name, how in converted if _TIMES_ATOMS in how}


def _atomic_numbers_by_type(elements: Any) -> dict[int, int]:
    symbols = elements.replace(",", " ").split() if isinstance(elements, str) else elements
    if isinstance(symbols, Iterable) and not isinstance(symbols, set | frozenset):
        pairs = list(symbols.items() if isinstance(symbols, Mapping) else enumerate(symbols, 1))
        if all(str(kind).isdecimal() and NUMBERS.get(str(symbol)) for kind, symbol in pairs):
            return dict(sorted((int(kind), NUMBERS[str(symbol)]) for kind, symbol in pairs))
    raise ValueError(
        f'elements is {elements!r}, but must name the element of each atom type, as in ["Si", "O"] or '
        '{1: "Si", 2: "O"}.'
    )


def infinite_label(name: str) -> str:
    return f"{name} is infinite. Give a finite number, or leave it out of labels."


def _given_unit(name: str, given: object) -> Unit:
    try:
        unit = unit_of(name, given)
        if unit.is_per_atom:
            raise ValueError('a label per atom stays per atom. Leave out "/atom"')
        if unit.factor is None:
            raise ValueError("it has no size in eV and Å. Give the factor as a number")
    except ValueError as error:
        raise ValueError(f"units gives {name!r} the unit {given!r:.100}, but {error}.") from None
    return unit


def _stated_unit(name: str, text: str) -> Unit:
    try:
        return stated_unit(name, text)
    except ValueError as error:
        cause = str(error).partition(". ")[0]
        raise StructureError(
            f"{name!r} is stated to be in {text!r:.100}, but {cause}. Correct that, or give its unit or a "
            f"factor in units. units={{{name!r}: 1}} keeps the numbers as they are."
        ) from None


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


def _times(values: NDArray[Any], factor: float) -> NDArray[Any]:
    """Return `values` times `factor`, in their own precision if that is float32 or more."""
    if factor == 1:
        return values
    if values.dtype == np.float64:
        return np.asarray(values * factor)
    # NumPy would round the factor to the precision of the values, and make a scalar of a 0-d array.
    exact = values[None].astype(np.result_type(values, np.float64)) * factor
    is_wide = values.dtype.kind in "fc" and values.dtype != np.float16
    return (exact.astype(values.dtype) if is_wide else exact).reshape(values.shape)
