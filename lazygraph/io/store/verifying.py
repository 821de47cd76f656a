"""Reading every byte of a store against its checksums, which opening one does not do."""

from dataclasses import dataclass, field
from pathlib import Path

from lazygraph.common.files import raise_if_of_machine
from lazygraph.errors import StoreError
from lazygraph.io.store.manifest import MANIFEST_FILE, checksum, damaged, read_manifest


def verify(path: Path) -> None:
    """Read the whole store, and raise `StoreError` unless each of its files has its checksum."""
    manifest = read_manifest(path)
    for name, entry in manifest.arrays.items():
        try:
            with (path / f"{name}.npy").open("rb") as file:
                found = checksum(file)
        except OSError as error:
            raise_if_of_machine(error)
            raise damaged(path, f"{name}.npy cannot be read ({error})") from error
        if found != entry.sha256:
            raise damaged(path, f"{name}.npy does not match its checksum")
    if manifest.sha256 not in (None, manifest.digest):
        raise damaged(path, f"{MANIFEST_FILE} does not match its checksum")


@dataclass(unsafe_hash=True)
class Origin:
    """Verifies the store that structures were opened from, once for all of their slices.

    Pickles of those slices name this class, so it may not be renamed.
    """

    path: str
    digest: str
    is_verified: bool = field(default=False, compare=False)

    def __call__(self) -> None:
        if not self.is_verified and self._is_in_place():
            try:
                verify(Path(self.path))
            except StoreError:
                if self._is_in_place():
                    raise
        self.is_verified = True

    def _is_in_place(self) -> bool:
        """Tell whether the store is still there. If not, there is nothing left to compare with."""
        try:
            return read_manifest(Path(self.path)).digest == self.digest
        except StoreError:
            return False
