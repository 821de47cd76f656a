"""ALIGNN's reader: JARVIS parses POSCAR, CIF, XYZ and PDB files, which gives ALIGNN's cells."""

import io
import shutil
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import cache, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lazygraph.errors import StructureError, needs_extra
from lazygraph.io import formats
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import LimitError, Parse, as_structure_error
from lazygraph.structures.cells import BOX_LENGTH
from lazygraph.structures.frames import Frame
from lazygraph.structures.objects import from_jarvis_dict

# For each format that ALIGNN reads, the options that it gives JARVIS's `Atoms.from_<format>`.
_OPTIONS: dict[str, dict[str, Any]] = {
    "poscar": {},
    "cif": {},
    "xyz": {"box_size": BOX_LENGTH},
    "pdb": {"max_lat": BOX_LENGTH},
}


def split_file(
    file: File, format: str | None, elements: dict[int, int] | None
) -> Iterator[tuple[Parse, int]]:
    """Yield a call for each structure in `file`, as `formats.split_file` does."""
    format = format or formats.format_of(file.name) or "poscar"
    if format in _OPTIONS and _suits_jarvis(file, format):
        yield partial(_parse, file.read_text(), format), file.size
    else:
        yield from formats.split_file(file, format, elements)


def _suits_jarvis(file: File, format: str) -> bool:
    """Read the file's first structure with our own reader, which raises if it is past a limit.

    JARVIS would drop the cell and the later frames of an extended XYZ file.
    """
    try:
        with as_structure_error():
            (parse, _), *others = islice(formats.split_file(file, format), 2)
            has_cell = parse().cell.any()
    except LimitError:
        raise
    except StructureError:
        return format != "xyz"  # JARVIS may read it. Of a broken XYZ file it would read a part.
    return format != "xyz" or not (has_cell or others)


def _parse(text: str, format: str) -> Frame:
    with needs_extra("alignn"):
        from jarvis.core.atoms import Atoms
    parse = getattr(Atoms, f"from_{format}")
    # Where cif2cell is absent, JARVIS would start a shell for each CIF to find that out.
    options = {"use_cif2cell": _has_cif2cell()} if format == "cif" else _OPTIONS[format]
    # JARVIS reads only plain files on disk, and prints what it tries.
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        path = Path(folder) / f"structure.{format}"
        path.write_text(text)
        return from_jarvis_dict(parse(str(path), **options).to_dict())


@cache
def _has_cif2cell() -> bool:
    return shutil.which("cif2cell") is not None
