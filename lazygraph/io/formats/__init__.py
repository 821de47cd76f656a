"""From files to frames: a module for each family of formats, and what they share.

A reader cuts a file into its structures and yields for each a picklable call that parses it. So one
process can stream a large file while others parse it, and a bad structure need not condemn its file.
Readers are imported at first use, since they need ASE, gemmi or SciPy.
"""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File, split_compression
from lazygraph.io.formats.parsing import Parse

# The module and the function that split each format. ASE reads any other.
_READERS = {
    "cif": ("cif", "split"),
    "poscar": ("vasp", "split_poscar"),
    "xyz": ("xyz", "split"),
    "pdb": ("pdb", "split"),
    "sdf": ("sdf", "split"),
    "json": ("json", "split"),
    "parquet": ("parquet", "split"),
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
_PACKING = 32
_NEVER_POSCAR = ("csv", "tsv", "png", "jpg", "pdf", "md", "py", "sh", "log", "zip", "tar", "vesta")


def format_of(name: str) -> str | None:
    """Return the format that a file's name implies."""
    base = split_compression(name)[0].rpartition("/")[2].lower()
    extension = base.rpartition(".")[2] if "." in base else ""
    if extension in _EXTENSIONS:
        return None if base == "thumbs.db" else _EXTENSIONS[extension]
    is_poscar = ("poscar" in base or "contcar" in base) and extension not in _NEVER_POSCAR
    return "poscar" if is_poscar else None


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


def expansion_of(file: File, format: str | None) -> int:
    """Return how many times larger a packed file of records may be than it looks."""
    format = format or format_of(file.name)
    return _PACKING if format == "parquet" or (format == "json" and split_compression(file.name)[1]) else 1


def split_file(
    file: File, format: str | None, elements: Mapping[int, int] | None = None
) -> Iterator[tuple[Parse, int]]:
    """Yield a call for each structure in `file`, at least one, and the bytes read since the last.

    `elements` gives the atomic number of each of LAMMPS's atom types.
    """
    format = format or format_of(file.name) or _imported("ase", "guess_format")(file)
    if format in _WITH_ATOM_TYPES:
        parses = _imported(*_READERS[format])(file, elements or {})
    elif format in _READERS:
        parses = _imported(*_READERS[format])(file)
    else:
        parses = _imported("ase", "split")(file, format)
    parse = None
    for parse in parses:
        yield parse, file.restart_meter()
    if parse is None:
        raise StructureError(
            f"the file is empty, or holds no atoms when read as {format}. Write it again, or pass format=."
        )


def _imported(module: str, function: str) -> Any:
    return getattr(import_module(f"{__name__}.{module}"), function)
