"""Which structures train, which validate and which test."""

from __future__ import annotations

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lazygraph.alignn.config import Config
from lazygraph.alignn.runs.folder import SETS
from lazygraph.alignn.splits import Share, split_rows
from lazygraph.errors import StructureError
from lazygraph.structures import Structures
from lazygraph.structures.ragged import Integers

Sets = dict[str, Integers]  # The rows of "train", "val" and "test".

# ALIGNN's, whatever the config's random_seed.
_SEED = 123
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


@dataclass(frozen=True)
class Division:
    """Each has the name of its flag. With none, the config's sizes and ratios decide."""

    split: str | None = None
    folds: int | None = None
    fold: int | None = None

    def __post_init__(self) -> None:
        if self.split is not None and self.folds is not None:
            raise ValueError("--split and --folds both choose the sets. Pass one of them.")
        if (self.folds is None) != (self.fold is None):
            raise ValueError("--folds and --fold go together, as in --folds 5 --fold 0. Pass both.")
        if self.folds is not None and self.fold not in range(self.folds):
            raise ValueError(f"--fold is {self.fold}, but must be from 0 to {self.folds - 1}.")

    @property
    def file(self) -> Path | None:
        is_file = self.split and (self.split.lower().endswith(".json") or "/" in self.split)
        return Path(str(self.split)).expanduser() if is_file else None

    @property
    def tag(self) -> str | None:
        return None if self.file else self.split

    def divide(self, structures: Structures, rows: Integers, config: Config) -> Sets:
        """`rows` are those that have a target."""
        train, val, test = (
            Share(name, getattr(config, f"n_{name}"), getattr(config, f"{name}_ratio")) for name in SETS
        )
        if self.file:
            return _as_listed(self.file, structures, rows)
        if self.tag:
            return _as_tagged(self.tag, structures, rows)
        if self.folds is None or self.fold is None:
            return dict(
                zip(SETS, split_rows(rows, train, val, test, _SEED, config.keep_data_order), strict=True)
            )
        if self.folds > len(rows):
            raise ValueError(f"--folds is {self.folds}, but only {len(rows):,} structures have a target.")
        order = rows if config.keep_data_order else np.random.RandomState(_SEED).permutation(rows)
        folds = np.array_split(order, self.folds)
        # The validation set comes from the folds after the one that tests, so it too changes with the fold.
        others, size = np.concatenate(folds[self.fold + 1 :] + folds[: self.fold]), val.size(len(rows))
        return {"train": others[size:], "val": others[:size], "test": folds[self.fold]}


def _as_tagged(tag: str, structures: Structures, rows: Integers) -> Sets:
    if tag not in structures.tags:
        raise StructureError(
            f"--split is {tag!r}, which is no JSON file and none of the tags {list(structures.tags)}. "
            "Name a column that holds train, val or test for each structure."
        )
    texts = [text.strip().lower() for text in structures.tags[tag].take(rows)]
    names = np.array([_SPELLINGS.get(text, text) for text in texts])
    if len(strays := rows[~np.isin(names, SETS)]):
        first = int(strays[0])
        raise StructureError(
            f"Structure {structures.ids[first]} has the {tag} {structures.tags[tag][first]!r}. "
            "Make it train, val or test."
        )
    return {name: rows[names == name] for name in SETS}


def _as_listed(path: Path, structures: Structures, rows: Integers) -> Sets:
    try:
        listed = json.loads(path.read_bytes())
        ids = {name: list(map(str, listed[f"id_{name}"])) for name in SETS}
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise StructureError(
            f"{path} does not list id_train, id_val and id_test ({error!r}). "
            "Name a run's ids_train_val_test.json."
        ) from error
    row_of: dict[str, int] = {}
    for name, row in zip(structures.ids.take(rows), rows.tolist(), strict=True):
        if row_of.setdefault(name, row) != row:
            raise StructureError(f"Two structures are called {name}, so {path} cannot tell them apart.")
    named = dict.fromkeys(name for part in ids.values() for name in part)
    if absent := [name for name in named if name not in row_of]:
        raise StructureError(
            f"{path} lists {absent[0]!r}, but no structure with a target has that id ({len(absent):,} such "
            "in all). Add the structures, or remove the ids."
        )
    if shared := set(ids["train"]) & {*ids["val"], *ids["test"]}:
        warnings.warn(f"{path} holds out {min(shared)!r} and also trains on it.", stacklevel=1)
    return {name: np.array([row_of[each] for each in part], np.int64) for name, part in ids.items()}
