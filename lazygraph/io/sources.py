"""From the `source` of `load` to its parts, which are sets of files, stores and objects."""

import glob
import os
import tarfile
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

from lazygraph.common.files import raise_if_of_machine
from lazygraph.common.run_files import written_by_a_run
from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import File, as_structure_error, parse_now
from lazygraph.io.formats.records import RawRecord, is_cif, is_convertible, split_records, to_frame
from lazygraph.io.formats.sheet import is_dataframe
from lazygraph.io.formats.tabular import split_dataframe
from lazygraph.io.jobs import Entry
from lazygraph.io.store import StoredStructures, is_store, open_store
from lazygraph.labels import TARGET
from lazygraph.structures import Structures
from lazygraph.structures.core import to_block, with_target
from lazygraph.structures.frames import Frame, as_numeric

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_BYTES_PER_ATOM = 50  # As in a text file, so that objects and files make jobs of one size.


class MissingSourceError(StructureError, FileNotFoundError):
    """A path that was given does not exist."""


class Listing(Enum):
    """How the files of a set came to be listed."""

    NAMED = auto()  # The user named each file, so none may be passed over.
    GLOB = auto()
    FOLDER = auto()


class FileSet:
    """Files under one root on disk."""

    def __init__(self, root: str, names: list[str], listing: Listing = Listing.FOLDER) -> None:
        self.root = root
        self.names = names
        self.listing = listing
        self.top = str(Path(root).absolute())  # The path that comes before each of the names.

    def file(self, name: str) -> File:
        return File.on_disk(name, name if self.root == "." else f"{self.root}/{name}", f"{self.top}/{name}")

    def reading_order(self, names: Sequence[str | None]) -> Sequence[int]:
        """Return the order in which `names` are quickest to read."""
        return range(len(names))

    def paths(self) -> Iterator[str]:
        """Yield the paths on disk whose change would change the files."""
        return (f"{self.top}/{name}" for name in self.names)


class Archive(FileSet):
    """The members of a zip or tar file. They are read in memory, and never extracted."""

    def __init__(self, path: str, resources: ExitStack) -> None:
        opener: Any = zipfile.ZipFile if path.lower().endswith(".zip") else tarfile.open
        try:
            self._archive: zipfile.ZipFile | tarfile.TarFile = resources.enter_context(opener(path))
            named = ((str(PurePosixPath(name)), member) for name, member in self._list())
            members = [(name, member) for name, member in named if not _is_hidden(name)]
        except Exception as error:
            raise_if_of_machine(error)
            raise StructureError(
                f"{path}: the archive is damaged or cut short ({error}). Copy it again."
            ) from error
        self._prefix = common_folder([name for name, _ in members])
        self._members = {name.removeprefix(self._prefix): member for name, member in members}
        if len(self._members) < len(members):
            [(name, count)] = Counter(name for name, _ in members).most_common(1)
            raise StructureError(f"{path}: {count} members are named {name!r}. Keep one of them.")
        super().__init__(path, sorted(self._members))
        self._path, self.top = self.top, f"{self.top}/{self._prefix}".rstrip("/")

    def _list(self) -> Iterator[tuple[str, Any]]:
        if isinstance(self._archive, zipfile.ZipFile):
            # Older Windows tools write backslashes.
            entries = ((info.filename.replace("\\", "/"), info) for info in self._archive.infolist())
            yield from ((name, info) for name, info in entries if not name.endswith("/"))
            return
        yield from ((info.name, info) for info in self._archive if not info.isdir())
        # tarfile takes the end of a truncated file for the end of the archive.
        self._archive.fileobj.seek(self._archive.offset)
        if self._archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("its end marker is missing")

    def file(self, name: str) -> File:
        member = self._members[name]
        size = member.file_size if isinstance(member, zipfile.ZipInfo) else member.size
        return File(name, f"{self.root}/{self._prefix}{name}", size, partial(self._open, member))

    def _open(self, member: Any) -> IO[bytes]:
        if isinstance(self._archive, zipfile.ZipFile):
            return self._archive.open(member)
        stream = None if member.issym() else self._archive.extractfile(member)
        if stream is None:
            raise StructureError("this member is a link or a device. Archive the file itself.")
        return stream

    def reading_order(self, names: Sequence[str | None]) -> Sequence[int]:
        if isinstance(self._archive, zipfile.ZipFile):
            return range(len(names))
        # Each step back in a compressed tar file unpacks it again from its start.
        offsets = [self._members[name].offset if name else -1 for name in names]
        return sorted(range(len(names)), key=offsets.__getitem__)

    def paths(self) -> Iterator[str]:
        yield self._path


# Objects come with their positions in the source.
Part = FileSet | StoredStructures | Iterator[tuple[int, Any]]


def list_parts(source: Any, resources: ExitStack) -> Iterable[Part]:
    """Return the parts of `source`: a list if it has only paths, and else an iterator that reads it."""
    items = _as_items(source)
    parts = _parts_of_items(items, resources, is_path(source))
    return list(parts) if isinstance(items, list | tuple) and all(map(is_path, items)) else parts


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def names_a_store(source: Any) -> bool:
    return is_path(source) and is_store(Path(expand_path(source)))


def expand_path(path: Any) -> str:
    if path == "":
        raise MissingSourceError('The path is empty. Pass "." for the current folder.')
    return os.path.expanduser(Path(path))  # noqa: PTH111 - Path.expanduser refuses a file named ~old.cif


def _as_items(source: Any) -> Iterable[Any]:
    if is_dataframe(source):
        if source.ndim == 1 and all(is_path(item) and not is_cif(item) for item in source):
            return list(source)
        rows = enumerate(split_dataframe(source))
        return (Entry(parse, str(row), prefers_own_id=True) for row, parse in rows)
    is_one_pair = _has_target(source) and not is_path(source[1])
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


def _parts_of_items(items: Iterable[Any], resources: ExitStack, is_lone_path: bool) -> Iterator[Part]:
    for are_paths, run in groupby(enumerate(items), lambda item: is_path(item[1])):
        if are_paths:
            paths = (expand_path(path) for _, path in run)
            yield from _parts_of_paths(paths, Listing.NAMED, resources, is_lone_path)
        else:
            yield run


def _parts_of_paths(
    paths: Iterable[str], listing: Listing, resources: ExitStack, is_lone_path: bool
) -> Iterator[Part]:
    """Yield a `FileSet` for each run of plain files, and the parts of folders, archives and globs."""
    is_file = partial(_is_plain_file, must_exist=is_lone_path)
    for are_files, run in groupby(paths, is_file):
        if are_files:
            yield _from_paths(list(run), listing)
            continue
        for path in run:
            if Path(path).is_dir():
                yield open_store(path) if is_store(Path(path)) else _from_folder(path)
            elif Path(path).is_file():
                yield Archive(path, resources)
            else:
                # Files come first and together, so that a table among them sees them all.
                matches = sorted(_glob(path), key=is_file, reverse=True)
                yield from _parts_of_paths(matches, Listing.GLOB, resources, is_lone_path)


def _is_plain_file(path: str, must_exist: bool) -> bool:
    if Path(path).exists():
        return not Path(path).is_dir() and not is_archive(path)
    # One missing file of many is an entry, which `errors="skip"` can leave out.
    return not must_exist and not glob.has_magic(path)


def _glob(pattern: str) -> list[str]:
    matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 - Path.glob takes no absolute pattern
    if "**" in pattern:  # At the end, it matches folders as well as the files in them.
        matches = [match for match in matches if not Path(match).is_dir()]
    if not matches:
        raise MissingSourceError(
            f"{pattern!r} is no file, folder or store, and matches none. Check the path."
        )
    return matches


def is_archive(path: str) -> bool:
    return path.lower().endswith(_ARCHIVE_SUFFIXES)


def _from_folder(root: str) -> FileSet:
    """List a folder and its subfolders, without hidden files, stores and the results of a training."""

    def walk(prefix: str, above: frozenset[Path]) -> Iterator[str]:
        folder = Path(root, prefix).resolve()
        if folder in above or (prefix and is_store(folder)):
            return
        with os.scandir(folder) as found:
            entries = {entry.name: entry for entry in found if not _is_hidden(entry.name)}
        results = written_by_a_run(folder.name, entries)
        for name, entry in entries.items():
            if entry.is_dir():
                yield from walk(f"{prefix}{name}/", above | {folder})
            elif name not in results and (entry.is_file() or not Path(entry).exists()):
                yield prefix + name

    try:
        return FileSet(root, sorted(walk("", frozenset())))
    except OSError as error:
        raise_if_of_machine(error)
        raise StructureError(f"{root}: {error}. Make it readable, or move it away.") from error


def _from_paths(paths: Sequence[str], listing: Listing) -> FileSet:
    """Name each file from the deepest folder that holds them all, and keep their order."""
    if len({Path(path).is_absolute() for path in paths}) > 1:
        paths = [str(Path(path).absolute()) for path in paths]
    prefix = common_folder(paths)
    root = prefix.rstrip("/") or prefix or "."
    return FileSet(root, [path.removeprefix(prefix) for path in paths], listing)


def common_folder(names: Sequence[str]) -> str:
    """Return the folders with which all `names` begin, with their last slash."""
    start = os.path.commonprefix(list(names))  # noqa: RUF071 - it is cut back to whole folders
    return start[: start.rfind("/") + 1]


def _is_hidden(name: str) -> bool:
    return any((part.startswith(".") and part != "..") or part == "__MACOSX" for part in name.split("/"))


def _has_target(item: Any) -> bool:
    """Tell `(structure, target)` from two items of a source, where a dict may be a structure or a record."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    first, second = (isinstance(member, Structures) or is_convertible(member) for member in item)
    return first and not (second or isinstance(item[1], dict) or _has_target(item[1]))


def object_entries(items: Iterable[tuple[int, Any]]) -> Iterator[Entry]:
    """Yield entries for numbered items, converting each before the next is asked for."""
    for is_record, run in groupby(items, lambda item: isinstance(item[1], dict)):
        to_entries = _record_entries if is_record else _other_entries
        yield from to_entries(run)


def _record_entries(items: Iterator[tuple[int, Any]]) -> Iterator[Entry]:
    start, first = next(items)
    records = chain([first], (record for _, record in items))
    for position, parse in enumerate(split_records(map(RawRecord, records), may_change=True), start):
        yield Entry(parse, str(position), prefers_own_id=True)


def _other_entries(items: Iterator[tuple[int, Any]]) -> Iterator[Entry]:
    for position, item in items:
        structure = item[0] if _has_target(item) else item
        if isinstance(item, Entry):  # A row of a DataFrame.
            yield item
        elif isinstance(structure, Structures):
            yield from stored_entries(item if item is structure else with_target(*item), is_final=False)
        elif is_convertible(structure):
            yield Entry(parse_now(_convert, item), str(position), prefers_own_id=True)
        else:
            raise TypeError(
                f"Item {position} is a {type(item).__name__}. `load` takes paths, structures of ASE, "
                "pymatgen or JARVIS, dicts that hold one, and pairs of a structure and its target."
            )


def _convert(item: Any) -> Frame:
    """Return a copy of an object, or of a pair of an object and its target."""
    if not _has_target(item):
        with as_structure_error():
            return to_frame(item).copy()
    structure, target = item
    frame, values = _convert(structure), as_numeric(target)
    if values is None:
        raise StructureError(f"it has the target {target!r}. Give a number or an array of them.")
    frame.properties[TARGET] = values.copy()
    return frame


def stored_entries(structures: Structures, is_final: bool) -> Iterator[Entry]:
    """Yield an entry for each of `structures`."""
    block = to_block(structures)
    block.verify_origins()
    for frame in block.frames():
        size = _BYTES_PER_ATOM * len(frame.numbers)
        yield Entry(parse_now(frame.copy), str(frame.id), size=size, is_final=is_final)
