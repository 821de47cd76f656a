"""From a training's files to structures that hold just the labels in the loss."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph.alignn.config import LAZYGRAPH, Config, ModelConfig
from lazygraph.alignn.force_labels import FORCES_KEY, STRESS_KEY, USUAL_KEYS, ForceLabels, is_stress
from lazygraph.alignn.label_options import EXTRA_FEATURES, LabelOptions, missing_label
from lazygraph.alignn.metrics import TERMS
from lazygraph.alignn.reading import Reading, preview
from lazygraph.alignn.records import labelled_rows
from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import is_number
from lazygraph.io.load import load
from lazygraph.io.options import TOLERANCE, InUse, LabelChoice, Options
from lazygraph.io.sources import names_a_store
from lazygraph.io.tables import LabelTable
from lazygraph.labels import SOURCE_FILE, TARGET, is_intensive, is_per_atom, likely_targets
from lazygraph.report import provenance_of
from lazygraph.structures import Structures
from lazygraph.structures.elements import is_occupant
from lazygraph.structures.ids import Ids
from lazygraph.structures.objects import ID_KEYS
from lazygraph.structures.ragged import Integers

_USUAL_TARGETS = ("total_energy", TARGET)
_ATOM_LABELS = [term.output for term in TERMS if term.is_of_atoms]


@dataclass(frozen=True)
class LabelKeys:
    """Where the files keep each label. The defaults are those of train_alignn.py."""

    id: str = "jid"
    targets: tuple[str, ...] = ()
    atomwise: str = FORCES_KEY
    forces: str | None = None  # None looks under the usual names, as for the stress.
    stress: str | None = None
    additional: str = "additional_output"
    split: str | None = None  # The tag that names each structure's set.
    group: str | None = None  # The tag or label that names each structure's group.
    extensive: tuple[str, ...] | None = None  # The targets that are totals, if the user says which.

    def in_loss(self, model: ModelConfig) -> dict[str, str]:
        """Return the key of each label besides the target that the model's loss needs."""
        usual = {"forces": FORCES_KEY, "stress": STRESS_KEY}
        return {name: getattr(self, name) or usual[name] for name in model.further_labels}

    def to_record(self) -> dict[str, Any]:
        """Return what the score of a prediction needs to read the labels as the run did."""
        return {"forces": self.forces, "stress": self.stress, "extensive": self.extensive}


class TrainingData(NamedTuple):
    """The structures, and how they were read in the end.

    Attributes:
        structures: they have a "target", and further labels with the names and units of the model's outputs.
        targets: the source's name for each column of the target.
        is_total: whether each grows with the cell. None means that nobody knows.
        classes: the text of each class, if the target is a column of text.
    """

    structures: Structures
    reading: Reading
    targets: tuple[str, ...]
    is_total: tuple[bool | None, ...]
    classes: tuple[str, ...]


def read_training_data(
    source: str,
    config: Config,
    reading: Reading,
    keys: LabelKeys,
    is_settled: bool = False,
    **options: Any,
) -> TrainingData:
    """Read the source once, through `load`, which gets the `options`.

    With `is_settled`, the user or the run to resume has chosen `reading.primitive`. Else it is a default.
    The model `lazygraph` loses the forces and the stress that neither the config names nor the source has.
    """
    model = config.model
    selection = preview(source, options.get("targets"), options.get("format"))
    options = _checking_only_what_is_used(selection.table, keys, model, options)
    # Whether cells may be reduced depends on the target, which may show only once the files are read.
    if names_a_store(source):
        structures = load(source, primitive=reading.primitive if is_settled else None, **options)
        reading = _reading_of_store(structures, reading, is_settled)
    else:
        structures = replace(reading, primitive=False).read(source, **options)
    if selection.has_records:
        structures = _as_records_keys_say(structures, keys, model)
    elif keys.id != LabelKeys.id:
        warnings.warn("--id_key is used only with id_prop.json, and without --targets.", stacklevel=1)
    structures = _with_group_as_tag(structures, keys)

    choice = LabelChoice.of(options.get("labels"))
    of_table = choice.pick(dict.fromkeys(selection.table.offered if selection.table else ()))
    targets = _find_targets(structures, keys, model, set(of_table))
    structures, classes = _with_classes(structures, targets, is_named=bool(keys.targets))
    model.classification |= bool(classes)
    force_labels = ForceLabels(structures, options.get("units"), targets[0])
    if model.name == LAZYGRAPH:
        _keep_outputs_with_labels(model, structures, force_labels, keys, targets)

    learnt = [*targets, keys.additional] if "additional" in model.further_labels else list(targets)
    # Either flag says that a label of unknown kind does not grow with the cell.
    is_decided = (is_settled and reading.primitive) or keys.extensive is not None
    as_loaded = Options(choice, primitive=True if is_decided else None)
    grows = _which_grow(learnt, keys, as_loaded, config, force_labels.of_alignn)
    if classes:
        grows[targets[0]] = False
    # A smaller cell would falsify a label that may grow, and has no place for the labels of all atoms.
    all_are_intensive = all(each is False for each in grows.values())
    has_atom_labels = not all(map(is_occupant, structures.atom_properties))
    may_reduce = reading.primitive and all_are_intensive and not has_atom_labels

    columns = _columns_of(structures, targets)
    structures = _with_labels_of_loss(structures, force_labels, targets, keys, model)

    provenance = provenance_of(structures)
    if may_reduce and not provenance.primitive:
        reduced = load(structures, extensive=(), tolerance=reading.tolerance)
        structures = reduced.replace(report=replace(structures.report, reduced=reduced.report.reduced))
    reading = replace(reading, primitive=may_reduce or provenance.reduced)
    is_total = tuple(grows[label] for label in columns.values())
    return TrainingData(structures, reading, tuple(columns), is_total, classes)


def rows_with_targets(data: TrainingData) -> Integers:
    """Return the rows that have a target. A further label that one lacks is left out of its loss."""
    structures = data.structures
    name = data.targets[0] if len(data.targets) == 1 else "target"
    inputs = {key: values for key, values in structures.properties.items() if key == EXTRA_FEATURES}
    labelled = structures.replace(properties=inputs | {name: structures.properties[TARGET]})
    rows = labelled_rows(labelled, LabelOptions(name))
    owners = torch.repeat_interleave(structures.num_atoms)
    for term in TERMS[1:]:
        values = (structures.atom_properties if term.is_of_atoms else structures.properties).get(term.output)
        if values is None:
            continue
        has_gap = values.isnan().reshape(len(values), -1).any(1)
        lacking = owners[has_gap].unique() if term.is_of_atoms else has_gap.nonzero()[:, 0]
        if values.isnan().all():
            raise StructureError(f"No structure has {term.output}. Set the config's {term.weight} to 0.")
        if len(lacking):
            warnings.warn(
                f"{len(lacking):,} of {len(structures):,} structures lack their {term.output}, first of them "
                f"{structures.ids[int(lacking[0])]}. They are left out of that part of the loss.",
                stacklevel=1,
            )
    return rows


def _reading_of_store(structures: Structures, asked: Reading, is_settled: bool) -> Reading:
    """Return how the store was packed. Where it does not say, it is reduced as files would be."""
    packed = provenance_of(structures)
    if packed.reader == "alignn":
        return Reading("alignn")
    primitive = asked.primitive if is_settled or packed.primitive is None else packed.primitive
    return Reading("lazygraph", primitive, packed.tolerance or TOLERANCE)


def _as_records_keys_say(structures: Structures, keys: LabelKeys, model: ModelConfig) -> Structures:
    """Take the ids and the labels of the atoms from the keys that the flags name. `load` has guessed them."""
    properties, atom_properties = dict(structures.properties), dict(structures.atom_properties)
    ids = structures.ids
    if keys.id in properties:
        ids = _as_names(properties.pop(keys.id))
    elif keys.id in structures.tags and all(structures.tags[keys.id]):
        ids = structures.tags[keys.id]
    elif keys.id not in ID_KEYS:
        raise StructureError(f"Not every record has a {keys.id!r}. Name the key of their ids with --id_key.")
    for name, key in keys.in_loss(model).items():
        if name not in _ATOM_LABELS or key not in properties:
            continue
        if properties[key].dim() > 1 and (structures.num_atoms == properties[key].shape[1]).all():
            atom_properties[key] = properties.pop(key).flatten(0, 1)
    return structures.replace(ids=ids, properties=properties, atom_properties=atom_properties)


def _with_group_as_tag(structures: Structures, keys: LabelKeys) -> Structures:
    """Turn a column of numbers that names the groups into text."""
    if keys.group not in structures.properties or keys.group in keys.targets:
        return structures
    properties = dict(structures.properties)
    tags = structures.tags | {keys.group: _as_names(properties.pop(keys.group))}
    return structures.replace(properties=properties, tags=tags)


def _as_names(numbers: Tensor) -> Ids:
    """Return numbers as the text that a table would hold. NaN is an empty cell."""
    return Ids.from_texts(
        "" if math.isnan(each) else str(each).removesuffix(".0") for each in numbers.tolist()
    )


def _find_targets(
    structures: Structures, keys: LabelKeys, model: ModelConfig, of_table: set[str]
) -> tuple[str, ...]:
    """Return the labels to learn. A table's come before those in the files."""
    labels = set(structures.properties)
    if absent := [name for name in keys.targets if name not in labels and name not in structures.tags]:
        others = sorted((labels | of_table) - set(absent) - set(structures.tags))
        raise StructureError(f"The structures have no label {absent[0]!r}. Name one of {others}, or add it.")
    if keys.targets:
        return keys.targets
    texts = [name for name in of_table & structures.tags.keys() if name not in (keys.split, keys.group)]
    texts = [name for name in texts if name.lower() != "split"]
    names = likely_targets((labels & of_table or labels) - {*keys.in_loss(model).values(), EXTRA_FEATURES})
    names = [name for name in names if not is_stress(name)] or texts
    if usual := [name for name in _USUAL_TARGETS if name in names]:
        return (usual[0],)
    if not names:
        raise StructureError(
            "The structures have no target. Add an id_prop.csv, or name its key with --target_key."
        )
    # A column of words and numbers may be the one that is meant.
    names = sorted({*names, *(name for name in texts if any(map(is_number, structures.tags[name])))})
    if len(names) > 1:
        raise StructureError(f"The structures have the labels {names}. Choose with --target_key.")
    return (names[0],)


def _with_classes(
    structures: Structures, targets: tuple[str, ...], is_named: bool
) -> tuple[Structures, tuple[str, ...]]:
    """Number the classes of a target that is text. An empty cell has none."""
    name = next((name for name in targets if name not in structures.properties), None)
    if name is None:
        return structures, ()
    if len(targets) > 1:
        raise StructureError(f"{name!r} holds text, so it must be the only target. Train a model for each.")
    texts = [text.strip() for text in structures.tags[name]]
    classes = sorted(set(texts) - {""})
    # Some names of classes are whole numbers, as the point group 222 is.
    numbers = [text for text in classes if is_number(text) and not (is_named and text.lstrip("-").isdigit())]
    if numbers:
        word = next((text for text in classes if not is_number(text)), numbers[0])
        raise StructureError(
            f"{name!r} holds numbers, such as {numbers[0]:.30}, and text, such as {word!r:.30}. Give a "
            "number in each row, or else the name of a class in each."
        )
    if len(classes) < 2:
        raise StructureError(
            f"{name!r} holds fewer than two classes. Choose another label with --target_key."
        )
    places = {text: place for place, text in enumerate(classes)}
    values = torch.tensor([places.get(text, math.nan) for text in texts], dtype=torch.float64)
    return structures.replace(properties=structures.properties | {name: values}), tuple(classes)


def _keep_outputs_with_labels(
    model: ModelConfig, structures: Structures, found: ForceLabels, keys: LabelKeys, targets: tuple[str, ...]
) -> None:
    """Make the model a force field only for an energy with forces, unless the config has decided.

    A flag that names the forces or the stress asks for them.
    """
    if model.given.isdisjoint(("calculate_gradient", "gradwise_weight")):
        name = targets[0]
        is_energy = "energy" in name.lower() and (is_per_atom(name) or not is_intensive(name))
        is_energy = is_energy and len(targets) == 1 and not model.classification
        could_learn = model.fits_forces  # The weights of a property model cannot.
        if could_learn:
            is_named = keys.forces not in (None, FORCES_KEY)
            model.calculate_gradient = is_energy and (is_named or _has_values(found.forces()))
        lookalikes = [key for key in structures.atom_properties if "force" in key.lower()]
        if lookalikes and not model.fits_forces and (is_energy or name == TARGET):
            remedy = f"pass --force_key {lookalikes[0]}" if is_energy else "call the target energy"
            if not could_learn:
                remedy = "train one from the start"
            warnings.warn(f"{lookalikes[0]!r} is not learnt. For a force field, {remedy}.", stacklevel=1)
    if "stresswise_weight" not in model.given:
        learns_stress = model.fits_forces and (
            keys.stress not in (None, STRESS_KEY) or _has_values(found.stress())
        )
        if not learns_stress:
            model.stresswise_weight = 0.0


def _has_values(label: Tensor | None) -> bool:
    return label is not None and not label.isnan().all()


def _which_grow(
    names: list[str], keys: LabelKeys, options: Options, config: Config, of_alignn: set[str]
) -> dict[str, bool | None]:
    """Tell whether each label grows with the cell. The first is the target, which a force field must know.

    If that is the energy of one atom, the config is told so, whatever the flags of its model.
    """
    if strays := sorted(set(keys.extensive or ()) - set(names)):
        raise StructureError(
            f"--extensive names {strays[0]!r}, but the run learns {names}. Name one of those."
        )
    grows = {name: name in (keys.extensive or ()) or options.grows(name) for name in names}
    target = names[0]
    is_summed = config.model.mlp_first and not config.fits_energy_per_atom
    if target in (keys.extensive or ()) or not config.model.fits_forces or is_summed:
        return grows
    # ALIGNN's files hold the energy of one atom.
    if target in of_alignn or is_per_atom(target):
        grows[target], config.energy_per_atom = False, True
    if grows[target] is None and config.fits_energy_per_atom:
        raise StructureError(
            f"{target!r} may be the energy of the cell or of one atom. Pass --extensive {target} if it is "
            "the first, or --primitive if it is the second."
        )
    return grows


def _columns_of(structures: Structures, targets: tuple[str, ...]) -> dict[str, str]:
    """Return a name for each number of the target, and the label that it is part of."""
    columns: dict[str, str] = {}
    for name in targets:
        width = math.prod(structures.properties[name].shape[1:])
        columns |= {name: name} if width == 1 else {f"{name}_{column}": name for column in range(width)}
    return columns


def _checking_only_what_is_used(
    table: LabelTable | None, keys: LabelKeys, model: ModelConfig, options: dict[str, Any]
) -> dict[str, Any]:
    """Return options with which `load` checks only the labels in use, of which some may be missing."""
    targets = keys.targets or (_USUAL_TARGETS if table and set(_USUAL_TARGETS) & set(table.offered) else ())
    has_several = table and TARGET in targets and TARGET in table.labels and table.labels[TARGET].ndim > 1
    if has_several or len(keys.targets) > 1:
        options = options | {"missing": "nan"}
    names = [] if keys.id in ID_KEYS else [keys.id]
    if keys.group and keys.group != SOURCE_FILE:
        names.append(keys.group)
    if options.get("labels") is not None:
        return options | {"labels": options["labels"] | {name: name for name in names}}
    if not targets:
        return options
    names += [*targets, EXTRA_FEATURES]
    for name, key in keys.in_loss(model).items():
        names += [key, *USUAL_KEYS.get(name, ())]
    return options | {"labels": InUse(names)}


def _with_labels_of_loss(
    structures: Structures, found: ForceLabels, targets: tuple[str, ...], keys: LabelKeys, model: ModelConfig
) -> Structures:
    """Keep only the target, any extra features, and the further labels of the model, all in float64."""
    values = LabelOptions(targets if len(targets) > 1 else targets[0]).targets(structures)
    properties = {TARGET: values.reshape(len(structures), -1).squeeze(1)}
    if EXTRA_FEATURES in structures.properties:
        properties[EXTRA_FEATURES] = structures.properties[EXTRA_FEATURES].double()
    atom_properties: dict[str, Tensor] = {}
    readers: dict[str, Callable[[str], Tensor | None]] = {
        "atomwise": found.of_atoms,
        "forces": found.forces,
        "stress": found.stress,
        "additional": structures.properties.get,
    }
    for name, key in keys.in_loss(model).items():
        label, is_of_atoms = readers[name](getattr(keys, name)), name in _ATOM_LABELS
        if label is None:
            raise missing_label(structures.atom_properties if is_of_atoms else structures.properties, key)
        kept = atom_properties if is_of_atoms else properties
        kept[name] = label.double()
    return structures.replace(properties=properties, atom_properties=atom_properties)
