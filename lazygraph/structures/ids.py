"""The ids and tags of many structures, without a Python object for each.

A tag has a text for each structure. That of a structure without the tag is empty.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import overload

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lazygraph.common.torch_versions import is_compiling
from lazygraph.errors import StructureError
from lazygraph.structures.ragged import Integers, join_ptrs, ptr_from_sizes, resolve_index, select_rows

# File names that are not UTF-8 reach Python as lone surrogates, and must survive as ids.
_ERRORS = "surrogatepass"
_SHOWN = 5


class Ids(Sequence[str]):
    """An immutable sequence of text, kept as UTF-8 `data` and offsets `ptr`.

    A list of strings would be copied into every forked worker as its reference counts change.
    """

    __slots__ = ("data", "ptr")

    def __init__(self, data: NDArray[np.uint8], ptr: Integers) -> None:
        self.data = data
        self.ptr = ptr

    @classmethod
    def from_texts(cls, texts: Iterable[object]) -> Ids:
        """Pack the `str` of each item."""
        if isinstance(texts, Ids):
            return texts
        if isinstance(texts, Tensor):  # Its items would print as "tensor(3)".
            texts = texts.tolist()
        encoded = [_encode(text) for text in texts]
        data = np.frombuffer(b"".join(encoded), dtype=np.uint8)
        return cls(data, ptr_from_sizes([len(text) for text in encoded]))

    @classmethod
    def from_text(cls, text: str) -> Ids:
        encoded = text.encode(errors=_ERRORS)
        return cls(np.frombuffer(encoded, np.uint8), np.array((0, len(encoded)), np.int64))

    @classmethod
    def concatenate(cls, parts: Sequence[Ids]) -> Ids:
        return cls(np.concatenate([part.data for part in parts]), join_ptrs([part.ptr for part in parts]))

    def take(self, items: Integers) -> Ids:
        rows, ptr = select_rows(self.ptr, items)
        return Ids(self.data[rows], ptr)

    def __len__(self) -> int:
        return len(self.ptr) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> Ids: ...
    def __getitem__(self, index: int | slice | Sequence[int]) -> str | Ids:
        if isinstance(index, slice) or np.ndim(index) > 0:
            return self.take(resolve_index(index, len(self)))
        item = range(len(self))[index]  # type: ignore[index]
        return self._decode(self.ptr[item], self.ptr[item + 1])

    def __iter__(self) -> Iterator[str]:
        return (self._decode(start, end) for start, end in pairwise(self.ptr))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str) or not isinstance(other, Sequence):
            return NotImplemented
        return list(self) == list(other)

    def __repr__(self) -> str:
        shown = [repr(text) for text in islice(self, _SHOWN)]
        if len(self) > _SHOWN:
            shown.append(f"... {len(self) - _SHOWN:,} more")
        return f"Ids([{', '.join(shown)}])"

    def _decode(self, start: int, end: int) -> str:
        return self.data[start:end].tobytes().decode(errors=_ERRORS)


class PaddedIds(Ids):
    """The ids or a tag of a padded graph, joined when first read, so that a compiler never sees the text."""

    def __init__(self, real: Iterable[str], padding: str) -> None:
        self._real, self._padding = real, padding

    @cached_property
    def data(self) -> NDArray[np.uint8]:  # type: ignore[override]
        return self._joined.data

    @cached_property
    def ptr(self) -> Integers:  # type: ignore[override]
        return self._joined.ptr

    @cached_property
    def _joined(self) -> Ids:
        return Ids.concatenate([Ids.from_texts(self._real), Ids.from_text(self._padding)])


Tags = dict[str, Ids]


def as_tags(tags: Mapping[str, Iterable[object]] | None, count: int) -> Tags:
    """Return `tags` in their compact form, checked to have `count` texts each."""
    return {name: _as_tag(name, texts, count) for name, texts in (tags or {}).items()}


def join_tags(parts: Sequence[tuple[Tags, int]]) -> Tags:
    """Join the tags of several parts, each given with its number of structures."""
    return {
        name: Ids.concatenate([tags[name] if name in tags else empty_texts(count) for tags, count in parts])
        for name in dict.fromkeys(name for tags, _ in parts for name in tags)
    }


def empty_texts(count: int) -> Ids:
    return Ids(np.empty(0, np.uint8), np.zeros(count + 1, np.int64))


def _as_tag(name: str, texts: Iterable[object], count: int) -> Ids:
    if not isinstance(texts, Ids):
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise StructureError(
                f"Tag {name!r} is {texts!r:.60}. Give a list with a text for each structure."
            )
        cells = texts.tolist() if hasattr(texts, "tolist") else texts
        texts = Ids.from_texts("" if is_empty(cell) else cell for cell in cells)
    if not is_compiling() and len(texts) != count:
        raise StructureError(f"Tag {name!r} has {len(texts)} texts for {count} structures. Give one each.")
    return texts


def is_empty(cell: object) -> bool:
    """Tell whether `cell` is one of pandas' marks for an empty cell: None, NaN, NA or NaT."""
    if isinstance(cell, float | np.floating):
        return bool(np.isnan(cell))
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def _encode(text: object) -> bytes:
    if isinstance(text, bytes):  # As from HDF5. It would print as "b'x'".
        text = text.decode(errors="surrogateescape")
    return str(text).encode(errors=_ERRORS)
