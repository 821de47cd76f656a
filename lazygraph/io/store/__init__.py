"""The store: a folder of `.npy` arrays and a manifest, which docs/store.md specifies.

It imports no other part of io.
"""

from lazygraph.io.store.manifest import is_store
from lazygraph.io.store.reading import StoredStructures, open_store, reuse, verify
from lazygraph.io.store.writing import drafting, save

__all__ = ["StoredStructures", "drafting", "is_store", "open_store", "reuse", "save", "verify"]
