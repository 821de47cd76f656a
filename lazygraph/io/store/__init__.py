"""The store: a folder of `.npy` arrays and a manifest, which docs/store.md specifies.

It imports no other part of io.
"""

from lazygraph.io.store.manifest import is_store
from lazygraph.io.store.reading import StoredStructures, open_store, reuse
from lazygraph.io.store.verifying import verify
from lazygraph.io.store.writing import drafting, retire_if_damaged, save

__all__ = [
    "StoredStructures",
    "drafting",
    "is_store",
    "open_store",
    "retire_if_damaged",
    "reuse",
    "save",
    "verify",
]
