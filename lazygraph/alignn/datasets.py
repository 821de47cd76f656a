"""From what ALIGNN's loaders accept to `Structures`, and the rows of those that have a target."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from lazygraph.alignn.elements import check_elements
from lazygraph.alignn.labels import Labels
from lazygraph.alignn.records import find_records, gather_records
from lazygraph.builder import GraphBuilder
from lazygraph.convert.datasets import gather
from lazygraph.errors import StructureError
from lazygraph.rules import Radius
from lazygraph.structures import Structures, owner_of
from lazygraph.structures.ragged import Integers

# Counting its edges finds every broken cell and position, and takes little time.
_CHEAP_RULE = Radius(0.5)


def gather_dataset(items: Any, labels: Labels, id_tag: str) -> tuple[Structures, Sequence[Any]]:
    """Return the structures and their ids. A record's id keeps its type."""
    if isinstance(items, Dataset) and not isinstance(items, Iterable):
        dataset: Any = items
        if len(dataset) and find_records([dataset[0]])[0]:
            items = [dataset[place] for place in range(len(dataset))]
        else:
            items = gather(dataset, slice(None))
    are_records, items = find_records(items)
    if not are_records:
        structures = Structures.from_objects(items)
        return structures, structures.ids
    for place, record in enumerate(items):
        if id_tag not in record:
            raise StructureError(f"Record {place} has no {id_tag!r}. Pass the key of its id as id_tag.")
    return gather_records(items, labels, id_tag), [record[id_tag] for record in items]


def labelled_rows(structures: Structures, labels: Labels) -> Integers:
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
