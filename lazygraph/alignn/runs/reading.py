"""Reading files the way that a model was trained on: by `load`, or as ALIGNN does."""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch

from lazygraph.alignn._imports import import_extra
from lazygraph.alignn.records import Record
from lazygraph.common.arguments import check_choice
from lazygraph.convert.frames import TARGET, Frame
from lazygraph.convert.toolkits import from_jarvis_dict
from lazygraph.errors import StructureError
from lazygraph.io import store
from lazygraph.io.formats import format_of
from lazygraph.io.formats.files import File
from lazygraph.io.labels.choice import InUse, LabelChoice
from lazygraph.io.loading import assemble, load
from lazygraph.io.options import Options
from lazygraph.io.sources.entries import Entry
from lazygraph.io.sources.selection import RECORD_FILES
from lazygraph.io.sources.source import Source, is_path
from lazygraph.io.store.columns import BlockWriter
from lazygraph.structures import Structures
from lazygraph.structures.cells import BOX_LENGTH, complete_cells

# For each format that ALIGNN reads, the options that it gives JARVIS's `Atoms.from_<format>`.
_JARVIS_OPTIONS: dict[str, dict[str, float]] = {
    "poscar": {},
    "cif": {},
    "xyz": {"box_size": BOX_LENGTH},
    "pdb": {"max_lat": BOX_LENGTH},
}


@dataclass(frozen=True)
class Reading:
    """How files become structures. ALIGNN's reader reduces CIFs in its own way, and never `primitive`."""

    reader: Literal["lazygraph", "alignn"]
    primitive: bool = False
    tolerance: float = Options.tolerance

    def __post_init__(self) -> None:
        check_choice("reader", self.reader, ("lazygraph", "alignn"))

    def to_record(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != Options.tolerance}

    def chosen(self, reader: str | None, primitive: bool | None) -> Reading:
        """Return this reading with what the user has set."""
        if (reader or self.reader) != "alignn":
            is_primitive = (self.primitive or self.reader == "alignn") if primitive is None else primitive
            return replace(self, reader=reader or self.reader, primitive=is_primitive)  # type: ignore[arg-type]
        if primitive is not None:
            raise ValueError(
                "ALIGNN's reader reduces CIFs and nothing else. To choose, pass --reader lazygraph."
            )
        return Reading("alignn")

    def read(self, source: Any, **options: Any) -> Structures:
        """The `options` are `load`'s. No label is scaled with its cell, unless they say so."""
        reducing: dict[str, Any] = {"primitive": self.primitive, "tolerance": self.tolerance, "extensive": ()}
        if is_store(source):
            if (packed := reading_of_store(source)) and self.primitive and not packed.primitive:
                source = [load(source)]  # As a store, they would stay as they are.
            elif packed and packed.primitive and not self.primitive and load(source).report.reduced:
                warnings.warn(
                    f"The store {source} holds primitive cells, but this run takes cells as they are given. "
                    "Pack it with --no-primitive.",
                    stacklevel=1,
                )
        elif self.reader == "alignn":
            return self.with_its_axes(_read_with_jarvis(source, **options))
        return self.with_its_axes(load(source, **reducing | options))

    def with_its_axes(self, structures: Structures) -> Structures:
        """To ALIGNN every axis is periodic, and a molecule sits in a large box."""
        if self.reader != "alignn" or structures.pbc.all():
            return structures
        is_periodic = structures.pbc.any(1).view(-1, 1, 1)
        without_boxes = structures.replace(cell=torch.where(is_periodic, structures.cell, 0))
        return structures.replace(cell=complete_cells(without_boxes), pbc=torch.ones_like(structures.pbc))


def is_store(source: Any) -> bool:
    return is_path(source) and store.is_store(Path(os.path.expanduser(source)))  # noqa: PTH111


def reading_of_store(source: Any) -> Reading | None:
    if (packed := store.open_store(source)._reading) is not None:
        return Reading("lazygraph", **packed)
    warnings.warn(
        f"The store {source} does not say whether its cells were reduced, so it is taken to have been packed "
        "as this run reads. Pack it again to be sure.",
        stacklevel=1,
    )
    return None


@contextlib.contextmanager
def listing(source: str, targets: Path | None = None, format: str | None = None) -> Iterator[Source]:
    """Yield the source with its files listed and its table at hand, but no structure read."""
    choice = LabelChoice.of(InUse([TARGET]), missing="nan")
    with contextlib.ExitStack() as closing:
        yield Source(source, targets, Options(format=format, choice=choice), closing)


def _read_with_jarvis(
    source: Any,
    targets: Any = None,
    labels: Any = None,
    units: Any = None,
    missing: str = "raise",
    workers: int | None = None,
    executor: Any = None,
    **options: Any,
) -> Structures:
    if options.get("disorder") == "mix":
        raise StructureError("ALIGNN's reader cannot keep mixed sites. Pass --reader lazygraph.")
    if "store" in options:
        raise ValueError("ALIGNN's reader cannot write a store. Leave it out, and save the structures.")
    checked = Options(primitive=False, choice=LabelChoice.of(labels, units, missing), **options)
    with contextlib.ExitStack() as closing:
        parts = _JarvisSource(source, targets, checked, closing)
        assembly = assemble(parts, checked, BlockWriter(), workers, executor)
        structures = assembly.to_structures()
    assembly.warn()
    return structures


def read_records(source: Path) -> list[Record] | None:
    """Return the records of an ALIGNN folder or of its file of them, or None if there are none."""
    paths = [source] if source.name in RECORD_FILES else [source / name for name in RECORD_FILES]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        return None
    try:
        with zipfile.ZipFile(path) if path.suffix == ".zip" else contextlib.nullcontext() as archive:
            records = json.loads(archive.read("id_prop.json") if archive else path.read_bytes())
    except (KeyError, ValueError, zipfile.BadZipFile) as error:
        raise StructureError(f"{path} cannot be read ({error}). Check that it is whole.") from error
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise StructureError(
            f"{path} is no list of records. Make it one, or read it with --reader lazygraph."
        )
    return records


class _JarvisSource(Source):
    """Finds files and labels as `load` does, and has JARVIS parse the files that ALIGNN can read."""

    def reading(self) -> None:
        """No options of `load` stand for JARVIS's reduction."""

    def entries(self) -> Iterator[Entry]:
        for entry in super().entries():
            if isinstance(file := entry.content, File):
                format = self._options.format or format_of(file.name) or "poscar"
                if format in _JARVIS_OPTIONS and (format != "xyz" or _is_one_molecule(file)):
                    entry.content = partial(_parse, file, format)
            yield entry


def _is_one_molecule(file: File) -> bool:
    """JARVIS would drop the cell and the later frames of an extended XYZ file."""
    try:
        with file.text() as lines:
            size, comment = int(next(lines)), next(lines)
            following = next(islice(lines, size, None), "")
    except (OSError, EOFError, StopIteration, ValueError):
        return False  # `load` says what is wrong with it.
    return "lattice=" not in comment.lower() and not following.strip().isdigit()


def _parse(file: File, format: str) -> Frame:
    parse = getattr(import_extra("jarvis.core.atoms").Atoms, f"from_{format}")
    # Where cif2cell is absent, JARVIS would start a shell for each CIF to find that out.
    options = _JARVIS_OPTIONS[format] | ({"use_cif2cell": _has_cif2cell()} if format == "cif" else {})
    # JARVIS reads only plain files on disk, and prints what it tries.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = Path(folder) / f"structure.{format}"
        path.write_text(file.read_text())
        return from_jarvis_dict(parse(str(path), **options).to_dict())


@cache
def _has_cif2cell() -> bool:
    return shutil.which("cif2cell") is not None
