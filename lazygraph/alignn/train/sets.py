"""Which structures train, which validate and which test."""

from __future__ import annotations

import math
import warnings
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lazygraph.alignn.config import Config, read_run
from lazygraph.alignn.run_folder import SETS, STATE
from lazygraph.alignn.splits import SPLIT_NAME, SetSize, set_sizes, shuffled, split_rows
from lazygraph.alignn.train import groups
from lazygraph.alignn.train.set_record import (
    NO_SET,
    TEST,
    TRAIN,
    VAL,
    SetRecord,
    Sets,
    read_listed_ids,
    read_set_record,
)
from lazygraph.errors import LazygraphError, StructureError
from lazygraph.structures import Structures
from lazygraph.structures.ragged import Integers

# ALIGNN's, whatever the config's random_seed.
_SEED = 123
_SPLIT_COLUMN = "split"
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}
# With fewer materials or files, a tenth of the data cannot be held out whole.
_FEWEST_GROUPS = 10


class ChosenSets(NamedTuple):
    """A run's sets. `choice` holds the settings that decided them, and `notes` tell the user how."""

    record: SetRecord
    choice: list[Any]
    notes: list[str]


@dataclass(frozen=True)
class SplitOptions:
    """The flags that choose the sets. An empty `split` or `group` turns off what the data says."""

    split: str | None = None
    folds: int | None = None
    fold: int | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        if self.split and self.folds is not None:
            raise ValueError("--split and --folds both choose the sets. Pass one of them.")
        if self.fold is not None and self.folds is None:
            raise ValueError("--fold needs the number of folds, as in --folds 5 --fold 0.")
        if self.folds is not None and self.fold not in (None, *range(self.folds)):
            raise ValueError(f"--fold is {self.fold}, but must be from 0 to {self.folds - 1}.")

    @property
    def file(self) -> Path | None:
        is_file = self.split and (self.split.lower().endswith(".json") or "/" in self.split)
        return Path(str(self.split)).expanduser() if is_file else None

    @property
    def tag(self) -> str | None:
        """The column that names each structure's set, if the data has it."""
        if self.split is None:
            return _SPLIT_COLUMN
        return None if self.file else self.split or None

    def divide(
        self, structures: Structures, rows: Integers, config: Config, restart: Path | None
    ) -> ChosenSets:
        """Divide the `rows` that have a target. `restart` is the file of the weights to be fine-tuned."""
        notes = []
        fingerprints = groups.fingerprints_of(structures, rows)
        earlier = read_set_record(restart) if restart else None
        earlier_sets = np.full(len(rows), NO_SET)
        if earlier:
            earlier_sets = earlier.set_numbers_of(structures.ids.take(rows), fingerprints)
        elif restart:
            notes.append(f"{restart} has no list of its sets, so it may have seen structures that now test.")
        grouping = groups.group_identical(fingerprints)
        if self.group:
            grouping = groups.join(grouping, groups.group_by_column(structures, rows, self.group))

        column = self._find_column(structures)
        if self.file or (column and self.folds is None):
            sets = self._as_given(structures, rows, column)
            notes.append(f"The sets are those of {self.file or f'the column {column!r}'}.")
            sets = self._mend_leaks(structures, rows, sets, grouping, earlier_sets, notes)
        else:
            if column:
                notes.append(f"The folds take the place of the column {column!r}.")
            grouping = self._with_usual_groups(structures, rows, grouping, notes)
            # A whole group goes where the earlier run had one of its members.
            earlier_sets = groups.least_in_group(earlier_sets, grouping)
            if (earlier_sets != NO_SET).any():
                notes.append(self._describe_kept(earlier_sets))
            positions = self._assign(grouping, earlier_sets, config)
            sets = {name: rows[positions[name]] for name in SETS}

        used = np.concatenate(list(sets.values()))
        if len(used) < len(rows):
            cause = f"{self.file} does not list them" if self.file else "the config's sizes leave them out"
            notes.append(f"{len(rows) - len(used):,} structures are in no set, as {cause}.")
        record = SetRecord.of(sets, structures.ids, fingerprints[rows.searchsorted(used)], earlier)
        return ChosenSets(record, self._choice(config), notes)

    def resume(self, structures: Structures, rows: Integers, config: Config, folder: Path) -> ChosenSets:
        """Return the sets with which the run in `folder` began, in whichever release."""
        record = read_set_record(folder / STATE)
        is_as_in_alignn = not self.split and self.folds is None and "version" not in read_run(folder)[1]
        if record is None and not is_as_in_alignn:
            raise LazygraphError(f"The run in {folder} cannot resume without its {SPLIT_NAME}. Restore it.")
        if record is None or not len(record.rows):
            sets = _as_an_earlier_release_did(folder, structures, rows)
            fingerprints = groups.fingerprints_of(structures, np.concatenate(list(sets.values())))
            record = SetRecord.of(sets, structures.ids, fingerprints, None)
        elif not np.isin(record.rows, rows).all():
            raise LazygraphError(
                f"The run in {folder} cannot resume, as some of its structures are gone. Restore them, or "
                "start a new run without --resume."
            )
        return ChosenSets(record, self._choice(config), [])

    def _choice(self, config: Config) -> list[Any]:
        sizes = [value for size in _sizes(config) for value in (size.number, size.ratio)]
        return [*astuple(self), *sizes, config.keep_data_order]

    def _find_column(self, structures: Structures) -> str | None:
        if self.split is None:
            return next((tag for tag in structures.tags if tag.lower() == _SPLIT_COLUMN), None)
        if self.tag and self.tag not in structures.tags:
            raise StructureError(
                f"--split is {self.tag!r}, which is no JSON file and none of the tags "
                f"{list(structures.tags)}. Name a column that holds train, val or test for each structure."
            )
        return self.tag

    def _as_given(self, structures: Structures, rows: Integers, column: str | None) -> Sets:
        if column:
            return _as_tagged(column, structures, rows)
        assert self.file is not None
        ids = read_listed_ids(self.file)
        # Where ids repeat, only the record of the run that wrote the file tells its structures apart.
        record = read_set_record(self.file) if self.file.name == SPLIT_NAME else None
        if (
            record
            and len(record.rows)
            and np.isin(record.rows, rows).all()
            and all(structures.ids.take(record.sets[name]) == ids[name] for name in SETS)
        ):
            return record.sets
        set_of: dict[str, str] = {}
        for name, part in ids.items():
            for each in part:
                if set_of.setdefault(each, name) != name:
                    raise StructureError(
                        f"{self.file} lists {each!r} in both id_{set_of[each]} and id_{name}. "
                        "Keep each id in one set."
                    )
        return _as_listed(self.file, ids, structures, rows)

    def _mend_leaks(
        self,
        structures: Structures,
        rows: Integers,
        sets: Sets,
        grouping: Integers,
        earlier_sets: Integers,
        notes: list[str],
    ) -> Sets:
        """Move each held-out structure that the model will have seen to the set where it sees it.

        Sets that `--split` names stay as they are, because benchmarks and repeated runs need them exactly.
        """
        given = np.full(len(rows), NO_SET)
        for number, name in enumerate(SETS):
            given[rows.searchsorted(sets[name])] = number
        mended = groups.least_in_group(np.minimum(given, earlier_sets), grouping)
        leaks = rows[(mended < given) & (given != NO_SET)]
        if not len(leaks):
            return sets
        alike = f"share their {self.group} with one, or repeat one," if self.group else "repeat one"
        fault = (
            f"{len(leaks):,} held-out structures, such as {structures.ids[int(leaks[0])]}, {alike} "
            "from which the model learns"
        )
        if self.split:
            warnings.warn(f"{fault}. To divide the structures anew, pass --split ''.", stacklevel=1)
            return sets
        column = self._find_column(structures)
        notes.append(f"{fault}, and join its set. To keep the column's sets exactly, pass --split {column}.")
        return {name: rows[mended == number] for number, name in enumerate(SETS)}

    def _with_usual_groups(
        self, structures: Structures, rows: Integers, grouping: Integers, notes: list[str]
    ) -> Integers:
        """Also keep the frames of one material or file together, wherever that leaves enough groups."""
        if copies := len(rows) - len(np.unique(grouping)):
            alike = (
                f"share their {self.group} with another, or repeat one" if self.group else "repeat another"
            )
            notes.append(f"{copies:,} structures {alike}, and stay in its set.")
        if self.group is not None:
            return grouping
        for name, usual in groups.usual_groupings(structures, rows):
            joined = groups.join(grouping, usual)
            sizes = np.unique(joined, return_counts=True)[1]
            if np.array_equal(joined, grouping) or len(sizes) == 1:
                continue
            if len(sizes) >= max(_FEWEST_GROUPS, self.folds or 0) and 2 * sizes.max() <= len(rows):
                grouping = joined
                notes.append(f"Structures with the same {name} stay in one set: {len(sizes):,} groups.")
            elif name != "id":
                notes.append(
                    f"Structures with the same {name} may be in different sets, as those groups are too few "
                    f"or too uneven. To hold out whole ones all the same, pass --group {name}."
                )
        return grouping

    def _describe_kept(self, earlier_sets: Integers) -> str:
        if self.folds is None:
            kept = (earlier_sets != NO_SET).sum()
            return f"{kept:,} structures keep the sets that they had in the earlier run."
        learnt = np.isin(earlier_sets, (TRAIN, VAL)).sum()
        return f"The earlier run learnt from {learnt:,} structures, so no fold tests on those."

    def _assign(self, grouping: Integers, earlier_sets: Integers, config: Config) -> dict[str, Integers]:
        """Assign whole groups to the sets, and return the sets as positions in `grouping`.

        Where each structure is alone and new, the validation and test sets are ALIGNN's.
        """
        first_members, group_of, group_sizes = np.unique(grouping, return_inverse=True, return_counts=True)
        order = self._order_of_groups(len(group_sizes), config)
        assignment = _Assignment(group_sizes, earlier_sets[first_members])
        train, val, test = _sizes(config)
        max_train = None
        if self.folds is None:
            num_train, num_val, num_test = set_sizes(len(grouping), train, val, test)
            # ALIGNN takes the test set from the back, and then the validation set.
            assignment.fill(TEST, num_test, order[::-1])
            assignment.fill(VAL, num_val, order[::-1])
            needs_test = num_test > 0
            if num_train + num_val + num_test < len(grouping):
                max_train = num_train
        else:
            assert self.fold is not None
            num_val, needs_test = val.size(len(grouping)), True
            order = assignment.fill_fold(self.fold, self.folds, order)
            assignment.fill(VAL, num_val, order)
        assignment.set_numbers[assignment.set_numbers == NO_SET] = TRAIN

        # Each set lists its structures in the order of their groups.
        rank_of_group = order.argsort()
        positions = rank_of_group[group_of].argsort(kind="stable")
        set_numbers = assignment.set_numbers[group_of[positions]]
        sets = {name: positions[set_numbers == number] for number, name in enumerate(SETS)}
        lacks_val = num_val > 0 and not len(sets["val"])
        lacks_test = needs_test and not len(sets["test"])
        if self.group and (lacks_val or lacks_test):
            raise StructureError(
                f"--group {self.group} leaves {len(group_sizes)} groups, which cannot fill all three sets. "
                "Name a column with more values."
            )
        if len(grouping) and not len(sets["train"]) and (earlier_sets != NO_SET).all():
            raise StructureError(
                "The earlier run held out all of these structures, so none is left to train on. "
                "Choose the sets with --split."
            )
        sets["train"] = sets["train"][:max_train]
        return sets

    def _order_of_groups(self, count: int, config: Config) -> Integers:
        order = np.arange(count)
        if config.keep_data_order:
            return order
        if self.folds is None:
            return shuffled(order, _SEED)
        return np.random.RandomState(_SEED).permutation(order)


class _Assignment:
    """Puts the groups of these `sizes` into sets, unless they are in one already."""

    def __init__(self, sizes: Integers, set_numbers: Integers) -> None:
        self.sizes, self.set_numbers = sizes, set_numbers

    def fill(self, number: int, size: int, order: Integers) -> None:
        """Bring a set close to `size` structures with the first free groups, but leave one to train."""
        free = order[self.set_numbers[order] == NO_SET]
        held = int(self.sizes[self.set_numbers == number].sum())
        spare = len(free) - int(not (self.set_numbers == TRAIN).any())
        self.set_numbers[self._choose(free, size - held, spare, must_take=not held)] = number

    def fill_fold(self, fold: int, folds: int, order: Integers) -> Integers:
        """Make one fold the test set. Return the groups from the next fold on, so that the order differs."""
        self.set_numbers[self.set_numbers == TEST] = NO_SET
        is_free = self.set_numbers[order] == NO_SET
        free, parts = order[is_free], []
        if len(free) < folds:
            raise StructureError(
                f"--folds is {folds}, but only {len(free):,} structures or groups of them can be tested. "
                "Pass fewer folds."
            )
        for left in range(folds, 1, -1):
            size = math.ceil(self.sizes[free].sum() / left)
            parts.append(self._choose(free, size, len(free) - left + 1, must_take=True))
            free = free[~np.isin(free, parts[-1])]
        parts.append(free)
        self.set_numbers[parts[fold]] = TEST
        return np.concatenate([*parts[fold + 1 :], *parts[: fold + 1], order[~is_free]])

    def _choose(self, free: Integers, size: int, most: int, must_take: bool) -> Integers:
        """Return up to `most` groups, each of which brings their total closer to `size`."""
        chosen: list[int] = []
        for group, members in zip(free.tolist(), self.sizes[free].tolist(), strict=True):
            if size <= 0 or len(chosen) >= most:
                return np.array(chosen, np.int64)
            if members < 2 * size:
                chosen.append(group)
                size -= members
        if must_take and len(free) and not chosen:
            chosen.append(free[self.sizes[free].argmin()])
        return np.array(chosen, np.int64)


def _sizes(config: Config) -> list[SetSize]:
    return [SetSize(name, getattr(config, f"n_{name}"), getattr(config, f"{name}_ratio")) for name in SETS]


def _as_tagged(tag: str, structures: Structures, rows: Integers) -> Sets:
    texts = [text.strip().lower() for text in structures.tags[tag].take(rows)]
    names = np.array([_SPELLINGS.get(text, text) for text in texts])
    strays = rows[~np.isin(names, SETS)]
    if len(strays):
        first = int(strays[0])
        raise StructureError(
            f"Structure {structures.ids[first]} has the {tag} {structures.tags[tag][first]!r}. "
            "Make it train, val or test, or pass --split '' to do without that column."
        )
    return {name: rows[names == name] for name in SETS}


def _as_listed(path: Path, ids: dict[str, list[str]], structures: Structures, rows: Integers) -> Sets:
    """Return the rows of the listed ids. An id stands for all the structures that have it."""
    rows_of: dict[str, list[int]] = {}
    for name, row in zip(structures.ids.take(rows), rows.tolist(), strict=True):
        rows_of.setdefault(name, []).append(row)
    if absent := [name for part in ids.values() for name in part if name not in rows_of]:
        raise StructureError(
            f"{path} lists {absent[0]!r}, but no structure with a target has that id ({len(absent):,} such "
            "in all). Add the structures, or remove the ids."
        )
    # An id that is in two sets, as after an earlier release, counts only for the first.
    return {
        name: np.array([row for each in part for row in rows_of.pop(each, ())], np.int64)
        for name, part in ids.items()
    }


def _as_an_earlier_release_did(folder: Path, structures: Structures, rows: Integers) -> Sets:
    """Return the sets of a run that recorded only ids. As ids may repeat, try ALIGNN's division first."""
    config = read_run(folder)[0]
    order = rows if config.keep_data_order else shuffled(rows, _SEED)
    if not (folder / SPLIT_NAME).exists():
        return dict(zip(SETS, split_rows(order, *_sizes(config)), strict=True))
    ids = read_listed_ids(folder / SPLIT_NAME)
    num_train, num_val, num_test = map(len, ids.values())
    val_start, test_start = len(rows) - num_val - num_test, len(rows) - num_test
    sets = {"train": order[:num_train], "val": order[val_start:test_start], "test": order[test_start:]}
    if num_train <= val_start and all(structures.ids.take(sets[name]) == ids[name] for name in SETS):
        return sets
    return _as_listed(folder / SPLIT_NAME, ids, structures, rows)
