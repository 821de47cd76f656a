"""The options of `load` with which a model's structures are read, in training and ever after."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from lazygraph.errors import check_choice, needs_extra
from lazygraph.io import store
from lazygraph.io.formats.parsing import File
from lazygraph.io.load import load
from lazygraph.io.options import TOLERANCE, InUse, LabelChoice, Options
from lazygraph.io.selection import Selection, open_targets
from lazygraph.io.sources import Archive, FileSet, Part, is_path, list_parts, names_a_store
from lazygraph.labels import TARGET
from lazygraph.report import provenance_of
from lazygraph.structures import Structures
from lazygraph.structures.cells import with_periodic_axes

# With it, a look at a table refuses none of its labels.
_PREVIEWED = LabelChoice.of(InUse([TARGET]), missing="keep")


@dataclass(frozen=True)
class Reading:
    """How files become structures. ALIGNN's reader reduces CIFs in its own way, and never `primitive`."""

    reader: Literal["lazygraph", "alignn"]
    primitive: bool = False
    tolerance: float = TOLERANCE

    def __post_init__(self) -> None:
        check_choice("reader", self.reader, ("lazygraph", "alignn"))

    def to_record(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != TOLERANCE}

    def chosen(self, reader: str | None, primitive: bool | None) -> Reading:
        """Return this reading with what the user has set."""
        if (reader or self.reader) != "alignn":
            is_primitive = (self.primitive or self.reader == "alignn") if primitive is None else primitive
            return replace(self, reader=reader or self.reader, primitive=is_primitive)  # type: ignore[arg-type]
        if primitive is not None:
            raise ValueError(
                "ALIGNN's reader reduces CIFs and nothing else. To choose, pass --reader lazygraph."
            )
        if reader == "alignn":  # Only a reader that comes with the weights may do without JARVIS.
            with needs_extra("alignn"):
                import jarvis  # noqa: F401
        return Reading("alignn")

    def read(self, source: Any, **options: Any) -> Structures:
        """Call `load` with these options and the further `options`."""
        if self.reader == "alignn" and names_a_store(source):
            # Stores serve ALIGNN's own checkpoints too, although JARVIS has not parsed their files.
            structures = load(source, **options)
            if provenance_of(structures).reduced:
                warnings.warn(
                    f"The store {source} holds primitive cells, and ALIGNN's reader reduces only CIFs. For "
                    "ALIGNN's own results, pack it with --reader alignn.",
                    stacklevel=1,
                )
            return with_periodic_axes(structures)
        if self.reader == "alignn" and is_path(source) and find_spec("jarvis") is None:
            warnings.warn(
                "JARVIS is not installed, so lazygraph reads the files, and keeps their cells. The k-nearest "
                "graphs can then differ from ALIGNN's. To get its results, run `pip install jarvis-tools`.",
                stacklevel=1,
            )
            return with_periodic_axes(load(source, primitive=False, **options))
        return load(source, **asdict(self), **options)

    def with_its_axes(self, structures: Structures) -> Structures:
        return with_periodic_axes(structures) if self.reader == "alignn" else structures


def preview(source: str, targets: Path | None, format: str | None) -> Selection:
    """Return what `load` would select, with its table at hand but no structure read."""
    with ExitStack() as closing:
        return Selection(
            list_parts(source, closing), open_targets(targets, _PREVIEWED), Options(_PREVIEWED, format=format)
        )


def files_of(source: Any, format: str | None) -> Iterator[str]:
    """Yield the paths of the files that `load` would read."""
    with ExitStack() as closing:
        parts = list(list_parts(source, closing))
        on_disk: list[Part] = [part for part in parts if type(part) is FileSet]
        for entry in Selection(on_disk, None, Options(_PREVIEWED, format=format)).entries():
            if isinstance(entry.content, File) and entry.content.path:
                yield entry.content.path
        for part in parts:
            if isinstance(part, store.StoredStructures):
                yield from map(str, part._path.iterdir())
            elif isinstance(part, Archive):
                yield from part.paths()
            elif isinstance(part, FileSet):
                yield from (
                    f"{part.top}/{name}" for name in part.names if name.lower().startswith("id_prop.")
                )
