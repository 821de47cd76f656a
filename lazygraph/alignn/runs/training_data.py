"""From a training's files to structures whose labels have the names that ALIGNN's trainer reads."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from lazygraph.alignn.config import Config
from lazygraph.alignn.labels import EXTRA_FEATURES, TRAINER_NAMES, Labels
from lazygraph.alignn.runs.reading import Reading, is_store, preview
from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import is_number
from lazygraph.io.label_choice import TIMES_ATOMS, InUse, LabelChoice
from lazygraph.io.load import load
from lazygraph.io.options import TOLERANCE, Options
from lazygraph.io.tables.targets import Table
from lazygraph.labels import (
    OTHER_NAMES,
    TARGET,
    as_tensor,
    is_per_atom,
    is_total_energy,
    likely_targets,
    usual_name,
)
from lazygraph.report import provenance_of
from lazygraph.structures import Structures
from lazygraph.structures.elements import is_occupant
from lazygraph.structures.ids import Ids
from lazygraph.structures.objects import ID_KEYS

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
    source: str,
    config: Config,
    reading: Reading,
    keys: Keys,
    is_settled: bool = False,
    **options: Any,
) -> TrainingData:
    """Read the source once, through `load`, which gets the `options`.

    With `is_settled`, the user or the run to resume has chosen `reading.primitive`. Else it is a default.
    """
    wanted = {option: getattr(keys, option) for option in config.label_options()}
    selection = preview(source, options.get("targets"), options.get("format"))
    table, has_records = selection.table, selection.has_records
    options = _checking_only_what_is_used(table, keys, wanted, options)
    # Whether cells may be reduced depends on the target, which may show only once the files are read.
    if is_store(source):
        structures = load(source, primitive=reading.primitive if is_settled else None, **options)
        reading = _reading_of_store(structures, reading, is_settled)
    else:
        structures = replace(reading, primitive=False).read(source, **options)
    if has_records:
        structures = _as_records_keys_say(structures, keys, wanted)
    elif keys.id != Keys.id:
        warnings.warn("--id_key is used only with id_prop.json, and without --targets.", stacklevel=1)

    choice = LabelChoice.of(options.get("labels"))
    of_table = set(choice.pick(dict.fromkeys(table.offered if table else ())))
    targets = _find_targets(structures, keys, wanted, of_table)
    # ALIGNN's own files are in its units already, whatever their keys.
    of_alignn = set(structures.properties) - of_table if has_records else set()
    if table and Path(table.location).name.lower().startswith("id_prop."):
        of_alignn |= of_table
    of_alignn -= {name for name, how in structures.report.converted if TIMES_ATOMS in how}
    is_safe = reading.primitive and _may_reduce(
        structures, targets, wanted, Options(choice, is_settled or None)
    )
    converted = {remark.id for remark in structures.report.converted} | set(options.get("units") or ())
    structures = _settle_stress(structures, wanted, of_alignn, converted)
    structures = _rename_for_trainer(structures, targets, wanted)

    provenance = provenance_of(structures)
    if is_safe and not provenance.primitive:
        reduced = load(structures, extensive=(), tolerance=reading.tolerance)
        structures = reduced.replace(report=replace(structures.report, reduced=reduced.report.reduced))
    if config.fits_energy_per_atom and targets[0] not in of_alignn:
        _make_energy_per_atom(structures, targets, is_store(source))
    return TrainingData(structures, replace(reading, primitive=is_safe or provenance.reduced), targets)


def _reading_of_store(structures: Structures, asked: Reading, is_settled: bool) -> Reading:
    """Return how the store was packed. Where it does not say, it is reduced as files would be."""
    packed = provenance_of(structures)
    if packed.reader == "alignn":
        return Reading("alignn")
    primitive = asked.primitive if is_settled or packed.primitive is None else packed.primitive
    return Reading("lazygraph", primitive, packed.tolerance or TOLERANCE)


def _as_records_keys_say(structures: Structures, keys: Keys, wanted: dict[str, Any]) -> Structures:
    """Take the ids and the labels of the atoms from the keys that the flags name. `load` has guessed them."""
    properties, atom_properties = dict(structures.properties), dict(structures.atom_properties)
    ids = structures.ids
    if keys.id in properties:
        numbers = properties.pop(keys.id).tolist()
        ids = Ids.from_texts(
            f"{number:.0f}" if isinstance(number, float) and number.is_integer() else number
            for number in numbers
        )
    elif keys.id in structures.tags and all(structures.tags[keys.id]):
        ids = structures.tags[keys.id]
    elif keys.id not in ID_KEYS:
        raise StructureError(f"Not every record has a {keys.id!r}. Name the key of their ids with --id_key.")
    for key in Labels(**wanted).atom_names:
        if (
            key in properties
            and properties[key].dim() > 1
            and (structures.num_atoms == properties[key].shape[1]).all()
        ):
            atom_properties[key] = properties.pop(key).flatten(0, 1)
    return structures.replace(ids=ids, properties=properties, atom_properties=atom_properties)


def _find_targets(
    structures: Structures, keys: Keys, wanted: dict[str, Any], of_table: set[str]
) -> tuple[str, ...]:
    """Return the labels to learn. A table's come before those in the files."""
    labels = set(structures.properties)
    if absent := [name for name in keys.targets if name not in labels]:
        others = sorted((labels | of_table) - set(absent) - set(structures.tags))
        raise StructureError(f"The structures have no label {absent[0]!r}. Name one of {others}, or add it.")
    if keys.targets:
        return keys.targets
    names = likely_targets((labels & of_table or labels) - {*wanted.values(), *_STRESSES, EXTRA_FEATURES})
    if usual := [name for name in _USUAL_TARGETS if name in names]:
        return (usual[0],)
    if not names:
        raise StructureError(
            "The structures have no target. Add an id_prop.csv, or name its key with --target_key."
        )
    # A column of words and numbers may be the one that is meant.
    texts = [name for name in of_table & structures.tags.keys() if name != keys.split]
    names += [name for name in texts if any(map(is_number, structures.tags[name]))]
    if len(names) > 1:
        raise StructureError(f"The structures have the labels {sorted(names)}. Choose with --target_key.")
    return (names[0],)


def _may_reduce(
    structures: Structures, targets: tuple[str, ...], wanted: dict[str, Any], options: Options
) -> bool:
    """Tell whether all that is learnt is the same for the primitive cell."""
    learnt = [*targets, *filter(None, [wanted.get("target_additional_output")])]
    if any(map(options.grows, learnt)) or not all(map(is_occupant, structures.atom_properties)):
        return False
    unknown = [name for name in learnt if options.grows(name) is None]
    if unknown and structures.pbc.all(1).any() and not provenance_of(structures).reduced:
        warnings.warn(
            f"The cells are not reduced, since {unknown[0]!r} may grow with the cell. If it does not, pass "
            "--primitive.",
            stacklevel=1,
        )
    return not unknown


def _make_energy_per_atom(structures: Structures, targets: tuple[str, ...], is_stored: bool) -> None:
    name = targets[0]
    if all(map(is_total_energy, targets)):
        warnings.warn(f"The target is {name!r} per atom, as this force field expects.", stacklevel=1)
        structures.properties[TARGET] = structures.properties[TARGET] / structures.num_atoms
    # A store with ALIGNN's names was packed from its files.
    elif not (is_per_atom(name) or name == TARGET or (is_stored and name in _USUAL_TARGETS)):
        raise StructureError(
            f"{name!r} may be the energy of the cell or of one atom. Say which, with --labels energy={name} "
            f"or --labels energy_per_atom={name}. Name the forces and the stress in --labels too."
        )


def _checking_only_what_is_used(
    table: Table | None, keys: Keys, wanted: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    """Return `load`'s options. One of several targets may be missing."""
    targets = keys.targets or (_USUAL_TARGETS if table and set(_USUAL_TARGETS) & set(table.offered) else ())
    has_several = table and TARGET in targets and TARGET in table.labels and table.labels[TARGET].ndim > 1
    if has_several or len(keys.targets) > 1:
        options = options | {"missing": "nan"}
    own_id = [] if keys.id in ID_KEYS else [keys.id]
    if options.get("labels") is not None:
        return options | {"labels": options["labels"] | {name: name for name in own_id}}
    if not targets:
        return options
    of_structures, of_atoms = Labels(tuple(targets), **wanted).keys_read()
    usual = [*(_STRESSES if "target_stress" in wanted else ()), *(_FORCES if "target_grad" in wanted else ())]
    return options | {"labels": InUse([*of_structures, *of_atoms, *usual, *own_id])}


def _settle_stress(
    structures: Structures, wanted: dict[str, Any], of_alignn: set[str], converted: set[str]
) -> Structures:
    """Set the key of the stress in `wanted`, so that `Labels` brings one in eV/Å³ to GPa, and no other."""
    key, properties = wanted.get("target_stress", ""), dict(structures.properties)
    if key == Keys.target_stress and key not in properties and _ASE_STRESS in properties:
        key = wanted["target_stress"] = _ASE_STRESS
    if key not in properties or (key not in converted and (key in of_alignn or key == Keys.target_stress)):
        return structures
    if key not in converted and usual_name(key) not in _STRESSES:
        raise StructureError(
            f"The unit of {key!r} is unknown. Give it, as in --units {key}=eV/Ang^3 or --units {key}=GPa."
        )
    # `Labels` converts a stress or a virial where it finds nothing under the trainer's name.
    wanted["target_stress"] = TRAINER_NAMES["target_stress"]
    chosen = properties[key]
    for name in (_ASE_STRESS, wanted["target_stress"]):
        properties.pop(name, None)
    properties[usual_name(key) if usual_name(key) in _STRESSES else _ASE_STRESS] = chosen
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
    if "stresses" in properties:
        properties["stresses"] = as_tensor(properties["stresses"], row_axes=1)
    return structures.replace(properties=properties, atom_properties=renamed(labels.of_atoms(structures)))
