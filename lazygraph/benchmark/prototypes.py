"""Real crystals that need no download."""

import gzip
import json
from importlib.resources import files

import numpy as np

from lazygraph.structures import Structures
from lazygraph.structures.elements import atomic_numbers


def load_prototypes() -> Structures:
    """Return the ordered crystals of the AFLOW prototype library, which ships with pymatgen.

    An id is the crystal's place in the library and its AFLOW label, which alone is not unique.
    Mehl et al., Comput. Mater. Sci. 136, S1 (2017), doi:10.1016/j.commatsci.2017.01.017.
    """
    # Reading the file takes milliseconds, and importing the module that parses it takes seconds.
    library = files("pymatgen") / "analysis" / "prototypes" / "aflow_prototypes.json.gz"
    crystals = {
        f"{place}-{entry['tags']['aflow']}": entry["snl"]
        for place, entry in enumerate(json.loads(gzip.decompress(library.read_bytes())))
        if all(site["species"][0]["occu"] == 1 for site in entry["snl"]["sites"])
    }
    sites = [site for crystal in crystals.values() for site in crystal["sites"]]
    return Structures(
        numbers=atomic_numbers(site["species"][0]["element"] for site in sites),
        positions=np.array([site["xyz"] for site in sites]),
        cell=np.array([crystal["lattice"]["matrix"] for crystal in crystals.values()]),
        pbc=np.ones((len(crystals), 3), dtype=bool),
        ptr=np.cumsum([0, *(len(crystal["sites"]) for crystal in crystals.values())]),
        ids=crystals,
    )
