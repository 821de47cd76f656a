"""`Structures`, and the objects of ASE, pymatgen and JARVIS that it is made from. It reads no file.

`from_objects`, `to_ase` and `save` import their modules when they are called, as those need `Structures`.
"""

from lazygraph.structures.core import GEOMETRY, Structures, concatenate, owner_of  # noqa: F401

__all__ = ["Structures"]
