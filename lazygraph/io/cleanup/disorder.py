"""Sites that several elements share, or that are partly empty."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from lazygraph.convert.frames import Floats, Frame
from lazygraph.convert.toolkits import FULL, SHARE_ROUNDING, describe_shares, from_pymatgen, pymatgen_frame
from lazygraph.errors import StructureError
from lazygraph.report import Report
from lazygraph.structures.elements import SYMBOLS, atomic_numbers
from lazygraph.structures.ragged import Integers

# Rows of a file that come this close, in Å, share a site.
SAME_SITE = 0.05
# Two half-filled sites closer than this, in Å, are two places of one atom.
_SPLIT_SITE = 0.9


class Occupancy(NamedTuple):
    """For each row of a frame: the first row on its site, its share of that site, and its label."""

    sites: Integers
    shares: Floats
    labels: list[str]


@dataclass(slots=True)
class PartialFrame(Frame):
    """A frame with a row for each occupant of each site."""

    occupancy: Occupancy = field(kw_only=True)

    @staticmethod
    def of(frame: Frame, occupancy: Occupancy) -> PartialFrame:
        return PartialFrame(*(getattr(frame, part.name) for part in fields(Frame)), occupancy=occupancy)


def from_any_pymatgen(structure: Any) -> Frame:
    if structure.is_ordered:
        return from_pymatgen(structure)
    occupants = [(i, *item) for i, site in enumerate(structure) for item in site.species.items()]
    sites, species, shares = zip(*occupants, strict=True)
    rows = np.array(sites)
    frame = _select(pymatgen_frame(structure, np.zeros(len(structure), np.int64)), rows)
    frame.numbers = atomic_numbers(one.symbol for one in species)
    return PartialFrame.of(frame, Occupancy(rows.searchsorted(rows), np.array(shares), list(map(str, sites))))


def resolve_disorder(frame: PartialFrame, majority: bool, report: Report) -> Frame:
    """Return a frame with one atom on each site, and report it if that took a choice."""
    sites, shares, labels = frame.occupancy
    rows_of: dict[int, list[int]] = defaultdict(list)
    for row, site in enumerate(sites.tolist()):
        rows_of[site].append(row)

    kept: list[int] = []
    half_filled: list[int] = []
    num_disordered = num_undecided = 0
    for site, rows in rows_of.items():
        filling: dict[str, float] = defaultdict(float)
        for row in rows:
            filling[SYMBOLS[frame.numbers[row]]] += shares[row]
        symbol = max(filling, key=filling.__getitem__)
        main = max((row for row in rows if SYMBOLS[frame.numbers[row]] == symbol), key=shares.__getitem__)
        share, vacancy = filling[symbol], 1 - sum(filling.values())
        is_split = len(rows) > 1 and _distances(frame, main, rows).max() > 2 * SAME_SITE
        if len(filling) > 1 or share < FULL or is_split:
            if not majority:
                state = "in several places" if is_split else describe_shares(filling)
                raise StructureError(
                    f'site {labels[site]} is {state}. Pass disorder="majority" to keep the main species.'
                )
            num_disordered += 1
        num_undecided += share <= 0.5 or sum(filling.values()) >= 2 * share
        if share > vacancy + SHARE_ROUNDING:
            kept.append(main)
        elif (
            share >= vacancy - SHARE_ROUNDING
            and not (_distances(frame, main, half_filled) < _SPLIT_SITE).any()
        ):
            kept.append(main)
            half_filled.append(main)

    if not kept:
        raise StructureError("every site is mostly empty, so no atom is left. Give an ordered structure.")
    if num_disordered:
        report.ordered.append(str(frame.id))
    ordered = _select(frame, np.array(kept, dtype=np.int64))
    if num_undecided:
        ordered.notes += (
            f"no element fills more than half of {num_undecided} sites, of which "
            f"{len(rows_of) - len(kept)} are left empty and the rest go to the largest share.",
        )
    return ordered


def _distances(frame: Frame, row: int, others: list[int]) -> Floats:
    """Return the distances to nearby images, which are exact where they are short."""
    vectors = frame.positions[others] - frame.positions[row]
    lattice = frame.cell[frame.pbc]
    return np.linalg.norm(vectors - (vectors @ np.linalg.pinv(lattice)).round() @ lattice, axis=1)


def _select(frame: Frame, rows: Integers) -> Frame:
    return Frame(
        frame.numbers[rows],
        frame.positions[rows],
        frame.cell,
        frame.pbc,
        frame.id,
        frame.properties,
        {name: values[rows] for name, values in frame.atom_properties.items()},
        frame.notes,
        frame.tags,
        frame.converted,
    )
