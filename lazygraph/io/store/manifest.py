"""The manifest: what a store holds, and how to tell that it is whole."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from lazygraph.common.files import raise_if_of_machine
from lazygraph.errors import StoreError
from lazygraph.report import Provenance
from lazygraph.structures.elements import MAIN_OCCUPANT

MANIFEST_FILE = "manifest.json"
FORMAT = "lazygraph-store"
VERSION = 2

_ARRAY_NAME = re.compile(r"[a-z0-9_]+")
_MAX_BYTES = 2**24


@dataclass(frozen=True)
class ArrayEntry:
    dtype: str
    shape: list[int]
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    structures: int
    atoms: int
    source: str | None  # The fingerprint of the files and options that it was packed from.
    properties: dict[str, str]  # Property -> array. Users' names never become file names.
    atom_properties: dict[str, str]
    arrays: dict[str, ArrayEntry]
    tags: dict[str, str]  # Tag -> the array of its text. That of its offsets has "_ptr" added.
    warnings: list[str]  # What packing said. Reuse repeats it without decoding the report, which may be huge.
    sha256: str | None = None  # The `digest` when it was written. Older stores lack it.
    reading: dict[str, Any] | None = None  # The fields of a `Provenance`. Older stores have fewer, or none.

    @property
    def version(self) -> int:
        """The oldest version that can hold this store, so that older releases open what they can."""
        return 2 if self.tags or MAIN_OCCUPANT in self.atom_properties else 1

    def to_json(self) -> str:
        later = {"warnings": self.warnings, "reading": self.reading, "sha256": self.sha256 or self.digest}
        content = {"format": FORMAT, "version": self.version, **self._content(), **later}
        return json.dumps(content, indent=1) + "\n"

    @cached_property
    def digest(self) -> str:
        """A checksum of the whole content. A store packed again from the same data has the same."""
        return hashlib.sha256(json.dumps(self._content() | {"source": None}).encode()).hexdigest()

    def _content(self) -> dict[str, Any]:
        """Return what the digest covers. Pickles hold digests, so that of an old store must not change."""
        left_out = {"warnings", "reading", "sha256"}
        if not self.tags:
            left_out.add("tags")
        return {key: value for key, value in asdict(self).items() if key not in left_out}


def is_store(path: Path) -> bool:
    """Tell a store, even a damaged one, from a folder of structure files."""
    if _unchecked_manifest(path):
        return True
    return (path / "ptr.npy").is_file() and (path / "ids_ptr.npy").is_file()


def is_newer(path: Path) -> bool:
    version = _unchecked_manifest(path).get("version")
    return isinstance(version, int) and version > VERSION


def _unchecked_manifest(path: Path) -> dict[str, Any]:
    """Return the manifest unchecked, or nothing if it is not a store's."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        data = _read_json(path)
        if data["format"] == FORMAT:
            return data
    return {}


def read_manifest(path: Path) -> Manifest:
    try:
        data = _read_json(path)
        if data["format"] != FORMAT or type(data["version"]) is not int or data["version"] < 1:
            raise ValueError(f"it declares format {data['format']!r}, version {data['version']!r}")
        if data["version"] > VERSION:
            raise StoreError(
                f"{path} is a store of version {data['version']}, and this lazygraph reads up to {VERSION}. "
                "Upgrade lazygraph, or pack the store again elsewhere."
            )
        # Keys that a later release adds within this version are passed over.
        arrays = {
            name: ArrayEntry(entry["dtype"], list(entry["shape"]), entry["bytes"], entry["sha256"])
            for name, entry in data["arrays"].items()
        }
        if not all(map(_ARRAY_NAME.fullmatch, arrays)):
            raise ValueError("an array's name is not plain")
        reading = data.get("reading")
        return Manifest(
            structures=data["structures"],
            atoms=data["atoms"],
            source=data["source"],
            properties={**data["properties"]},
            atom_properties={**data["atom_properties"]},
            arrays=arrays,
            tags={**data.get("tags", {})},
            warnings=list(map(str, data.get("warnings", ()))),
            sha256=data.get("sha256"),
            reading=reading and {name: reading[name] for name in Provenance._fields if name in reading},
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise_if_of_machine(error)
        raise damaged(path, f"{MANIFEST_FILE} cannot be read ({type(error).__name__}: {error})") from error


def damaged(path: Path, cause: str) -> StoreError:
    return StoreError(
        f"The store {path} is damaged: {cause}. Copy the store again, or pack it anew from its sources."
    )


def checksum(file: IO[bytes]) -> str:
    file.seek(0)
    digest = hashlib.sha256()
    while piece := file.read(2**20):
        digest.update(piece)
    return digest.hexdigest()


def _read_json(path: Path) -> Any:
    with (path / MANIFEST_FILE).open("rb") as file:
        return json.loads(file.read(_MAX_BYTES))
