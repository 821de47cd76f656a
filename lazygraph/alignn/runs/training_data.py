"""From a training's files to structures whose labels have the names that ALIGNN's trainer reads."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from lazygraph.adapters.force_labels import OTHER_NAMES
from lazygraph.alignn.config import Config
from lazygraph.alignn.datasets import gather_dataset
from lazygraph.alignn.labels import EXTRA_FEATURES, TRAINER_NAMES, Labels
from lazygraph.alignn.records import Record
from lazygraph.alignn.runs.reading import Reading, is_store, listing, read_records, reading_of_store
from lazygraph.convert.frames import TARGET, as_numeric
from lazygraph.convert.toolkits import ATOM_RESULTS, ID_KEYS, TOTAL_ENERGIES, VOIGT, likely_targets
from lazygraph.errors import StructureError
from lazygraph.io.labels.choice import PER_ATOM, InUse, LabelChoice, LabelLog
from lazygraph.io.labels.units import POSITIONS
from lazygraph.io.loading import load
from lazygraph.io.tables.table import Table
from lazygraph.structures import Structures
from lazygraph.structures.mixtures import is_occupant

_ASE_STRESS = "stress"  # In eV/Å³.
_STRESSES = (_ASE_STRESS, *OTHER_NAMES["stress"])
_FORCES = ("forces", *OTHER_NAMES["forces"])
_USUAL_TARGETS = ("total_energy", TARGET)


@dataclass(frozen=True)
class Keys:
    """Where the files keep each label. The defaults are those of train_alignn.py."""

    id: str = "jid"
    targets: tuple[str, ...] = ()
    target_atomwise: str = "forces"
    target_grad: str = "forces"
    target_stress: str = "stresses"
    target_additional_output: str = "additional_output"
    split: str | None = None  # The tag that names each structure's set.


class TrainingData(NamedTuple):
    structures: Structures
    reading: Reading  # How they were read in the end.
    targets: tuple[str, ...]  # The source's names for them.


def read_training_data(
    source: str, config: Config, reading: Reading, keys: Keys, **options: Any
) -> TrainingData:
    """`options` go to `Reading.read`."""
    wanted = {option: getattr(keys, option) for option in config.label_options()}
    with listing(source, options.get("targets"), options.get("format")) as listed:
        table = listed.table()
    options = _checking_only_what_is_used(table, keys, wanted, options)
    if is_store(source):
        reading = reading_of_store(source) or reading
    structures = _read(source, reading, keys, wanted, options)
    labels, columns = set(structures.properties), set(table.offered if table else ())
    if absent := [name for name in keys.targets if name not in labels]:
        others = sorted((labels | columns) - set(absent) - set(structures.tags))
        raise StructureError(f"The structures have no label {absent[0]!r}. Name one of {others}, or add it.")
    # A table that the user names comes before the labels in the files.
    of_table = labels & columns if options.get("targets") else set()
    targets = keys.targets or (_only_target(of_table or labels, wanted),)
    is_total = all(_usual_name(name) in TOTAL_ENERGIES for name in targets)
    # Labels of the atoms, or of the whole cell, hold for the cell as given, and so will the predictions.
    is_as_given = is_total or not all(map(is_occupant, structures.atom_properties))
    if reading.primitive and is_as_given and not (is_store(source) and structures.report.reduced):
        reading = replace(reading, primitive=False)
        if structures.report.reduced:
            structures = _read(source, reading, keys, wanted, options)

    # ALIGNN's own files are in its units already, whatever their keys.
    follows_ase = not any(Path(source).glob("id_prop.*")) and not Path(source).name.startswith("id_prop.")
    converted = {remark.id for remark in structures.report.converted} | set(options.get("units") or ())
    structures = _settle_stress(structures, wanted, follows_ase, converted)
    structures = _rename_for_trainer(structures, targets, wanted)
    if follows_ase and config.fits_energy_per_atom:
        if is_total:
            warnings.warn(
                f"The target is {targets[0]!r} per atom, as this force field expects.", stacklevel=1
            )
            structures.properties[TARGET] = structures.properties[TARGET] / structures.num_atoms
        elif not PER_ATOM.search(targets[0]):
            warnings.warn(
                f"{targets[0]!r} is taken to be an energy per atom. If it is that of the whole cell, call it "
                "energy with --labels.",
                stacklevel=1,
            )
    return TrainingData(structures, reading, targets)


def _checking_only_what_is_used(
    table: Table | None, keys: Keys, wanted: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    """Return `load`'s options. One of several targets may be missing."""
    targets = keys.targets or (_USUAL_TARGETS if table and set(_USUAL_TARGETS) & set(table.offered) else ())
    has_several = table and TARGET in targets and TARGET in table.labels and table.labels[TARGET].ndim > 1
    if has_several or len(keys.targets) > 1:
        options = options | {"missing": "nan"}
    if options.get("labels") is not None or not targets:
        return options
    of_structures, of_atoms = Labels(tuple(targets), **wanted).keys_read()
    usual = [*(_STRESSES if "target_stress" in wanted else ()), *(_FORCES if "target_grad" in wanted else ())]
    return options | {"labels": InUse([*of_structures, *of_atoms, *usual])}


def _usual_name(key: str) -> str:
    """Files for MACE and GAP mark ASE's labels as references, as in REF_energy."""
    return re.sub(r"(?i)^(ref|dft)_", "", key)


def _settle_stress(
    structures: Structures, wanted: dict[str, Any], follows_ase: bool, converted: set[str]
) -> Structures:
    """Set the key of the stress in `wanted`, so that `Labels` brings one in eV/Å³ to GPa, and no other."""
    key, properties = wanted.get("target_stress", ""), dict(structures.properties)
    if key == Keys.target_stress and key not in properties and _ASE_STRESS in properties:
        key = wanted["target_stress"] = _ASE_STRESS
    if key in properties and (key in converted or (follows_ase and _usual_name(key) in _STRESSES)):
        # `Labels` converts a stress or a virial where it finds nothing under the trainer's name.
        wanted["target_stress"] = TRAINER_NAMES["target_stress"]
        chosen = properties[key]
        for name in (_ASE_STRESS, wanted["target_stress"]):
            properties.pop(name, None)
        properties[_usual_name(key) if _usual_name(key) in _STRESSES else _ASE_STRESS] = chosen
    elif key in properties and follows_ase and key != Keys.target_stress:
        warnings.warn(f"{key!r} is taken to be in GPa. Give any other unit with --units.", stacklevel=1)
    return structures.replace(properties=properties)


def _rename_for_trainer(
    structures: Structures, targets: tuple[str, ...], wanted: dict[str, Any]
) -> Structures:
    labels = Labels(targets if len(targets) > 1 else targets[0], **wanted)

    def renamed(found: dict[str, Tensor]) -> dict[str, Tensor]:
        return {TRAINER_NAMES[option]: found[key] for option, key in wanted.items() if key in found}

    found = labels.of_structures(structures)
    properties = renamed(found) | {TARGET: labels.targets(structures)}
    if EXTRA_FEATURES in found:
        properties[EXTRA_FEATURES] = found[EXTRA_FEATURES]
    if (stresses := properties.get("stresses")) is not None and stresses.shape[1:] == (6,):
        properties["stresses"] = stresses[:, VOIGT]
    return structures.replace(properties=properties, atom_properties=renamed(labels.of_atoms(structures)))


def _read(
    source: str, reading: Reading, keys: Keys, wanted: dict[str, Any], options: dict[str, Any]
) -> Structures:
    # `load` streams records, but chooses for itself which key is the id, and which labels are the atoms'.
    is_exact = reading.reader == "alignn" or keys.id != Keys.id or "target_atomwise" in wanted
    records = read_records(Path(source)) if is_exact and not options.get("targets") else None
    if records is None:
        if keys.id != Keys.id:
            warnings.warn("--id_key is used only with id_prop.json, and without --targets.", stacklevel=1)
        return reading.read(source, **options)
    choice = LabelChoice.of(options.get("labels"), options.get("units"))
    tags = {keys.split: [str(record.get(keys.split, "")) for record in records]} if keys.split else {}
    records = _with_chosen_labels(records, choice, keys.id)
    targets = keys.targets or (_only_target(_label_keys(records) - {keys.id}, wanted),)
    structures, _ = gather_dataset(records, Labels(targets, **wanted), keys.id)
    structures = structures.replace(tags={name: texts for name, texts in tags.items() if any(texts)})
    # Only the labels that the training uses were gathered.
    gathered = {POSITIONS, *structures.properties, *structures.atom_properties}
    units = {name: unit for name, unit in choice.units.items() if name in gathered}
    if units:
        structures, _ = LabelChoice(units=units).apply_to_dataset(structures)
    return load([structures], extensive=()) if reading.primitive else structures


def _with_chosen_labels(records: list[Record], choice: LabelChoice, id_key: str) -> list[Record]:
    if choice.changes_nothing:
        return records
    log = LabelLog({key: None for record in records for key in record if key not in (id_key, "atoms")})
    choice.check_found(log, choice.pick(log.offered), tags=(), uneven={})
    return [
        {key: record[key] for key in (id_key, "atoms") if key in record} | choice.pick(record)
        for record in records
    ]


def _label_keys(records: list[Record]) -> set[str]:
    """Return the keys that could hold a structure's target."""
    found: set[str] = set()
    for record in records:
        found |= {key for key in record.keys() - found if key in _USUAL_TARGETS or _is_numeric(record[key])}
    return found - {*ID_KEYS, *ATOM_RESULTS}


def _is_numeric(value: Any) -> bool:
    """JARVIS marks a missing array by an empty one."""
    return (array := as_numeric(value)) is not None and array.size > 0


def _only_target(labels: set[str], wanted: dict[str, str]) -> str:
    names = likely_targets(labels - {*wanted.values(), *_STRESSES, EXTRA_FEATURES})
    if usual := [name for name in _USUAL_TARGETS if name in names]:
        return usual[0]
    if not names:
        raise StructureError(
            "The structures have no target. Add an id_prop.csv, or name its key with --target_key."
        )
    if len(names) > 1:
        raise StructureError(f"The structures have the labels {sorted(names)}. Choose with --target_key.")
    return names.pop()
