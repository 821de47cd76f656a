"""From what ALIGNN's loaders accept to `Structures`, and the rows of those that have a target.

A record is a dict with a structure under "atoms", and an id and labels under other keys.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from lazygraph.alignn.atom_features import check_elements
from lazygraph.alignn.label_options import LabelOptions
from lazygraph.builder import GraphBuilder
from lazygraph.errors import StructureError
from lazygraph.io.formats.records import count_atoms
from lazygraph.report import Report
from lazygraph.rules import Radius
from lazygraph.structures import Structures, datasets, owner_of
from lazygraph.structures.core import from_block, gather_objects, is_structure
from lazygraph.structures.frames import Block, Columns, as_numeric
from lazygraph.structures.ids import Ids
from lazygraph.structures.objects import converter_for, find_id, refuse_disorder
from lazygraph.structures.ragged import Integers, ptr_from_sizes

Record = Mapping[str, Any]

# Counting its edges finds every broken cell and position, and takes little time.
_CHEAP_RULE = Radius(0.5)


def gather(labels: LabelOptions, items: Any, places: Sequence[int] | None = None) -> Structures:
    """Return records, or anything that `Structures.from_objects` takes, as `Structures`.

    `places` are those of the items in a larger dataset, which name the ones without an id.
    """
    are_records, items = _find_records(items)
    return _gather_records(items, labels, places=places) if are_records else gather_objects(items, places)


def gather_dataset(items: Any, labels: LabelOptions, id_tag: str) -> tuple[Structures, Sequence[Any]]:
    """Return the structures and their ids. A record's id keeps its type."""
    if isinstance(items, Dataset) and not isinstance(items, Iterable):
        dataset: Any = items
        if len(dataset) and _find_records([dataset[0]])[0]:
            items = [dataset[place] for place in range(len(dataset))]
        else:
            items = datasets.gather(dataset, slice(None))
    are_records, items = _find_records(items)
    if not are_records:
        structures = Structures.from_objects(items)
        return structures, structures.ids
    for place, record in enumerate(items):
        if id_tag not in record:
            raise StructureError(f"Record {place} has no {id_tag!r}. Pass the key of its id as id_tag.")
    return _gather_records(items, labels, id_tag), [record[id_tag] for record in items]


def labelled_rows(structures: Structures, labels: LabelOptions) -> Integers:
    """Return the rows that have a target. What would spoil a later batch is refused now."""
    check_elements(structures)
    GraphBuilder(_CHEAP_RULE, device="cpu").count(structures)
    targets = labels.raw_targets(structures)
    assert targets is not None
    has_target = ~_nans_by_row(targets).all(1)
    if not has_target.all():
        warnings.warn(
            f"{(~has_target).sum():,} of {len(structures):,} structures have no {labels.target!r} and are "
            f"left out, first of them {structures.ids[int(has_target.argmin())]}.",
            stacklevel=3,
        )
    for name, values in labels.of_structures(structures).items():
        if (lacking := _nans_by_row(values).any(1) & has_target).any():
            raise _lacks(structures.ids[int(lacking.argmax())], name)
    for name, values in labels.of_atoms(structures).items():
        is_used = has_target.repeat(structures.num_atoms.numpy(force=True))
        if (lacking := _nans_by_row(values).any(1) & is_used).any():
            raise _lacks(owner_of(structures, int(lacking.argmax())), name)
    return np.flatnonzero(has_target)


def _nans_by_row(values: Tensor) -> np.ndarray:
    return values.isnan().unsqueeze(-1).flatten(1).numpy(force=True)


def _lacks(structure: str, name: str) -> StructureError:
    return StructureError(
        f"Structure {structure} lacks {name!r}, or holds NaN. Add it, or leave the structure out."
    )


def _find_records(items: Any) -> tuple[bool, Any]:
    """Tell whether `items` are records, and return them with nothing consumed: records as a list."""
    if _is_record(items):
        return True, [items]
    if is_structure(items) or isinstance(items, str | dict) or not isinstance(items, Iterable):
        return False, items
    rest = iter(items)
    first = list(islice(rest, 1))
    if any(map(_is_record, first)):
        return True, [*first, *rest]
    return False, items if isinstance(items, list | tuple) else chain(first, rest)


def _gather_records(
    records: Sequence[Record],
    labels: LabelOptions,
    id_tag: str | None = None,
    places: Sequence[int] | None = None,
) -> Structures:
    """Convert the records, with only the labels that `labels` may ask for. A record can hold hundreds."""
    places = places or range(len(records))
    ptr = ptr_from_sizes(list(map(_size_of, records, places)))
    names = [
        record.get(id_tag or "", find_id(record) or place)
        for place, record in zip(places, records, strict=True)
    ]
    size, num_atoms = len(records), int(ptr[-1])
    # Arrays that grew would leave as much memory again in holes in the heap.
    block = Block(
        numbers=np.empty(num_atoms, np.int64),
        positions=np.empty((num_atoms, 3)),
        cell=np.empty((size, 3, 3)),
        pbc=np.empty((size, 3), bool),
        ptr=ptr,
        ids=Ids.from_texts(names),
        properties={},
        atom_properties={},
        tags={},
    )
    keys = labels.keys_read()
    for place, record in enumerate(records):
        try:
            _fill(block, place, record, *keys)
        except StructureError as error:
            raise StructureError(f"Record {names[place]}: {error}") from error
    return from_block(block, Report())


def _is_record(item: Any) -> bool:
    return isinstance(item, Mapping) and "atoms" in item


def _size_of(record: Record, place: int) -> int:
    atoms: Any = record["atoms"] if _is_record(record) else None
    if converter_for(atoms) is None:
        raise StructureError(
            f'Record {place} has no structure under "atoms". Give it JARVIS Atoms or its dict.'
        )
    return count_atoms(atoms)


def _fill(block: Block, place: int, record: Record, structure_keys: set[str], atom_keys: set[str]) -> None:
    convert = converter_for(record["atoms"])
    assert convert is not None
    frame, atoms = refuse_disorder(convert(record["atoms"])), slice(block.ptr[place], block.ptr[place + 1])
    block.numbers[atoms], block.positions[atoms] = frame.numbers, frame.positions
    block.cell[place], block.pbc[place] = frame.cell, frame.pbc
    for key in structure_keys:
        if (values := _label(record, key)) is not None:
            _column(block.properties, key, len(block.cell), values.shape)[place] = values
    for key in atom_keys:
        if (values := _label(record, key)) is not None:
            rows = _as_rows(values, key, len(frame.numbers))
            _column(block.atom_properties, key, len(block.numbers), rows.shape[1:])[atoms] = rows


def _label(record: Record, key: str) -> NDArray[Any] | None:
    """Return a record's label, or None if it is missing, for which JARVIS's data sets write "na"."""
    value = record.get(key)
    if value is None or (isinstance(value, str) and value == "na"):
        return None
    if (values := as_numeric(value)) is None:
        raise StructureError(f"{key!r} is {value!r:.60}. Give a number, or a regular array of them.")
    return values


def _as_rows(values: NDArray[Any], key: str, num_atoms: int) -> NDArray[Any]:
    if num_atoms == 1 and values.shape == (3,):
        return values[None]
    if values.shape[:1] != (num_atoms,):
        raise StructureError(f"{key!r} has shape {values.shape}, for {num_atoms} atoms. Give each a row.")
    return values


def _column(columns: Columns, key: str, num_rows: int, row_shape: tuple[int, ...]) -> NDArray[Any]:
    """Return the label's array, which is NaN for the records that lack it."""
    if key not in columns:
        columns[key] = np.full((num_rows, *row_shape), np.nan)
    if columns[key].shape[1:] != row_shape:
        raise StructureError(
            f"{key!r} has rows of shape {row_shape}, but {columns[key].shape[1:]} in an earlier record. "
            "Give it one shape."
        )
    return columns[key]
