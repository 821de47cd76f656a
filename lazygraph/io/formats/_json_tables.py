"""JSON that keeps structures apart from their labels: pandas' layouts, and lists side by side."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from lazygraph.errors import StructureError
from lazygraph.io.formats._json_shapes import holds_structure, is_column, is_record, is_row, values_of
from lazygraph.io.formats._json_text import Key, load, members
from lazygraph.io.formats.records import CONTAINERS, INDEX, Found, as_record
from lazygraph.labels import TARGET


@dataclass
class Table:
    """The members of a dict. Those that hold structures may be mere outlines."""

    parts: dict[str, Any]

    def __post_init__(self) -> None:
        self._holders = {key: part for key, part in self.parts.items() if holds_structure(part)}

    @property
    def is_split(self) -> bool:
        """pandas' orient="split", which is Matbench's."""
        return "data" in self._holders and isinstance(self.parts.get("columns"), list)

    @property
    def has_schema(self) -> bool:
        """pandas' orient="table"."""
        schema = self.parts.get("schema")
        return "data" in self._holders and isinstance(schema, dict) and "fields" in schema

    def main_key(self) -> str | None:
        """Return the key of the structures to which the other members belong, if there is one."""
        if self.is_split or self.has_schema:
            return "data"
        keys = [
            key
            for key, part in self._holders.items()
            if not is_record(key, part) and any(map(as_record, values_of(part)))
        ]
        if len(keys) < len(self._holders):
            return None
        chosen = (
            keys if len(keys) == 1 else [key for key in keys if key in ("structure", "structures", "atoms")]
        )
        if len(chosen) == 1:
            return chosen[0] if len(keys) > 1 or self._has_labels(chosen[0]) else None
        first = self.parts[keys[0]] if keys else None
        if isinstance(first, dict) and all(is_column(key, self.parts[key]) for key in keys):
            shared = [name for name in first if all(name in self.parts[key] for key in keys)]
            if any(isinstance(column, dict) for _, column in self._beside(shared)):
                raise StructureError(
                    f'it has several columns of structures, {keys}. Name the one to load "structure".'
                )
        return None

    def depends_on_the_rest(self) -> bool:
        """Tell whether the last part, an outline, can be read only with the members after it."""
        key, part = next(reversed(self.parts.items()))
        if self.is_split or self.has_schema:
            return key != "data" or (self.is_split and "index" not in self.parts)
        cells = values_of(part)
        if any(map(is_row, cells)) or is_column(key, part) or self.main_key() is not None:
            return True
        if isinstance(part, dict):
            return any(isinstance(cell, dict) and "@class" in cell for cell in cells)
        # Under another name, a list of records may be one field of a record, such as its ionic steps.
        return key not in CONTAINERS and any(map(as_record, cells))

    def rows(self, key: str, cells: Any, keys: Collection[Key], left_out: dict[str, None]) -> Iterator[Found]:
        """Yield a record for each of `cells`. `keys` are theirs, as far as they are known."""
        if self.is_split:
            yield from self._split_rows(cells)
            return
        if self.has_schema:
            index = next(iter(self.parts["schema"].get("primaryKey") or ()), None)
            for _, cell in members(cells):
                record = load(cell)
                yield Found({INDEX if name == index else name: value for name, value in record.items()})
            return
        columns = {}
        for path, column in self._beside(keys if isinstance(self.parts[key], dict) else ()):
            if isinstance(column, dict) or len(column) == len(keys):
                columns[path] = column
            elif holds_numbers(column):
                left_out[path[-1]] = None
        for position, (name, cell) in enumerate(members(cells)):
            cell = load(cell)
            record = dict(as_record(cell) or (cell if isinstance(cell, dict) else {}))
            beside: dict[str, Any] = {}
            for path, column in columns.items():
                _put(beside, path, column.get(name) if isinstance(column, dict) else column[position])
            for label, value in beside.items():
                label = "id" if label == "ids" else label
                record[f"column_{label}" if label in record else label] = value
            yield Found(record, (name,), has_index=True)

    def _split_rows(self, rows: Any) -> Iterator[Found]:
        names, index = [str(name) for name in self.parts["columns"]], self.parts.get("index")
        count = 0
        for position, row in members(rows):
            row, count = load(row), position + 1
            if not isinstance(row, list) or len(row) != len(names):
                raise StructureError(
                    f"row {position} lacks a cell for each of {names}. Write the file again."
                )
            label = {INDEX: index[position]} if index and position < len(index) else {}
            yield Found(dict(zip(names, row, strict=True)) | label)
        if index is not None and count != len(index):
            raise StructureError(
                f"its index has {len(index)} entries for {count} rows. Write the file again."
            )

    def _has_labels(self, key: str) -> bool:
        if isinstance(part := self.parts[key], list):
            return any(self._beside(()))
        return any(isinstance(column, dict) for _, column in self._beside(part))

    def _beside(self, keys: Collection[Key]) -> Iterator[tuple[tuple[str, ...], Any]]:
        others = {key: part for key, part in self.parts.items() if key not in self._holders}
        return columns_in(others, keys)


def columns_in(parts: dict[str, Any], keys: Collection[Key]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path to each list in `parts`, and to each dict that has some of the structures' `keys`."""
    for name, part in parts.items():
        if isinstance(part, list) or (isinstance(part, dict) and any(key in part for key in keys)):
            yield (name,), part
        elif isinstance(part, dict):
            yield from (((name, *path), column) for path, column in columns_in(part, keys))


def holds_numbers(value: Any) -> bool:
    return isinstance(value, int | float) or any(map(holds_numbers, values_of(value)))


def unnamed_row(cells: list[Any]) -> dict[str, Any]:
    """Return the record for a row of pandas' orient="values". As in a table, a lone label is the target."""
    record = {f"column_{position}": cell for position, cell in enumerate(cells)}
    labels = [name for name, cell in record.items() if not isinstance(cell, dict | str)]
    if len(labels) == 1:
        record[TARGET] = record.pop(labels[0])
    return record


def _put(record: dict[str, Any], path: tuple[str, ...], value: Any) -> None:
    for name in path[:-1]:
        record = record.setdefault(name, {})
    record[path[-1]] = value
