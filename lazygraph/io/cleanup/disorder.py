"""Sites that several elements share, or that are partly empty."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.report import Report
from lazygraph.structures.core import from_frame
from lazygraph.structures.elements import (
    FULL_SHARE,
    MAIN_OCCUPANT,
    SAME_SITE,
    SHARE_ROUNDING,
    SYMBOLS,
    atomic_numbers,
    describe_shares,
    is_occupant,
    occupant_name,
    occupants,
)
from lazygraph.structures.frames import Floats, Frame, Occupancy
from lazygraph.structures.ragged import Integers

# Two half-filled sites closer than this, in Å, are two places of one atom.
_SPLIT_SITE = 0.9
# Rows of one site that lie farther apart, in Å, are alternate locations.
_SAME_LOCATION = 2 * SAME_SITE
# A refinement may overfill a site by a few percent.
_MAX_OCCUPANCY = 1.05
# A change of composition gets a warning if the atoms gained and lost come to this share of all atoms.
_NOTABLE_CHANGE = 0.1


class _Site(NamedTuple):
    label: str
    rows: list[int]
    species: dict[int, float]  # Atomic number -> share.
    main: int  # The fullest row of the element with the largest share.
    is_split: bool  # Whether its rows are alternate locations.

    @property
    def main_share(self) -> float:
        return max(self.species.values())

    @property
    def is_disordered(self) -> bool:
        return len(self.species) > 1 or self.main_share < FULL_SHARE or self.is_split


def resolve_disorder(frame: Frame, disorder: str, report: Report) -> Frame:
    """Return a frame with a row for each site, as `load`'s option `disorder` says."""
    if disorder == "majority" and MAIN_OCCUPANT in frame.atom_properties:
        frame = _unmix(frame)
    if frame.site_species is not None:
        frame = _with_row_for_each_occupant(frame, frame.site_species)
    if frame.occupancy is None:
        return frame
    sites = _sites(frame, frame.occupancy)
    if disorder == "mix":
        return _mix(frame, frame.occupancy, sites)
    if disorder == "majority":
        return _keep_majority(frame, sites, report)
    for site in sites:
        if site.is_disordered:
            state = "in several places" if site.is_split else _describe(site)
            raise StructureError(
                f"site {site.label} is {state}. "
                'Pass disorder="majority" to keep the main species, or disorder="mix" to keep them all.'
            )
    return _select(frame, np.array([site.main for site in sites], np.int64))


def _sites(frame: Frame, occupancy: Occupancy) -> list[_Site]:
    sites, shares, labels = occupancy
    is_valid = np.isfinite(shares) & (shares >= 0)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise StructureError(f"site {labels[row]} has the occupancy {shares[row]:g}. Give one from 0 to 1.")
    rows_of: dict[int, list[int]] = defaultdict(list)
    for row, site in enumerate(sites.tolist()):
        rows_of[site].append(row)
    return [_site(frame, occupancy, rows) for rows in rows_of.values()]


def _site(frame: Frame, occupancy: Occupancy, rows: list[int]) -> _Site:
    _, shares, labels = occupancy
    species: dict[int, float] = defaultdict(float)
    for row in rows:
        species[int(frame.numbers[row])] += shares[row]
    number = max(species, key=species.__getitem__)
    main = max((row for row in rows if frame.numbers[row] == number), key=shares.__getitem__)
    is_split = len(rows) > 1 and bool(_distances(frame, main, rows).max() > _SAME_LOCATION)
    return _Site(label=labels[rows[0]], rows=rows, species=species, main=main, is_split=is_split)


def _describe(site: _Site) -> str:
    return describe_shares({SYMBOLS[number]: share for number, share in site.species.items()})


def _keep_majority(frame: Frame, sites: list[_Site], report: Report) -> Frame:
    """Give each site to its main element, and drop those that are mostly empty."""
    kept: list[int] = []
    half_filled: list[int] = []
    num_undecided = 0
    for site in sites:
        share, total = site.main_share, sum(site.species.values())
        vacancy = 1 - total
        if share <= 0.5 or share <= total / 2:
            num_undecided += 1
        if share > vacancy + SHARE_ROUNDING:
            kept.append(site.main)
        elif share >= vacancy - SHARE_ROUNDING:
            is_second_place = (_distances(frame, site.main, half_filled) < _SPLIT_SITE).any()
            if not is_second_place:
                kept.append(site.main)
                half_filled.append(site.main)

    if not kept:
        raise StructureError(
            'every site is mostly empty, so no atom is left. Pass disorder="mix" to keep the occupancies.'
        )
    if any(site.is_disordered for site in sites):
        report.ordered.append(str(frame.id))
    ordered = _select(frame, np.array(kept, dtype=np.int64))
    causes = _describe_change(sites, ordered.numbers)
    if num_undecided:
        causes.append(
            f"no element fills more than half of {num_undecided} sites, of which "
            f"{len(sites) - len(kept)} are left empty and the rest go to the largest share"
        )
    if causes:
        # One note, as only a load's first becomes a warning.
        ordered.notes += (f'{", and ".join(causes)}. Pass disorder="mix" to keep the occupancies.',)
    return ordered


def _describe_change(sites: list[_Site], kept: Integers) -> list[str]:
    """Return a phrase if keeping only these atoms changes the composition much, and else none."""
    read: dict[int, float] = defaultdict(float)
    for site in sites:
        for number, share in site.species.items():
            read[number] += min(share, 1)
    counts = np.bincount(kept, minlength=len(SYMBOLS))
    change = sum(abs(counts[number] - amount) for number, amount in read.items())
    if change <= _NOTABLE_CHANGE * sum(read.values()):
        return []
    before, after = _formula(read), _formula({number: counts[number] for number in read})
    return [f"keeping the main species changes the composition from {before} to {after}"]


def _formula(amounts: dict[int, float]) -> str:
    spelled = {number: f"{round(amount, 3):g}" for number, amount in amounts.items() if amount}
    return "".join(SYMBOLS[number] + ("" if text == "1" else text) for number, text in spelled.items())


def _mix(frame: Frame, occupancy: Occupancy, sites: list[_Site]) -> Frame:
    """Keep each site under its main element, and list the occupants of those that are no whole atom."""
    locations = [each for site in sites for each in _locations(frame, occupancy, site) if each.main_share > 0]
    if not locations:
        raise StructureError("every site has the occupancy 0, so no atom is left. Correct the occupancies.")
    listed = [_listed_occupants(location) for location in locations]
    mixed = _select(frame, np.array([location.main for location in locations], np.int64))
    columns = np.full((max(map(len, listed)), len(locations), 2), np.nan)
    for row, of_site in enumerate(listed):
        if of_site:
            columns[: len(of_site), row] = of_site
    mixed.atom_properties |= {occupant_name(rank): column for rank, column in enumerate(columns)}
    return mixed


def _locations(frame: Frame, occupancy: Occupancy, site: _Site) -> Iterator[_Site]:
    """Yield a partly filled site for each of the alternate locations, so that no position is lost."""
    while site.is_split:
        is_near = _distances(frame, site.main, site.rows) <= _SAME_LOCATION
        yield _site(frame, occupancy, list(compress(site.rows, is_near)))
        site = _site(frame, occupancy, list(compress(site.rows, ~is_near)))
    yield site


def _listed_occupants(site: _Site) -> list[tuple[int, float]]:
    """Return the site's elements and shares, largest first, or nothing for a whole atom."""
    listed = [(number, share) for number, share in site.species.items() if share > 0]
    if len(listed) == 1 and site.main_share >= FULL_SHARE:
        return []
    if sum(site.species.values()) > _MAX_OCCUPANCY:
        raise StructureError(
            f"site {site.label} is {_describe(site)}, which overfills it. Correct the occupancies."
        )
    return sorted(listed, key=lambda occupant: -occupant[1])


def _unmix(frame: Frame) -> Frame:
    """Turn the occupant columns of an already mixed frame back into the species of each site."""
    elements, shares = occupants(from_frame(frame))
    site_species = [
        {SYMBOLS[number]: share for number, share in zip(numbers, amounts, strict=True) if share > 0}
        for numbers, amounts in zip(elements.tolist(), shares.tolist(), strict=True)
    ]
    labels = {name: values for name, values in frame.atom_properties.items() if not is_occupant(name)}
    return replace(frame, atom_properties=labels, site_species=site_species)


def _with_row_for_each_occupant(frame: Frame, site_species: list[dict[str, float]]) -> Frame:
    sites = np.arange(len(site_species)).repeat([len(species) for species in site_species])
    rows = _select(frame, sites)
    rows.numbers = atomic_numbers([symbol for species in site_species for symbol in species])
    shares = np.array([share for species in site_species for share in species.values()])
    rows.occupancy = Occupancy(sites.searchsorted(sites), shares, list(map(str, sites)))
    return rows


def _distances(frame: Frame, row: int, others: list[int]) -> Floats:
    """Return the distances to nearby images, which are exact where they are short."""
    vectors = frame.positions[others] - frame.positions[row]
    lattice = frame.cell[frame.pbc]
    return np.linalg.norm(vectors - (vectors @ np.linalg.pinv(lattice)).round() @ lattice, axis=1)


def _select(frame: Frame, rows: Integers) -> Frame:
    """Return an ordered frame with these rows."""
    return replace(
        frame,
        numbers=frame.numbers[rows],
        positions=frame.positions[rows],
        atom_properties={name: values[rows] for name, values in frame.atom_properties.items()},
        site_species=None,
        occupancy=None,
    )
