"""What the `source` and `targets` of `load` stand for."""

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from lazygraph.errors import StructureError
from lazygraph.io import store
from lazygraph.io.formats.files import File
from lazygraph.io.formats.records import is_convertible
from lazygraph.io.labels.choice import LabelChoice, LabelLog
from lazygraph.io.options import Options
from lazygraph.io.sources.dataframes import dataframe_entries
from lazygraph.io.sources.distinct import DistinctIds
from lazygraph.io.sources.entries import Entry
from lazygraph.io.sources.listing import Archive, Collection, Origin, from_folder, from_paths, is_archive
from lazygraph.io.sources.objects import has_target, object_entries, stored_entries
from lazygraph.io.sources.selection import Selector
from lazygraph.io.tables.dataframes import dataframe_table, is_dataframe
from lazygraph.io.tables.matching import IdMatcher
from lazygraph.io.tables.table import Table
from lazygraph.report import Report
from lazygraph.structures import Structures

# Raise it when the same files come to be read differently, so that stores of them are packed again.
_READER_REVISION = 5
# A rank counts rows within a part, and parts above these bits.
_PART_BITS = 40
# Of so many files, each is likely to hold one structure.
_MANY_FILES = 100

Part = Collection | store.StoredStructures | Iterator[Entry]


class MissingSourceError(StructureError, FileNotFoundError):
    """A path that was given does not exist."""


class Selection(NamedTuple):
    """All that the later stages know of a source."""

    entries: Iterator[Entry]
    matcher: IdMatcher | None  # For a table that names structures, and not files.
    report: Report
    expected_count: int | None
    log: LabelLog  # Like the report, it grows as the entries are listed.


class Source:
    """The parts of a source. A path or a list of them is listed at once, and all else as it is read."""

    def __init__(self, source: Any, targets: Any, options: Options, closing: ExitStack) -> None:
        self._selector = Selector(
            _open_targets(targets, options.choice), options.format, options.choice, Report()
        )
        self._options = options
        self._closing = closing
        self._is_lone_path = is_path(source)
        items = _as_items(source, options.choice)
        self._parts: Iterable[Part] = self._expand(items)
        self._listed: list[Part] = []
        if isinstance(items, list | tuple) and all(map(is_path, items)):
            self._parts = self._listed = list(self._parts)

    def fingerprint(self) -> str | None:
        """Return a digest that changes with the files and options, or None for objects, which have none."""
        if not self._listed:
            return None
        digest = hashlib.sha256(repr((_READER_REVISION, self._options)).encode())
        for part in self._listed:
            if isinstance(part, store.StoredStructures):
                digest.update(part._manifest.digest.encode())
            elif isinstance(part, Collection):
                digest.update(part.origin.name.encode())
                for path in part.paths():
                    digest.update(_signature(path))
        targets = self._selector.targets
        if isinstance(targets, File):
            digest.update(b"targets" + _signature(str(targets.path)))
        elif targets is not None:
            digest.update(ascii((targets.ids, targets.faults, targets.notes)).encode())
            for name, values in targets.labels.items():
                digest.update(ascii((name, values.dtype, values.shape)).encode() + values.tobytes())
            for name, texts in targets.tags.items():
                digest.update(ascii(name).encode() + texts.ptr.tobytes() + texts.data.tobytes())
        return digest.hexdigest()

    def reading(self) -> dict[str, Any] | None:
        """Return how the cells are reduced, if all alike. A store's stay as they were packed."""
        own = {"primitive": self._options.primitive, "tolerance": self._options.tolerance}
        each = [part._reading if isinstance(part, Structures) else own for part in self._listed] or [own]
        return each[0] if each.count(each[0]) == len(each) else None

    def table(self) -> Table | None:
        """Return the table of labels, without reading a structure."""
        self.select()
        return self._selector.table

    def files(self) -> Iterator[str]:
        """Yield the paths of the files that would be read."""
        for part in self._listed:
            if isinstance(part, store.StoredStructures):
                yield from map(str, part._path.iterdir())
            elif isinstance(part, Archive):
                yield from part.paths()
            elif isinstance(part, Collection):
                entries = (entry.content for entry in self._selector.entries(part, len(self._listed) == 1))
                yield from (file.path for file in entries if isinstance(file, File) and file.path)
                yield from (
                    f"{part.top}/{name}" for name in part.names if name.lower().startswith("id_prop.")
                )

    def select(self) -> Selection:
        """Read the table of labels, and settle whether its rows name files or structures."""
        if len(self._listed) == 1 and isinstance(only := self._listed[0], Collection):
            self._parts = [self._selector.entries(only, is_only_part=True)]
        else:
            self._selector.match_by_id()
        count = sum(len(part.names) for part in self._listed if isinstance(part, Collection))
        expected = count if count > _MANY_FILES else None
        selector = self._selector
        return Selection(self.entries(), selector.matcher, selector.report, expected, selector.log)

    def entries(self) -> Iterator[Entry]:
        """Yield the entries for `select`. A subclass may give them another parser."""
        collections = [part for part in self._listed if isinstance(part, Collection)]
        distinct = DistinctIds(collections, self._selector) if len(collections) > 1 else None
        for number, part in enumerate(self._parts):
            if isinstance(part, Collection):
                entries = self._selector.entries(part)
            else:
                entries = stored_entries(part, is_final=True) if isinstance(part, Structures) else part
            for entry in entries:
                entry.rank += number << _PART_BITS
                if distinct and isinstance(part, Collection):
                    entry.id = distinct.id_of(entry.id, part.top)
                yield entry

    def _expand(self, items: Iterable[Any]) -> Iterator[Part]:
        for are_paths, run in groupby(enumerate(items), lambda item: is_path(item[1])):
            if are_paths:
                yield from self._expand_paths((_as_text(path) for _, path in run), Origin.NAMED)
            else:
                yield object_entries(run)

    def _expand_paths(self, paths: Iterable[str], origin: Origin) -> Iterator[Part]:
        for are_files, run in groupby(paths, self._is_plain_file):
            if are_files:
                yield from_paths(list(run), origin)
            else:
                yield from (part for path in run for part in self._open(path))

    def _is_plain_file(self, path: str) -> bool:
        if Path(path).exists():
            return not Path(path).is_dir() and not is_archive(path)
        # One missing file of many is an entry, which `errors="skip"` can leave out.
        return not self._is_lone_path and not glob.has_magic(path)

    def _open(self, path: str) -> Iterator[Part]:
        if Path(path).is_dir():
            yield store.open_store(path) if store.is_store(Path(path)) else from_folder(path)
        elif Path(path).is_file():
            yield Archive(path, self._closing)
        elif matches := _glob(path):
            # Files come first and together, so that a table among them sees them all.
            yield from self._expand_paths(sorted(matches, key=self._is_plain_file, reverse=True), Origin.GLOB)
        else:
            raise MissingSourceError(
                f"{path!r} is no file, folder or store, and matches none. Check the path."
            )


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _as_text(path: Any) -> str:
    if path == "":
        raise MissingSourceError('The path is empty. Pass "." for the current folder.')
    return os.path.expanduser(Path(path))  # noqa: PTH111 - Path.expanduser refuses a file named ~old.cif


def _glob(pattern: str) -> list[str]:
    matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 - Path.glob takes no absolute pattern
    # A final ** matches folders as well as the files in them.
    return [match for match in matches if "**" not in pattern or not Path(match).is_dir()]


def _as_items(source: Any, choice: LabelChoice) -> Iterable[Any]:
    if is_dataframe(source):
        are_paths = source.ndim == 1 and all(map(is_path, source))
        return source.tolist() if are_paths else dataframe_entries(source, choice)
    is_one_pair = has_target(source) and not is_path(source[1])
    if is_path(source) or is_convertible(source) or is_one_pair or isinstance(source, Structures | dict):
        return [source]
    if not isinstance(source, Iterable) or isinstance(source, bytes) or hasattr(source, "readline"):
        raise TypeError(f"source must be a path, a structure or an iterable of them, not {type(source)}.")
    items = iter(source)
    first = list(islice(items, 1))
    if first and is_path(first[0]):
        # Paths are cheap to hold, as from `Path.glob`, and a store of them can then be reused.
        paths = first + list(items)
        return sorted(paths, key=str) if isinstance(source, set | frozenset) else paths
    return chain(first, items)


def _open_targets(targets: Any, choice: LabelChoice) -> File | Table | None:
    if targets is None:
        return None
    if is_dataframe(targets):
        return dataframe_table(targets, choice)
    if not is_path(targets):
        raise TypeError(f"targets must be a path or a DataFrame, not {type(targets)}.")
    path = Path(_as_text(targets))
    if not path.is_file():
        raise MissingSourceError(f"The table {str(path)!r} is no file. Check the path.")
    return File.on_disk(path.name, str(path), str(path.absolute()))


def _signature(path: str) -> bytes:
    try:
        status = Path(path).stat()
    except OSError:
        return ascii(path).encode()
    # Unlike the time of modification, that of the last change cannot be set back.
    return ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
