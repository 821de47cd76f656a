"""Structures as NumPy arrays: a `Frame` is one, and a `Block` is many in flat arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lazygraph.errors import StructureError
from lazygraph.labels import TARGET
from lazygraph.report import Remark, Report
from lazygraph.structures.ids import Ids, Tags
from lazygraph.structures.ragged import Integers, ptr_from_sizes, select_rows

Floats = NDArray[np.float64]
Columns = dict[str, NDArray[Any]]

PERIODIC = np.ones(3, dtype=bool)
NOT_PERIODIC = np.zeros(3, dtype=bool)
NO_CELL = np.zeros((3, 3))


class Occupancy(NamedTuple):
    """For each row of a frame: the first row on its site, its share of that site, and its label."""

    sites: Integers
    shares: Floats
    labels: list[str]


@dataclass(slots=True)
class Frame:
    """One structure. Its arrays may be the user's own, so nothing writes to them."""

    numbers: Integers
    positions: Floats
    cell: Floats
    pbc: NDArray[np.bool_]
    id: str | None = None
    properties: Columns = field(default_factory=dict)
    atom_properties: Columns = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # Its reader's warnings.
    units: dict[str, str] = field(default_factory=dict)  # Those that its file states, by label.
    converted: tuple[Remark, ...] = ()  # Each label that was brought into lazygraph's units, and how.
    aliases: tuple[tuple[str, str], ...] = ()  # A public set's name and ours, for each renamed label.
    # Disorder comes in one of two forms.
    site_species: list[dict[str, float]] | None = None  # With a row for each site: its elements' shares.
    occupancy: Occupancy | None = None  # With a row for each occupant of each site.

    def copy(self) -> Frame:
        """Return a copy that shares no array with its object, which a generator may go on to change."""
        return replace(
            self,
            numbers=self.numbers.copy(),
            positions=self.positions.copy(),
            cell=self.cell.copy(),
            pbc=self.pbc.copy(),
            properties={name: values.copy() for name, values in self.properties.items()},
            atom_properties={name: values.copy() for name, values in self.atom_properties.items()},
            tags=dict(self.tags),
        )

    def names(self) -> list[str]:
        """Return the names of its labels and tags."""
        return [*self.properties, *self.atom_properties, *self.tags]


@dataclass(slots=True)
class Block:
    """The fields of a `Structures` in NumPy, which processes exchange without shared memory."""

    numbers: Integers
    positions: Floats
    cell: Floats
    pbc: NDArray[np.bool_]
    ptr: Integers
    ids: Ids
    properties: Columns
    atom_properties: Columns
    tags: Tags
    converted: tuple[Remark, ...] = ()  # Those of all its frames, each once.
    origins: tuple[Callable[[], None], ...] = ()  # As in `Structures`.

    def take(self, items: Integers) -> Block:
        """Return a copy of the structures at `items`."""
        atoms, ptr = select_rows(self.ptr, items)
        return replace(
            self,
            numbers=self.numbers[atoms],
            positions=self.positions[atoms],
            cell=self.cell[items],
            pbc=self.pbc[items],
            ptr=ptr,
            ids=self.ids.take(items),
            properties={name: values[items] for name, values in self.properties.items()},
            atom_properties={name: values[atoms] for name, values in self.atom_properties.items()},
            tags={name: texts.take(items) for name, texts in self.tags.items()},
        )

    def verify_origins(self) -> None:
        """Raise if it comes from a damaged store. Call it wherever the values go on without `origins`."""
        for verify in self.origins:
            verify()

    def frames(self) -> Iterator[Frame]:
        """Yield each structure, as views of these arrays."""
        for index, (name, *texts) in enumerate(zip(self.ids, *self.tags.values(), strict=True)):
            atoms = slice(self.ptr[index], self.ptr[index + 1])
            yield Frame(
                self.numbers[atoms],
                self.positions[atoms],
                self.cell[index],
                self.pbc[index],
                name,
                {key: values[index] for key, values in self.properties.items()},
                {key: values[atoms] for key, values in self.atom_properties.items()},
                tags=dict(zip(self.tags, texts, strict=True)),
                converted=self.converted,
            )


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    # NumPy has no bfloat16, and float32 holds each of its values exactly.
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def as_numeric(value: Any) -> NDArray[Any] | None:
    """Return `value` as an array in its own precision, or None unless it is made of numbers."""
    if isinstance(value, torch.Tensor):
        return as_array(value)
    if isinstance(value, str | dict):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.dtype.kind in "biufc" else None


def numeric_items(values: Mapping[str, Any], without: Sequence[str] = ()) -> Columns:
    """Return the entries of `values` that are made of numbers."""
    columns = {}
    for name, value in values.items():
        array = None if name in without else as_numeric(value)
        if array is not None:
            columns[str(name)] = array
    return columns


def stack(frames: Sequence[Frame], report: Report) -> Block:
    """Copy `frames` into flat arrays. A property that only some have is NaN for the rest."""
    sizes = [len(frame.numbers) for frame in frames]
    rows = [{name: row[None] for name, row in frame.properties.items()} for frame in frames]
    return Block(
        numbers=np.concatenate([frame.numbers for frame in frames] or [np.empty(0, int)], dtype=np.int64),
        positions=np.concatenate([frame.positions for frame in frames] or [np.empty((0, 3))], dtype=float),
        cell=np.array([frame.cell for frame in frames], dtype=np.float64).reshape(-1, 3, 3),
        pbc=np.array([frame.pbc for frame in frames], dtype=bool).reshape(-1, 3),
        ptr=ptr_from_sizes(sizes),
        ids=Ids.from_texts([frame.id for frame in frames]),
        properties=_join(frames, rows, [1] * len(frames), report),
        atom_properties=_join(frames, [frame.atom_properties for frame in frames], sizes, report),
        tags={
            name: Ids.from_texts([frame.tags.get(name, "") for frame in frames])
            for name in dict.fromkeys(name for frame in frames for name in frame.tags)
        },
        converted=tuple(dict.fromkeys(remark for frame in frames for remark in frame.converted)),
    )


def uneven_property(name: str, culprit: str | None, shape: tuple[int, ...], usual: tuple[int, ...]) -> Remark:
    """Return why a property of differing shapes is left out. For the target, raise instead."""
    cause = f"Property {name!r} has shape {shape} in structure {culprit}, but {usual} in an earlier one"
    if name == TARGET:
        raise StructureError(f"{cause}. Give every structure a target of one shape.")
    return Remark(name, f"{cause}, so it is left out. Give it one shape to keep it.")


def _join(frames: Sequence[Frame], parts: list[Columns], sizes: list[int], report: Report) -> Columns:
    """Join the labels of `frames`, given with their numbers of rows. Report the uneven and incomplete."""
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        present = [part[name] for part in parts if name in part]
        shape = present[0].shape[1:]
        try:
            values = np.concatenate(present)
        except ValueError:
            odd = next(i for i, part in enumerate(parts) if name in part and part[name].shape[1:] != shape)
            report.warnings.append(uneven_property(name, frames[odd].id, parts[odd][name].shape[1:], shape))
            continue
        if len(present) < len(parts):
            report.incomplete[name] = len(parts) - len(present)
            padded = np.full((sum(sizes), *shape), np.nan, dtype=nan_dtype(values.dtype))
            padded[np.repeat([name in part for part in parts], sizes)] = values
            values = padded
        joined[name] = values
    return joined


def nan_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which values of `dtype` can stand beside NaN."""
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)
