"""From files to frames: a module for each family of formats, and what they share.

A reader cuts a file into its structures and yields for each a picklable call that parses it. So one
process can stream a large file while others parse it, and a bad structure need not condemn its file.
Readers are imported at first use, since they need ASE, gemmi or SciPy.
"""

import io
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import cache, partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lazygraph.errors import StructureError, needs_extra
from lazygraph.io.formats.parsing import File, LimitError, Parse, as_structure_error, split_compression
from lazygraph.structures.cells import BOX_LENGTH
from lazygraph.structures.frames import Frame
from lazygraph.structures.objects import from_jarvis_dict

# The module and the function that split each format. ASE reads any other.
_READERS = {
    "cif": ("cif", "split"),
    "poscar": ("vasp", "split_poscar"),
    "xyz": ("xyz", "split"),
    "pdb": ("pdb", "split"),
    "sdf": ("sdf", "split"),
    "json": ("json", "split"),
    "parquet": ("tabular", "split_parquet"),
    "aselmdb": ("ase", "split_aselmdb"),
    "gromacs": ("pdb", "split_gro"),
    "lammps-data": ("lammps", "split_data"),
    "lammps-dump-text": ("lammps", "split_dump"),
    "vasp-out": ("vasp", "split_outcar"),
    "vasp-xdatcar": ("vasp", "split_xdatcar"),
    "vasp-xml": ("vasp", "split_vasprun"),
    "extxyz": ("xyz", "split"),
}
# These may number their atom types, and take `load`'s `elements`.
_WITH_ATOM_TYPES = ("xyz", "extxyz", "lammps-data", "lammps-dump-text")
# ASE claims many more extensions, such as .md, .log and .in, which in a folder are seldom structures.
_EXTENSIONS = {
    **dict.fromkeys(("cif", "mcif", "mmcif"), "cif"),
    **dict.fromkeys(("poscar", "contcar", "vasp"), "poscar"),
    **dict.fromkeys(("xyz", "extxyz"), "xyz"),
    **dict.fromkeys(("pdb", "ent"), "pdb"),
    **dict.fromkeys(("sdf", "sd", "mol"), "sdf"),
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **{name: name for name in ("aselmdb", "traj", "db", "xsf", "gen")},
    "cell": "castep-cell",
    "gro": "gromacs",
    "pwi": "espresso-in",
    "pwo": "espresso-out",
}
# Records repeat their keys, and often their values.
_PACKING_RATIO = 32
_NEVER_POSCAR = ("csv", "tsv", "png", "jpg", "pdf", "md", "py", "sh", "log", "zip", "tar", "vesta")
# For each format that ALIGNN reads, the options that it gives JARVIS's `Atoms.from_<format>`.
_JARVIS_OPTIONS: dict[str, dict[str, Any]] = {
    "poscar": {},
    "cif": {},
    "xyz": {"box_size": BOX_LENGTH},
    "pdb": {"max_lat": BOX_LENGTH},
}


def format_of(name: str) -> str | None:
    """Return the format that a file's name implies."""
    base = split_compression(name)[0].rpartition("/")[2].lower()
    extension = base.rpartition(".")[2] if "." in base else ""
    if extension in _EXTENSIONS:
        return None if base == "thumbs.db" else _EXTENSIONS[extension]
    is_poscar = ("poscar" in base or "contcar" in base) and extension not in _NEVER_POSCAR
    return "poscar" if is_poscar else None


def is_spreadsheet(name: str) -> bool:
    return split_compression(name)[0].lower().endswith((".csv", ".tsv", ".xlsx"))


def strip_extension(name: str) -> str:
    """Return `name` without its structure format's extension. Other dots stay, as in Li0.5CoO2."""
    name = split_compression(name)[0]
    stem, dot, extension = name.rpartition(".")
    return stem if dot and extension.lower() in _EXTENSIONS else name


def resolve_format(format: str) -> str:
    """Return the usual name of a format that a user asks for, or raise `ValueError`."""
    name = str(format).lower().lstrip(".")
    if name in _EXTENSIONS:
        return _EXTENSIONS[name]
    from ase.io.formats import ioformats

    if name not in ioformats:
        raise ValueError(f"format={format!r} is unknown. Use one of {tuple(_READERS)}, or a format of ASE.")
    return name


def unpacked_size(file: File, format: str | None) -> int:
    """Estimate the bytes that a file holds. A packed file of records is far larger than it looks."""
    format = format or format_of(file.name)
    is_packed = format == "parquet" or (format == "json" and split_compression(file.name)[1])
    return file.size * _PACKING_RATIO if is_packed else file.size


def split_file(
    file: File, format: str | None, elements: Mapping[int, int] | None = None, reader: str = "lazygraph"
) -> Iterator[tuple[Parse, int]]:
    """Yield a call for each structure in `file`, at least one, and the bytes read since the last.

    `elements` gives the atomic number of each of LAMMPS's atom types. `reader` is that of `load`.
    """
    if format is None and is_spreadsheet(file.name):
        parses = _imported("tabular", "split_spreadsheet")(file)
    else:
        format = format or format_of(file.name)
        if format is None:
            format = "poscar" if reader == "alignn" else _imported("ase", "guess_format")(file)
        if reader == "alignn" and _suits_jarvis(file, format):
            yield partial(_parse_with_jarvis, file.read_text(), format), file.size
            return
        parses = _call_reader(file, format, elements or {})
    is_empty = True
    for parse in parses:
        is_empty = False
        yield parse, file.restart_count()
    if is_empty:
        raise StructureError(
            f"the file is empty, or holds no atoms when read as {format}. Write it again, or pass format=."
        )


def _call_reader(file: File, format: str, elements: Mapping[int, int]) -> Iterator[Parse]:
    if format not in _READERS:
        return _imported("ase", "split")(file, format)
    split = _imported(*_READERS[format])
    return split(file, elements) if format in _WITH_ATOM_TYPES else split(file)


def _imported(module: str, function: str) -> Callable[..., Any]:
    return getattr(import_module(f"{__name__}.{module}"), function)


def _suits_jarvis(file: File, format: str) -> bool:
    """Tell whether JARVIS would read the whole file. It drops the cell and later frames of extended XYZ.

    Our own reader tries the first structure, and raises if that is past a limit.
    """
    if format not in _JARVIS_OPTIONS:
        return False
    try:
        with as_structure_error():
            (parse, _), *others = islice(split_file(file, format), 2)
            has_cell = parse().cell.any()
    except LimitError:
        raise
    except StructureError:
        return format != "xyz"  # JARVIS may read it. Of a broken XYZ file it would read a part.
    return format != "xyz" or not (has_cell or others)


def _parse_with_jarvis(text: str, format: str) -> Frame:
    """Parse a file as ALIGNN does, which gives its cells."""
    with needs_extra("alignn"):
        from jarvis.core.atoms import Atoms
    parse = getattr(Atoms, f"from_{format}")
    # Where cif2cell is absent, JARVIS would start a shell for each CIF to find that out.
    options = {"use_cif2cell": _has_cif2cell()} if format == "cif" else _JARVIS_OPTIONS[format]
    # JARVIS reads only plain files on disk, and prints what it tries.
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        path = Path(folder) / f"structure.{format}"
        path.write_text(text)
        return from_jarvis_dict(parse(str(path), **options).to_dict())


@cache
def _has_cif2cell() -> bool:
    return shutil.which("cif2cell") is not None
