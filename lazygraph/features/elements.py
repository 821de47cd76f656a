"""Features of an atom that depend on its element alone."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from importlib.resources import files
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lazygraph.common.torch_versions import is_traced, may_be_fake
from lazygraph.errors import StructureError
from lazygraph.graph import Graph
from lazygraph.graph.featurizer import on_host
from lazygraph.structures.elements import MAIN_OCCUPANT, SYMBOLS, atomic_numbers, occupants, weighted_rows

_CGCNN_SIZE = 92
_ORIGINAL_KEY = torch.device("cpu"), torch.float64


class ElementTable:
    """Gives each atom its element's row: (N, size). An element without one is a `StructureError`.

    In a compiled or exported program it gets NaN instead.
    A mixed site gets the sum of its elements' rows, each times its occupancy.

    Args:
        rows: symbol or atomic number -> a number or a list of them. A row with a NaN counts as missing.
    """

    def __init__(self, rows: Mapping[Any, ArrayLike]) -> None:
        numbers = _numbers_of(rows)
        values = [np.atleast_1d(np.asarray(row, dtype=np.float64)) for row in rows.values()]
        shapes = {row.shape for row in values}
        if len(shapes) != 1 or values[0].ndim != 1:
            raise ValueError(f"The rows have the shapes {sorted(shapes)}, but must be lists of one length.")
        self.size = len(values[0])
        # One more row, always missing, stands for every number that is no element's.
        self._table = np.full((len(SYMBOLS) + 1, self.size), np.nan)
        self._table[numbers] = values
        self._start_copies()

    @classmethod
    def one_hot(cls, elements: Iterable[str | int] = range(1, len(SYMBOLS))) -> ElementTable:
        """Return the table with a column for each of `elements`, in their order."""
        numbers = _numbers_of(elements)
        return cls(dict(zip(numbers, np.eye(len(numbers)), strict=True)))

    @classmethod
    def cgcnn(cls) -> ElementTable:
        """Return the 92 binary features of Xie and Grossman's CGCNN, from hydrogen to fermium."""
        text = files(__package__).joinpath("cgcnn.txt").read_text(encoding="utf-8")
        lines = [line.split() for line in text.splitlines() if not line.startswith("#")]
        return cls({symbol: np.isin(range(_CGCNN_SIZE), list(map(int, ones))) for symbol, *ones in lines})

    @classmethod
    def from_properties(cls, *names: str) -> ElementTable:
        """Return a column for each named attribute of pymatgen's `Element`, such as "X" or "atomic_mass"."""
        from pymatgen.core import Element

        def read(symbol: str, name: str) -> float:
            try:
                value = getattr(Element(symbol), name)
                return np.nan if value is None else float(value)
            except (AttributeError, TypeError, ValueError) as error:
                raise ValueError(
                    f"pymatgen has no number {name!r} for {symbol} ({error}). Name a numeric attribute of "
                    "its Element, such as 'X', 'atomic_mass', 'atomic_radius', 'group' or 'row'."
                ) from error

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # One for each gap, which matters only if that element turns up.
            return cls({symbol: [read(symbol, name) for name in names] for symbol in SYMBOLS[1:]})

    def __repr__(self) -> str:
        return f"ElementTable({np.isfinite(self._table).all(1).sum()} elements, size={self.size})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_copies()

    def _start_copies(self) -> None:
        # The others are made from this one, because a strict export loses the values of an array.
        self._copies = {_ORIGINAL_KEY: torch.from_numpy(self._table)}

    def __call__(self, graph: Graph) -> Tensor:
        table = self._table_for(graph)
        # A padded graph must not wait. An unknown element gets NaN there, and `Graph.check` asks again.
        # It gets NaN in a traced program too, which cannot branch on values.
        may_wait = graph._status is None and not is_traced(graph.numbers)
        if MAIN_OCCUPANT in graph.atom_properties:
            elements, shares = occupants(graph)
            if may_wait:
                self._check_elements(graph, elements.cpu())
            return weighted_rows(table, self._rows_of(elements), shares)
        if may_wait:
            self._check_elements(graph, on_host(graph.numbers).unsqueeze(1))
        return table.index_select(0, self._rows_of(graph.numbers))

    def _table_for(self, graph: Graph) -> Tensor:
        """Return the table on the graph's device and in its dtype."""
        key = graph.device, graph.distances.dtype
        if may_be_fake(graph.numbers):  # Real and fake tensors do not mix, so this copy is not kept.
            return torch.tensor(self._table).to(*key)
        if key not in self._copies or may_be_fake(self._copies[key]):  # which torch 2.4's export leaves here
            self._copies[key] = self._copies[_ORIGINAL_KEY].to(*key)
        return self._copies[key]

    def _rows_of(self, numbers: Tensor) -> Tensor:
        """Return the table's row for each atomic number: the last for one that is no element's."""
        return numbers.clamp(-1, len(SYMBOLS)) % (len(SYMBOLS) + 1)

    def _check_elements(self, graph: Graph, elements: Tensor) -> None:
        """Refuse the first of the (N, K) `elements`, which are on the host, that has no complete row."""
        is_known = torch.from_numpy(np.isfinite(self._table).all(1))
        known = is_known.index_select(0, self._rows_of(elements.flatten()))
        if not known.all():
            atom, rank = divmod(int((~known).nonzero()[0]), elements.shape[1])
            number, owner = int(elements[atom, rank]), int(graph.batch[atom])
            element = SYMBOLS[number] if 0 <= number < len(SYMBOLS) else f"number {number}"
            raise StructureError(
                f"Structure {graph.ids[owner]} has an atom of {element}, for which {self} has no complete "
                "row. Use a table that has one, or leave the structure out.",
                index=owner,
            )


def _number_of(element: object) -> int:
    if isinstance(element, Integral):
        return int(element)
    return int(atomic_numbers([str(element)])[0])


def _numbers_of(elements: Iterable[Any]) -> list[int]:
    if isinstance(elements, str):
        raise TypeError(f"The elements are the text {elements!r}, but must be a list, such as ['C', 'O'].")
    given = elements.tolist() if isinstance(elements, Tensor) else list(elements)
    numbers = list(map(_number_of, given))
    if not numbers or len(set(numbers)) < len(numbers) or not all(0 <= z < len(SYMBOLS) for z in numbers):
        raise ValueError(f"The elements are {given}, but must be symbols or atomic numbers, each given once.")
    return numbers
