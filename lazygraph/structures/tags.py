"""Tags: for each name, a text for each structure. A structure that lacks a tag has the empty text."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from lazygraph.common.torch_versions import is_compiling
from lazygraph.errors import StructureError
from lazygraph.structures.ids import Ids

Tags = dict[str, Ids]


def as_tags(tags: Mapping[str, Iterable[object]] | None, count: int) -> Tags:
    """Return `tags` in their compact form, checked to have `count` texts each."""
    return {name: _as_tag(name, texts, count) for name, texts in (tags or {}).items()}


def join_tags(parts: Sequence[tuple[Tags, int]]) -> Tags:
    """Join the tags of several parts, each given with its number of structures."""
    return {
        name: Ids.concatenate([tags[name] if name in tags else blank(count) for tags, count in parts])
        for name in dict.fromkeys(name for tags, _ in parts for name in tags)
    }


def blank(count: int) -> Ids:
    return Ids(np.empty(0, np.uint8), np.zeros(count + 1, np.int64))


def _as_tag(name: str, texts: Iterable[object], count: int) -> Ids:
    if not isinstance(texts, Ids):
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise StructureError(
                f"Tag {name!r} is {texts!r:.60}. Give a list with a text for each structure."
            )
        cells = texts.tolist() if hasattr(texts, "tolist") else texts
        texts = Ids.from_texts("" if _is_empty(cell) else cell for cell in cells)
    if not is_compiling() and len(texts) != count:
        raise StructureError(f"Tag {name!r} has {len(texts)} texts for {count} structures. Give one each.")
    return texts


def _is_empty(cell: object) -> bool:
    """pandas marks an empty cell with None, NaN or a value of its own."""
    return cell is None or type(cell).__name__ in ("NAType", "NaTType") or cell != cell
