"""The unit of reading: a file, or one structure, with the id and the labels that await it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from lazygraph.common.printable import printable
from lazygraph.convert.frames import Columns, Frame
from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import LeftOutError, NoStructureError, Parse, Parsed
from lazygraph.io.options import Options
from lazygraph.report import Remark, Report


class Naming(Enum):
    GIVEN = auto()  # The entry's id stands.
    FILE = auto()  # It stands for a file's only structure. Each of several goes by its own, if it has one.
    OWN = auto()  # The structure's own id comes first.


@dataclass(slots=True)
class Entry:
    content: File | Parse
    id: str
    naming: Naming
    location: str = ""
    rank: int = 0  # The result is sorted by it, and entries of equal rank stay in order.
    labels: Columns = field(default_factory=dict)
    size: int = 0  # In bytes, roughly.
    is_optional: bool = False  # Whether it was merely found, and may turn out to be no structure.
    is_final: bool = False  # Whether it comes from a store, and stays as it is.
    tags: dict[str, str] = field(default_factory=dict)
    per_atom: tuple[str, ...] = ()  # The totals among `labels` that their table states per atom.
    is_broken: bool = False  # Whether it stands for a file that could not be read to its end.

    def failing(self, error: StructureError) -> Entry:
        # A new error has no traceback, which would keep all that was read.
        fresh = Parsed(type(error)(str(error)))
        return Entry(
            fresh, self.id, Naming.GIVEN, self.location, is_optional=self.is_optional, is_broken=True
        )

    def parse(self) -> Frame:
        assert not isinstance(self.content, File), "A file is cut into its structures first."
        frame = self.content()
        if self.naming is Naming.OWN and frame.id:
            self.id = frame.id
        frame.id = self.id
        return frame

    def leave_out(self, error: StructureError, options: Options, report: Report) -> None:
        if self.is_optional and isinstance(error, NoStructureError):
            report.ignored.append(self.id)
            return
        name = getattr(error, "structure_id", self.id) if self.naming is Naming.OWN else self.id
        is_redundant = not name or f"/{self.location}".endswith(f"/{name}")
        place = self.location if is_redundant else f"{name} ({self.location})"
        reason = f"{printable(place if self.location else f'Structure {name}')}: {error}"
        if isinstance(error, LeftOutError):
            report.skipped.append(Remark(name, reason))
        else:
            options.skip_or_raise(Remark(name, reason), report, error)
