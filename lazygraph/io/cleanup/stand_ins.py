"""Made-up elements for mixed sites, with which a search for symmetry can tell those apart."""

from dataclasses import replace

import numpy as np

from lazygraph.convert.frames import Frame
from lazygraph.structures.elements import SYMBOLS
from lazygraph.structures.mixtures import MAIN_OCCUPANT, is_occupant
from lazygraph.structures.ragged import Integers

# Shares that were added up in another order differ only beyond these decimals.
_SHARE_DECIMALS = 9


def with_stand_ins(frame: Frame) -> Frame:
    """Return an ordered frame of the same symmetry, with a made-up element for each kind of site.

    A frame without mixed sites, with labels on its atoms or with more kinds than elements stays as it is.
    """
    if MAIN_OCCUPANT not in frame.atom_properties or not all(map(is_occupant, frame.atom_properties)):
        return frame
    examples, kinds = _kinds_of_site(frame)
    return replace(frame, numbers=kinds + 1, atom_properties={}) if len(examples) < len(SYMBOLS) else frame


def without_stand_ins(reduced: Frame, frame: Frame) -> Frame:
    """Return `reduced`, which was made from `with_stand_ins(frame)`, with the sites of `frame`."""
    if reduced.atom_properties or not frame.atom_properties:
        return reduced
    rows = _kinds_of_site(frame)[0][reduced.numbers - 1]
    columns = {name: values[rows] for name, values in frame.atom_properties.items()}
    return replace(reduced, numbers=frame.numbers[rows], atom_properties=columns)


def _kinds_of_site(frame: Frame) -> tuple[Integers, Integers]:
    """Return a site of each kind, and the kind of each site."""
    elements, shares = frame.occupants()
    # A half and a half may be listed in either order.
    fillings = np.sort(np.where(shares > 0, elements + 1j * shares.round(_SHARE_DECIMALS), 0), axis=1)
    _, examples, kinds = np.unique(fillings, axis=0, return_index=True, return_inverse=True)
    return examples, kinds.reshape(-1)
