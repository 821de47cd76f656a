"""The files that say which structures a run trained, validated and tested on."""

from __future__ import annotations

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lazygraph.alignn.run_folder import SET_RECORD, SETS, writing
from lazygraph.alignn.splits import SPLIT_NAME
from lazygraph.alignn.train import groups
from lazygraph.errors import LazygraphError, StructureError
from lazygraph.structures.ids import Ids
from lazygraph.structures.ragged import Integers

Sets = dict[str, Integers]  # The rows of "train", "val" and "test".

# A set's number is its index in `SETS`. Of a structure's two sets, the one with the lower number prevails.
TRAIN, VAL, TEST, NO_SET = range(4)


@dataclass(frozen=True)
class SetRecord:
    """The structures of a run, followed by those of the runs that it was fine-tuned from.

    Attributes:
        rows: those of the run's own structures in its data.
        fingerprints: NaN for the structures of a run that recorded only their ids.
    """

    rows: Integers
    set_numbers: Integers
    ids: Ids
    fingerprints: groups.Fingerprints

    @staticmethod
    def of(sets: Sets, ids: Ids, fingerprints: groups.Fingerprints, earlier: SetRecord | None) -> SetRecord:
        """Record the sets. `ids` cover all the data, and `fingerprints` one set after another."""
        rows = np.concatenate(list(sets.values()))
        own = SetRecord(rows, _set_numbers(list(map(len, sets.values()))), ids.take(rows), fingerprints)
        if earlier is None:
            return own
        return SetRecord(
            rows,
            np.concatenate([own.set_numbers, earlier.set_numbers]),
            Ids.concatenate([own.ids, earlier.ids]),
            np.concatenate([own.fingerprints, earlier.fingerprints]),
        )

    @property
    def sets(self) -> Sets:
        return {
            name: self.rows[self.set_numbers[: len(self.rows)] == number] for number, name in enumerate(SETS)
        }

    def set_numbers_of(self, ids: Ids, fingerprints: groups.Fingerprints) -> Integers:
        """Return the set in which the record has each of these structures, or `NO_SET`.

        An identical structure decides. Failing that, one with the same id and the same composition does.
        """
        of_identical = self._sets_of_identical(fingerprints)
        return np.where(of_identical != NO_SET, of_identical, self._sets_of_same_id(ids, fingerprints))

    def _sets_of_identical(self, fingerprints: groups.Fingerprints) -> Integers:
        is_known = ~np.isnan(self.fingerprints[:, 0])
        grouping = groups.group_identical(np.concatenate([fingerprints, self.fingerprints[is_known]]))
        set_numbers = np.concatenate([np.full(len(fingerprints), NO_SET), self.set_numbers[is_known]])
        return groups.least_in_group(set_numbers, grouping)[: len(fingerprints)]

    def _sets_of_same_id(self, ids: Ids, fingerprints: groups.Fingerprints) -> Integers:
        # A group is known by its first member. So the recorded ids go first, the lowest set in front.
        by_set = self.set_numbers.argsort(kind="stable")
        first_with_id = groups.group_by_name([*self.ids.take(by_set), *ids])[len(by_set) :]
        matched = np.flatnonzero(first_with_id < len(by_set))
        recorded = by_set[first_with_id[matched]]
        is_same = groups.have_same_composition(fingerprints[matched], self.fingerprints[recorded])
        set_numbers = np.full(len(ids), NO_SET)
        set_numbers[matched[is_same]] = self.set_numbers[recorded[is_same]]
        return set_numbers

    def write(self, folder: Path) -> None:
        """Write sets.npz. Later releases read it, so its keys must not change."""
        arrays = {"rows": self.rows, "places": self.set_numbers, "fingerprints": self.fingerprints}
        with writing(folder / SET_RECORD, "wb") as file:
            np.savez(file, ids=self.ids.data, ids_ptr=self.ids.ptr, **arrays)  # type: ignore[arg-type]


def read_set_record(weights: Path) -> SetRecord | None:
    """Return what the run of a file of weights, or of ALIGNN's zip, says of its sets, if anything."""
    if weights.suffix.lower() != ".zip":
        return _read_folder(weights.parent)
    with zipfile.ZipFile(weights) as archive:
        names = [name for name in archive.namelist() if name.rpartition("/")[2] == SPLIT_NAME]
        return _read_folder(zipfile.Path(archive, names[0].removesuffix(SPLIT_NAME))) if names else None


def _read_folder(folder: Path | zipfile.Path) -> SetRecord | None:
    path = folder / SET_RECORD
    if path.exists():
        try:
            with path.open("rb") as file, np.load(file) as saved:
                ids = Ids(saved["ids"], saved["ids_ptr"])
                return SetRecord(saved["rows"], saved["places"], ids, saved["fingerprints"])
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise LazygraphError(f"{path} is damaged ({error!r}). Restore it, or delete it.") from error
    if not (folder / SPLIT_NAME).exists():
        return None
    listed = read_listed_ids(folder / SPLIT_NAME).values()
    ids = Ids.from_texts(name for part in listed for name in part)
    unknown = np.full((len(ids), groups.WIDTH), np.nan, np.float32)
    return SetRecord(np.empty(0, np.int64), _set_numbers(list(map(len, listed))), ids, unknown)


def _set_numbers(sizes: list[int]) -> Integers:
    return np.repeat(np.arange(len(SETS)), sizes)


def read_listed_ids(path: Path | zipfile.Path) -> dict[str, list[str]]:
    """Return the ids of each set in a file like ALIGNN's ids_train_val_test.json."""
    remedy = f"Give it the lists id_train, id_val and id_test, as in a run's {SPLIT_NAME}."
    try:
        # pandas writes a whole number as 12.0, if its column once had a gap.
        listed = json.loads(path.read_bytes(), parse_float=lambda text: text.removesuffix(".0"))
    except (RecursionError, ValueError) as error:
        raise StructureError(f"{path} is not valid JSON ({error}). {remedy}") from error
    for name in SETS:
        if not isinstance(listed, dict) or not isinstance(listed.get(f"id_{name}"), list):
            raise StructureError(f"{path} has no list id_{name}. {remedy}")
    return {name: list(map(str, listed[f"id_{name}"])) for name in SETS}
