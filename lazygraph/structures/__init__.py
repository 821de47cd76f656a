"""`Structures`, with its ids, ragged arrays, elements, cells and checks of fields.

It may import `common`, `errors` and `report`. Methods such as `save` import `convert` or `io` when called.
"""

from lazygraph.structures.core import GEOMETRY, Structures, concatenate, owner_of  # noqa: F401

__all__ = ["Structures"]
