"""`Structures`, and the frames and objects of ASE, pymatgen and JARVIS that it is made from."""

from lazygraph.structures.core import GEOMETRY, Structures, concatenate, owner_of  # noqa: F401

__all__ = ["Structures"]
