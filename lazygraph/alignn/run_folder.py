"""The folder of a run: its files' names, writing each whole or not at all, and moving an old run aside."""

from __future__ import annotations

import glob
import io
import json
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

import torch

from lazygraph.alignn.config import RECORD_NAME
from lazygraph.common.files import replacing
from lazygraph.common.run_files import RUN_FILES
from lazygraph.errors import LazygraphError

BEST_WEIGHTS, CURRENT_WEIGHTS, LAST_WEIGHTS = "best_model.pt", "current_model.pt", "last_model.pt"
STATE, SET_RECORD, FOLDS_RECORD = "current_state.pt", "sets.npz", "folds.json"
METRICS, PREDICTIONS = "metrics.json", "predictions.csv"
SETS = ("train", "val", "test")
# A file of weights is a zip, of which torch reads only what it wrote.
RECORD_IN_WEIGHTS = f"archive/{RECORD_NAME}"
_LOCK = ".lazygraph.lock"
_OF_OLDER_ALIGNN = "checkpoint_[0-9]*.pt"


def fold_folder(folder: Path, fold: int) -> Path:
    return folder / f"fold_{fold}"


def read_folds(folder: Path) -> dict[str, Any] | None:
    """Return what a cross-validation says of itself, or None if `folder` holds none."""
    path = folder / FOLDS_RECORD
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        return {"folds": int(record["folds"]), "restart_model_path": record["restart_model_path"]}
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise LazygraphError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


def members_of(path: Path) -> list[Path]:
    """Return the runs that `path` stands for: each of its folds, or else itself."""
    record = read_folds(path)
    if record is None:
        return [path]
    members = []
    for fold in range(max(record["folds"], 1)):
        members.append(fold_folder(path, fold))
        if not (members[-1] / METRICS).exists():
            raise LazygraphError(
                f"{members[-1]} has not finished. Repeat its training with --resume, or name another fold."
            )
    return members


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other runs out of it. The lock ends with the process, however that ends."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            with suppress(NotImplementedError):  # Some clusters' file systems have no locks.
                stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout:
            raise LazygraphError(
                f"Another run is training in {folder}. Wait for it, or pass another --output_dir."
            ) from None
        yield


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Say which file could not be written, as the error of a full disk does not."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise LazygraphError(
            f"{path} cannot be written ({error.strerror or error}). Make room, or check the folder's "
            "permissions. Then repeat the command, with --resume if it is a training."
        ) from error


@contextmanager
def writing(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Yield a file that is written whole or not at all, and is named if that fails."""
    with naming_failures(path), replacing(path, mode) as file:
        yield file


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    with writing(path) as file:
        file.write(json.dumps(content, indent=indent))
        if indent:
            file.write("\n")


def write_tensors(path: Path, content: Any) -> None:
    """Save weights or a state, with a copy of the run's record, so that the two cannot be parted."""
    # Writing to a file itself, torch would hide a full disk behind an error of its own.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr(zipfile.ZipInfo(RECORD_IN_WEIGHTS), path.with_name(RECORD_NAME).read_bytes())
    with writing(path, "wb") as file:
        file.write(buffer.getbuffer())


def move_aside(folder: Path, named: Sequence[Path], with_folds: bool) -> Path | None:
    """Move all that a run wrote in `folder`, or would overwrite, to a new folder in it, and return that.

    The `named` files are copied, so that the command that names them can run again.
    """
    patterns = list(RUN_FILES)
    if (folder / "history_val.json").exists():
        patterns.append(_OF_OLDER_ALIGNN)
    # Unlike Path.glob, this one finds a broken link in every release of Python.
    names = (name for pattern in patterns for name in glob.glob(pattern, root_dir=folder))  # noqa: PTH207
    old = [folder / name for name in names if not (folder / name).is_dir()]
    if with_folds:
        old = [record.parent for record in folder.glob(f"fold_[0-9]*/{RECORD_NAME}")] + old
    if not old:
        return None
    candidates = (folder / f"old_run_{number}" for number in count(1))
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir()
    for path in old:
        if not any(each.resolve().is_relative_to(path.resolve()) for each in named):
            path.rename(aside / path.name)
        elif path.is_dir():
            shutil.copytree(path, aside / path.name)
            (path / STATE).unlink(missing_ok=True)
        else:
            shutil.copy2(path, aside)
    return aside
