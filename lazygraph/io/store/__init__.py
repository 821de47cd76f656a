"""The store: a folder of `.npy` arrays and a manifest, which docs/store.md specifies.

It imports no other part of io.
"""

from lazygraph.io.store.manifest import is_store
from lazygraph.io.store.reading import StoredStructures, open_store
from lazygraph.io.store.verifying import verify
from lazygraph.io.store.writing import open_draft, retire_if_damaged, save

__all__ = [
    "StoredStructures",
    "is_store",
    "open_draft",
    "open_store",
    "retire_if_damaged",
    "save",
    "verify",
]
