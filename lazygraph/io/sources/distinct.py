"""Ids for the files of several folders or archives, which may use the same names."""

from collections import Counter
from dataclasses import replace

from lazygraph.io.sources.listing import Collection, common_folder
from lazygraph.io.sources.selection import Selector
from lazygraph.report import Report


class DistinctIds:
    """A name that occurs once stays the id. One that repeats gets its folder, as in a/POSCAR and b/POSCAR."""

    def __init__(self, collections: list[Collection], selector: Selector) -> None:
        trial = replace(selector, report=Report())
        self._counts = Counter(entry.id for part in collections for entry in trial.entries(part))
        self._top = common_folder([f"{part.top}/" for part in collections])
        self._matcher = selector.matcher

    def id_of(self, name: str, folder: str) -> str:
        path, distinct = f"{folder}/{name}", name
        if self._counts[name] > 1 and (from_top := path.removeprefix(self._top)) != name:
            distinct = path if from_top in self._counts else from_top
        if self._matcher is None or self._matcher.row(distinct) >= 0:
            return distinct
        if distinct != name:
            self._matcher.note_ambiguous(name, distinct)
        # A table may write more of the path than is needed.
        parts = path.split("/")
        longer = ("/".join(parts[start:]) for start in range(len(parts) - distinct.count("/") - 1))
        listed = (each for each in longer if self._matcher.row(each) >= 0 and each not in self._counts)
        return next(listed, distinct)
