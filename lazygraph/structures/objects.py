"""Frames from the objects of ASE, pymatgen and JARVIS, which are recognized without importing those."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from datetime import date
from functools import cache
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.labels import ATOM_LABELS, as_tensor, as_voigt
from lazygraph.report import LabelFault
from lazygraph.structures.elements import (
    FULL_SHARE,
    NUMBERS,
    atomic_numbers,
    describe_shares,
    occupant_columns,
)
from lazygraph.structures.frames import NO_CELL, NOT_PERIODIC, PERIODIC, Columns, Floats, Frame, numeric_items

if TYPE_CHECKING:
    import ase

_STRUCTURE_RESULTS = ("energy", "free_energy", "stress", "dipole", "magmom")

ID_KEYS = ("id", "jid", "material_id")
# Fractional oxidation states may not add up to exactly 0.
_CHARGE_ROUNDING = 1e-6
_TEXTS = (str, date)
# The dicts that hold labels. Others, such as ASE's adsorbate_info, say how an object was made.
_LABEL_DICTS = ("data", "key_value_pairs", "labels", "output", "outputs", "properties", "results")
# Nested data does not say what belongs to the atoms.
PER_ATOM_DATA = ("forces", "charges", "magmoms")
# Per-atom entries that say how a file was written, not what the atoms are.
_ASE_BOOKKEEPING = ("numbers", "positions", "spacegroup_kinds")
_PYMATGEN_BOOKKEEPING = ("selective_dynamics",)
_PLAIN_SPECIES = {symbol: [{"element": symbol, "occu": 1}] for symbol in NUMBERS if symbol != "X"}
# JARVIS multiplies fractional coordinates by a lattice rounded to this many decimals.
JARVIS_DECIMALS = 5
_STALE = (
    "its atoms or cell have changed since its {!r} was calculated. Calculate it again, or set calc to None."
)


def ordered_frame(converter: Callable[[Any], Frame], item: Any, position: int) -> Frame:
    """Convert an object that must have no mixed sites. If it has no id, its `position` becomes that."""
    try:
        frame = refuse_disorder(converter(item))
    except StructureError as error:
        raise StructureError(f"Structure {position}: {error}", index=position) from error
    if frame.id is None:
        frame.id = str(position)
    if frame.notes:
        # Only a graph may be wanted, so this is no error. One text keeps a loop from repeating it.
        warnings.warn("Atoms that changed after their labels were calculated get none of them.", stacklevel=2)
    return frame


def to_atoms(frame: Frame) -> ase.Atoms:
    """Return ASE's `Atoms`, with labels where its own readers put them. They take the frame's arrays."""
    from ase import Atoms
    from ase.calculators.singlepoint import SinglePointCalculator

    atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
    info, arrays = frame.properties, frame.atom_properties
    for name in occupant_columns(arrays):
        del arrays[name]
    results = {key: info.pop(key) for key in _STRUCTURE_RESULTS if key in info}
    results |= {key: arrays.pop(key) for key in ATOM_LABELS if key in arrays}
    if "stress" in results and results["stress"].shape == (3, 3):
        results["stress"] = as_voigt(results["stress"])
    atoms.info = {**info, **{name: text for name, text in frame.tags.items() if text}, "id": frame.id}
    atoms.arrays = arrays | atoms.arrays
    if results:
        atoms.calc = SinglePointCalculator(atoms)
        atoms.calc.results = results
    return atoms


def converter_for(item: Any) -> Callable[[Any], Frame] | None:
    """Return the function that makes a frame of `item`, or None if it is no structure."""
    if isinstance(item, dict):
        return from_jarvis_dict if "lattice_mat" in item else None
    return _converter_for_class(type(item))  # type: ignore[arg-type]


@cache
def _converter_for_class(kind: type) -> Callable[[Any], Frame] | None:
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if ("ase", "Atoms") in bases:
        return from_ase
    if ("pymatgen", "SiteCollection") in bases:
        return from_pymatgen
    if ("jarvis", "Atoms") in bases:
        return _from_jarvis
    return None


def find_id(values: Mapping[str, Any]) -> str | None:
    """Return the structure's own id, if `values` has one."""
    key = _id_key(values)
    return None if key is None else str(values[key])


def _id_key(values: Mapping[str, Any]) -> str | None:
    for key in ID_KEYS:
        if values.get(key) is not None:
            return key
    return None


def structure_labels(values: Mapping[str, Any]) -> Columns:
    """Return the numeric entries of `values` but for the id, with a stress as a (3, 3) tensor."""
    labels = numeric_items(values, without=ID_KEYS)
    if "stress" in labels:
        labels["stress"] = as_tensor(labels["stress"])
    return labels


def _text_items(values: Mapping[str, Any]) -> dict[str, str]:
    """Return the texts and dates among `values`, but for the one that gives the id."""
    id_key = _id_key(values)
    return {
        str(name): str(text) for name, text in values.items() if isinstance(text, _TEXTS) and name != id_key
    }


def _with_nested(frame: Frame, values: Mapping[str, Any]) -> Frame:
    """Add the labels and text nested in `values` to `frame`, under those innermost keys that are free."""
    pending = [values[name] for name in _LABEL_DICTS if isinstance(values.get(name), dict)]
    seen = {id(values)}  # A dict may hold itself.
    for nested in pending:
        if id(nested) in seen:
            continue
        seen.add(id(nested))
        pending += [inner for inner in nested.values() if isinstance(inner, dict)]
        for name, array in structure_labels(nested).items():
            if name in PER_ATOM_DATA and array.shape[:1] == frame.numbers.shape:
                frame.atom_properties.setdefault(name, array)
            else:
                frame.properties.setdefault(name, array)
        frame.tags = _text_items(nested) | frame.tags
    return frame


def charge_labels(charge: float | None, multiplicity: float | None = None) -> Columns:
    """Return a molecule's charge and spin multiplicity, under OMol25's names, or a charged cell's charge."""
    if multiplicity is not None:
        return {"charge": np.array(charge or 0), "spin": np.array(multiplicity)}
    return {"charge": np.array(charge)} if charge and abs(charge) > _CHARGE_ROUNDING else {}


def ase_site_species(info: Mapping[str, Any], kinds: Any) -> list[dict[str, float]] | None:
    """Return the shares on each site of a CIF that ASE read, or None if every site has one whole atom.

    ASE puts a whole atom on each site, and keeps the shares in `info` by the atom's `spacegroup_kinds`.
    """
    listed = info.get("occupancy")
    if not isinstance(listed, dict) or not all(isinstance(shares, dict) for shares in listed.values()):
        return None
    # ASE keeps the ? of an unknown share as text.
    of_kind = {
        str(kind): {
            symbol: float(share) if isinstance(share, Real) else 1.0 for symbol, share in shares.items()
        }
        for kind, shares in listed.items()
    }
    if all(map(_is_whole, of_kind.values())):
        return None
    if kinds is None or not all(str(kind) in of_kind for kind in kinds):
        raise StructureError(
            "ASE read it from a CIF with partly occupied sites, but it no longer says which those are. Load "
            'the CIF itself, or delete info["occupancy"] if its atoms are right as they are.'
        )
    return [of_kind[str(kind)] for kind in kinds]


def _is_whole(shares: Mapping[str, float]) -> bool:
    present = [share for share in shares.values() if share != 0]
    return len(present) == 1 and present[0] >= FULL_SHARE


def refuse_disorder(frame: Frame) -> Frame:
    """Return `frame` if each of its sites has one whole atom. Only `load` can treat the others."""
    for site, shares in enumerate(frame.site_species or ()):
        if not _is_whole(shares):
            raise StructureError(
                f"site {site} is {describe_shares(shares)}. "
                'Order it, or pass it to lazygraph.load with disorder="majority" or disorder="mix".'
            )
    return frame


def from_ase(atoms: Any) -> Frame:
    """Convert ASE `Atoms`, with the labels in their `info`, their `arrays` and their calculator."""
    arrays = atoms.arrays
    frame = Frame(arrays["numbers"], arrays["positions"], atoms.cell.array, atoms.pbc)
    if atoms.info:
        frame.id, frame.properties = find_id(atoms.info), structure_labels(atoms.info)
        frame.tags = _text_items(atoms.info)
        frame.site_species = ase_site_species(atoms.info, arrays.get("spacegroup_kinds"))
    # pymatgen's adaptor leaves a molecule's charge and spin in attributes.
    multiplicity = getattr(atoms, "spin_multiplicity", None)
    if multiplicity is not None:
        frame.properties = charge_labels(getattr(atoms, "charge", 0), multiplicity) | frame.properties
    if len(arrays) > 2:
        frame.atom_properties = numeric_items(arrays, without=_ASE_BOOKKEEPING)
    # Read directly, because `get_forces` would zero the forces on constrained atoms.
    results = getattr(atoms.calc, "results", None)
    if results and _is_unchanged(atoms):
        for name, values in structure_labels(results).items():
            labels = frame.atom_properties if name in ATOM_LABELS else frame.properties
            labels[name] = values
    # In dynamics, a live calculator still holds the results of the previous step, and they are no labels.
    elif results and type(atoms.calc).__name__.startswith("SinglePoint"):
        frame.notes = tuple(LabelFault(_STALE.format(name), name) for name in results)
    for name, values in frame.atom_properties.items():
        if values.shape[:1] != frame.numbers.shape:
            raise StructureError(
                f"{name!r} has shape {values.shape}, but there are {len(atoms)} atoms. Correct or remove it."
            )
    return _with_nested(frame, atoms.info) if atoms.info else frame


def _is_unchanged(atoms: Any) -> bool:
    """Tell whether the atoms are those for which their calculator holds its results."""
    computed = getattr(atoms.calc, "atoms", None)
    return (
        computed is not None
        and np.array_equal(computed.positions, atoms.positions)
        and np.array_equal(computed.cell.array, atoms.cell.array)
        and np.array_equal(computed.numbers, atoms.numbers)
    )


def from_pymatgen(structure: Any) -> Frame:
    """Convert a pymatgen `Structure` or `Molecule`, with its properties and those of its sites."""
    site_species = None
    if structure.is_ordered:
        symbols = [species.symbol for species in structure.species]
    else:
        site_species = [site.species.get_el_amt_dict() for site in structure]
        symbols = [max(shares, key=shares.__getitem__, default="X") for shares in site_species]
    lattice = getattr(structure, "lattice", None)
    properties = getattr(structure, "properties", {})
    if lattice is None:
        charges = charge_labels(structure.charge, structure.spin_multiplicity)
    else:  # Unless one was given, `charge` adds up the oxidation states, which need not be complete.
        charges = charge_labels(getattr(structure, "_charge", None))
    frame = Frame(
        atomic_numbers(symbols),
        structure.cart_coords.reshape(-1, 3),
        NO_CELL if lattice is None else lattice.matrix,
        NOT_PERIODIC if lattice is None else np.array(lattice.pbc),
        id=find_id(properties),
        properties=charges | structure_labels(properties),
        atom_properties=_species_labels(structure) | _site_labels(structure.site_properties),
        tags=_text_items(properties),
        site_species=site_species,
    )
    return _with_nested(frame, properties)


def from_pymatgen_dict(structure: dict[str, Any]) -> Frame:
    """Convert the dict of a pymatgen `Structure` or `Molecule`."""
    try:
        frame = _plain_crystal(structure)
        if frame is not None:
            return frame
    except (AttributeError, LookupError, TypeError, ValueError):
        pass  # pymatgen reads it, or says what is wrong.
    from pymatgen.core import Molecule, Structure

    return from_pymatgen((Structure if "lattice" in structure else Molecule).from_dict(structure))


def _plain_crystal(structure: dict[str, Any]) -> Frame | None:
    """Read a crystal with a bare element on each site. pymatgen's objects take most of a large set's time."""
    sites, lattice = structure["sites"], structure["lattice"]
    symbols = [site["species"][0]["element"] for site in sites]
    if [site["species"] for site in sites] != [_PLAIN_SPECIES[symbol] for symbol in symbols]:
        return None
    rows = [site.get("properties") or {} for site in sites]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    if any(dict in map(type, column) for column in columns.values()):
        return None
    cell = np.array(lattice["matrix"], np.float64).reshape(3, 3)
    fractions = np.array([site["abc"] for site in sites], np.float64).reshape(len(sites), 1, 3)
    properties = structure.get("properties") or {}
    frame = Frame(
        np.array([NUMBERS[symbol] for symbol in symbols], np.int64),
        (fractions @ cell)[:, 0],  # A row at a time, which rounds as pymatgen does.
        cell,
        np.array(lattice.get("pbc") or PERIODIC, bool).reshape(3),
        id=find_id(properties),
        properties=charge_labels(structure.get("charge")) | structure_labels(properties),
        atom_properties=_site_labels(columns),
        tags=_text_items(properties),
    )
    return _with_nested(frame, properties)


def _species_labels(structure: Any) -> Columns:
    """Return the spins and oxidation states that make atoms of one element differ."""
    ions = {species for site in structure for species in site.species if type(species).__name__ != "Element"}
    labels = {}
    if any(getattr(ion, "spin", None) for ion in ions):
        labels["spins"] = _site_means(structure, "spin")
    if len({(ion.symbol, ion.oxi_state) for ion in ions}) > len({ion.symbol for ion in ions}):
        labels["oxidation_states"] = _site_means(structure, "oxi_state")
    return labels


def _site_means(structure: Any, attribute: str) -> Floats:
    """Return for each site the sum of an attribute of its species, each times its share."""
    means = [
        sum(share * (getattr(species, attribute, None) or 0) for species, share in site.species.items())
        for site in structure
    ]
    return np.array(means, np.float64)


def _site_labels(site_properties: Mapping[str, Any]) -> Columns:
    """Return those of pymatgen's site properties that are made of numbers."""
    columns = {}
    for name, values in site_properties.items():
        # pymatgen gives None for a site without the property, and wraps moments read from files.
        values = [getattr(value, "global_moment", value) for value in values]
        missing = np.full(np.shape(next((value for value in values if value is not None), 0)), np.nan)
        columns[name] = [missing if value is None else value for value in values]
    return numeric_items(columns, without=_PYMATGEN_BOOKKEEPING)


def _from_jarvis(atoms: Any) -> Frame:
    return _jarvis_frame(atoms.elements, atoms.cart_coords, atoms.lattice_mat)


def from_jarvis_dict(atoms: Mapping[str, Any]) -> Frame:
    """Convert JARVIS's dict, bit for bit as `Atoms.from_dict` does: ALIGNN's ties depend on that."""
    try:
        cell = np.array(atoms["lattice_mat"], dtype=np.float64).reshape(3, 3)
        positions = np.array(atoms["coords"], dtype=np.float64)
        if not atoms["cartesian"] and positions.size:
            positions = np.dot(positions, np.around(cell, JARVIS_DECIMALS))
        frame = _jarvis_frame(atoms["elements"], positions, cell)
    except StructureError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StructureError(
            f"this JARVIS dict is broken ({error!r}). It needs lattice_mat, coords, elements and cartesian."
        ) from error
    frame.id = find_id(atoms)
    return frame


def _jarvis_frame(elements: Any, positions: Any, cell: Any) -> Frame:
    numbers, positions = atomic_numbers(elements), np.asarray(positions, dtype=np.float64)
    if positions.shape != (len(numbers), 3) and (positions.size or len(numbers)):
        raise StructureError(
            f"the coordinates have shape {positions.shape}, for {len(numbers)} elements. "
            "Give three for each atom."
        )
    return Frame(numbers, positions.reshape(-1, 3), np.asarray(cell, np.float64).reshape(3, 3), PERIODIC)
