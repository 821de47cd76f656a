"""Ids for the files of several folders or archives, which may use the same names."""

from collections import Counter
from collections.abc import Iterable, Sequence

from lazygraph.io.sources.listing import common_folder
from lazygraph.io.tables.matching import IdMatcher


class DistinctIds:
    """A name that occurs once stays the id. One that repeats gets its folder, as in a/POSCAR and b/POSCAR."""

    def __init__(self, names: Iterable[str], folders: Sequence[str], matcher: IdMatcher | None) -> None:
        self._counts = Counter(names)
        self._top = common_folder([f"{folder}/" for folder in folders])
        self._matcher = matcher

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
