"""Writing a file whole or not at all, and telling a failure of the machine from a broken file."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

# With these, the system objects to one path, or to an offset that a damaged file gave.
_OF_THE_FILE = (
    errno.EACCES,
    errno.EILSEQ,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.ENXIO,
    errno.EOVERFLOW,
    errno.EPERM,
    errno.ESPIPE,
)
# SQLite, which holds ASE's databases, gives no errno.
_SQLITE_FAILURES = ("disk I/O error", "database or disk is full", "database is locked")


def partial_of(path: Path) -> Path:
    """Return the path at which a file grows until it is whole."""
    return path.with_name(f"{path.name}.partial")


@contextmanager
def replacing(path: Path, mode: str = "w", partial: Path | None = None) -> Iterator[IO[Any]]:
    """Yield a file that takes the place of `path` if the block ends well, and is left beside it if not.

    It grows at `partial_of(path)`. Writers that may run at the same time each pass their own `partial`.
    """
    partial = partial or partial_of(path)
    text: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    with partial.open(mode, **text) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def raise_if_of_machine(error: BaseException, earlier: BaseException | None = None) -> None:
    """Raise the cause of `error` if the machine is at fault, and not the file that was being read.

    That is a lack of memory, disk space, open files, a device or a library.
    `earlier` is an error that the caller was already handling, and that is no cause of this one.
    """
    if isinstance(error, ImportError):
        raise error
    seen = [earlier]
    cause: BaseException | None = error
    # Libraries wrap what they catch in errors of their own.
    while cause is not None and cause not in seen:
        if _is_of_machine(cause):
            raise cause
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__


def _is_of_machine(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in errno.errorcode and error.errno not in _OF_THE_FILE
    if type(error).__module__ == "sqlite3":
        return str(error) in _SQLITE_FAILURES
    return isinstance(error, MemoryError)
