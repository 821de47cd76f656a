"""What the `source` and `targets` of `load` stand for."""

import glob
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from lazygraph.errors import StoreError, StructureError
from lazygraph.io import store
from lazygraph.io.formats.files import File
from lazygraph.io.formats.records import is_cif, is_convertible
from lazygraph.io.labels.choice import LabelChoice
from lazygraph.io.options import Options
from lazygraph.io.sources.entries import Entry, Naming
from lazygraph.io.sources.listing import (
    Archive,
    Collection,
    Origin,
    common_folder,
    from_folder,
    from_paths,
    is_archive,
)
from lazygraph.io.sources.objects import has_target, object_entries, stored_entries
from lazygraph.io.sources.selection import Chosen, Selector
from lazygraph.io.sources.stored import check_new_labels, renamed, stays_as_packed
from lazygraph.io.tables.matching import IdMatcher
from lazygraph.io.tables.sheet import is_dataframe
from lazygraph.io.tables.structures import split_dataframe
from lazygraph.io.tables.table import Table, dataframe_table
from lazygraph.report import Report
from lazygraph.structures import Structures
from lazygraph.structures.provenance import Provenance, join_provenances, provenance_of

# Raise it when the same files come to be read differently, so that stores of them are packed again.
_READER_REVISION = 6
# A rank counts rows within a part, and parts above these bits.
_PART_BITS = 40
# Of so many files, each is likely to hold one structure.
_MANY_FILES = 100

Part = Collection | store.StoredStructures | Iterator[tuple[int, Any]]


class MissingSourceError(StructureError, FileNotFoundError):
    """A path that was given does not exist."""


class _OverwriteError(StoreError, ValueError):
    """The store to write is a source, and would lose something."""


class Selection(NamedTuple):
    """All that the later stages know of a source."""

    entries: Iterator[Entry]
    matcher: IdMatcher | None  # For a table that names structures, and not files.
    expected_count: int | None
    # These two grow as the entries are read.
    report: Report
    offered: dict[str, None]  # The source's names for its labels and tags, chosen or not.


class Source:
    """The parts of a source. A path or a list of them is listed at once, and all else as it is read."""

    def __init__(self, source: Any, targets: Any, options: Options, closing: ExitStack) -> None:
        self._selector = Selector(
            _open_targets(targets, options.choice), options.format, options.choice, Report()
        )
        self._options = options
        self._closing = closing
        self._is_lone_path = is_path(source)
        items = _as_items(source)
        self._parts: Iterable[Part] = self._expand(items)
        self._listed: list[Part] = []
        if isinstance(items, list | tuple) and all(map(is_path, items)):
            self._parts = self._listed = list(self._parts)
        # The ways in which stores and `Structures` among the parts were read, where that still shows.
        self._inherited: list[Provenance] = []
        self._is_all_final = True

    def store_that_serves(self, destination: str | os.PathLike[str] | None) -> store.StoredStructures | None:
        """Return the source if it is a store that needs no reading. Raise if packing would spoil a source."""
        stores = [part for part in self._listed if isinstance(part, store.StoredStructures)]
        is_final = [
            stays_as_packed(part, self._options, self._selector.targets is not None) for part in stores
        ]
        is_unchanged = all(is_final) and self._selector.targets is None
        path = destination and Path(destination).expanduser().resolve()
        is_in_place = any(part._path == path for part in stores)
        if is_in_place and not (is_unchanged and self._options.choice.changes_nothing):
            raise _OverwriteError(
                f"These options would overwrite the source, {destination}. Choose another store."
            )
        is_only_part = self._is_lone_path and len(self._listed) == len(stores) == 1
        return stores[0] if is_only_part and is_unchanged and (is_in_place or destination is None) else None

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

    def reading(self, report: Report, properties: Iterable[str]) -> dict[str, Any]:
        """Return how the structures were read, once they all are."""
        options = self._options
        own = Provenance(
            primitive=options.reduces and not report.unknown_labels,
            tolerance=options.tolerance,
            reader=options.reader,
            reduced=bool(report.reduced),
            extensive=[name for name in properties if options.grows(name)],
        )
        return join_provenances(self._inherited if self._is_all_final else [own, *self._inherited])._asdict()

    def table(self) -> Table | None:
        """Return the table of labels, without reading a structure."""
        self.select()
        return self._selector.table

    @property
    def has_records(self) -> bool:
        """Whether the structures come from ALIGNN's `id_prop.json`. It is known after `table`."""
        return self._selector.has_records

    def files(self) -> Iterator[str]:
        """Yield the paths of the files that would be read."""
        for part in self._listed:
            if isinstance(part, store.StoredStructures):
                yield from map(str, part._path.iterdir())
            elif isinstance(part, Archive):
                yield from part.paths()
            elif isinstance(part, Collection):
                entries = (
                    entry.content for entry in self._selector.choose(part, len(self._listed) == 1).entries
                )
                yield from (file.path for file in entries if isinstance(file, File) and file.path)
                yield from (
                    f"{part.top}/{name}" for name in part.names if name.lower().startswith("id_prop.")
                )

    def select(self) -> Selection:
        """Read the tables of labels, and settle whether their rows name files or structures."""
        selector = self._selector
        collections = [part for part in self._listed if isinstance(part, Collection)]
        is_only_part = len(self._listed) == len(collections) == 1
        if not is_only_part:
            selector.match_by_id()
        chosen = {part: selector.choose(part, is_only_part) for part in collections}
        count = sum(len(part.names) for part in collections)
        expected = count if count > _MANY_FILES else None
        return Selection(self._entries(chosen), selector.matcher, expected, selector.report, selector.offered)

    def _entries(self, chosen: dict[Collection, Chosen]) -> Iterator[Entry]:
        uses = Counter(name for files in chosen.values() for name in files.ids) if len(chosen) > 1 else None
        top = common_folder([f"{part.top}/" for part in chosen])
        for number, part in enumerate(self._parts):
            if isinstance(part, store.StoredStructures):
                is_final = stays_as_packed(part, self._options, self._selector.targets is not None)
                entries = stored_entries(self._admit(part, is_final), is_final)
            elif isinstance(part, Collection):
                is_final, entries = False, (chosen.get(part) or self._selector.choose(part)).entries
            else:
                is_final, entries = False, object_entries((place, self._admit(item)) for place, item in part)
            self._is_all_final &= is_final
            for entry in entries:
                entry.rank += number << _PART_BITS
                if uses is not None and isinstance(part, Collection):
                    entry.id = _distinct_id(entry.id, part.top, top, uses, self._selector.matcher)
                yield entry

    def _admit(self, item: Any, is_final: bool = False) -> Any:
        """Return `item`. If it was loaded before, note how, and check that the table's labels suit it."""
        if isinstance(item, Structures):
            matcher, reading = self._selector.matcher, renamed(provenance_of(item), self._options.choice)
            check_new_labels(item, matcher.table.labels if matcher else (), self._options)
            if (is_final or reading.reduced) and reading not in self._inherited:
                self._inherited.append(reading)
        return item

    def _expand(self, items: Iterable[Any]) -> Iterator[Part]:
        for are_paths, run in groupby(enumerate(items), lambda item: is_path(item[1])):
            if are_paths:
                yield from self._expand_paths((_as_text(path) for _, path in run), Origin.NAMED)
            else:
                yield run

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


def _distinct_id(name: str, folder: str, top: str, uses: Counter[str], matcher: IdMatcher | None) -> str:
    """Return the id of a file in one of several folders below `top`.

    A name that occurs once stays the id. One that repeats gets its folder, as in a/POSCAR and b/POSCAR.
    """
    path, distinct = f"{folder}/{name}", name
    if uses[name] > 1 and (from_top := path.removeprefix(top)) != name:
        distinct = path if from_top in uses else from_top
    if matcher is None or matcher.row(distinct) >= 0:
        return distinct
    if distinct != name:
        matcher.note_ambiguous(name, distinct)
    # A table may write more of the path than is needed.
    parts = path.split("/")
    longer = ("/".join(parts[start:]) for start in range(len(parts) - distinct.count("/") - 1))
    return next((each for each in longer if matcher.row(each) >= 0 and each not in uses), distinct)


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


def _as_items(source: Any) -> Iterable[Any]:
    if is_dataframe(source):
        if source.ndim == 1 and all(is_path(item) and not is_cif(item) for item in source):
            return list(source)
        return (Entry(parse, str(row), Naming.OWN) for row, parse in enumerate(split_dataframe(source)))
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
