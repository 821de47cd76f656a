"""Which pairs of atoms are edges, and which pairs of edges are triplets. Lengths are in Å."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from lazygraph.errors import check_choice, check_length, check_whole_number
from lazygraph.structures.elements import NUMBERS, SYMBOLS

__all__ = ["LineGraph", "Nearest", "Radius", "Voronoi"]

MAX_K = 1024


@dataclass(frozen=True)
class Radius:
    """Every pair with `min_distance < d <= cutoff + 1e-8`. Every edge has its reverse.

    Attributes:
        pairs: gives pairs of elements a cutoff of their own, as in `{("Cl", "Cl"): 4.5}`. Elements are
            symbols or atomic numbers, in either order. The pairs that are not listed have `cutoff`.
    """

    cutoff: float
    _: KW_ONLY
    pairs: Mapping[tuple[Any, Any], float] | None = field(default=None, hash=False)
    min_distance: float = 1e-8

    def __post_init__(self) -> None:
        check_length("cutoff", self.cutoff)
        if self.pairs is not None:
            object.__setattr__(self, "pairs", _read_pairs(self.pairs) or None)
        _check_min_distance(self.min_distance, self._shortest_cutoff())

    def _shortest_cutoff(self) -> float:
        return min([self.cutoff, *(self.pairs or {}).values()])


@dataclass(frozen=True)
class Nearest:
    """Each atom's `k` nearest neighbors, or all there are if fewer.

    Attributes:
        k: from 1 to 1,024.
        cutoff: caps the distance, which is otherwise unlimited.
        ties: "keep" adds the neighbors within `tie_tolerance` of the k-th, so that the graph does not depend
            on rotation or atom order. "cut" keeps the first `k` by distance, atom and shift.
        symmetric: adds each missing reverse edge, so degrees can exceed `k`.
        min_distance: pairs this close are not edges, and do not count towards `k`.
    """

    k: int
    _: KW_ONLY
    cutoff: float | None = None
    ties: Literal["keep", "cut"] = "keep"
    tie_tolerance: float = 1e-4
    symmetric: bool = True
    min_distance: float = 1e-8

    def __post_init__(self) -> None:
        check_whole_number("k", self.k, highest=MAX_K)
        if self.cutoff is not None:
            check_length("cutoff", self.cutoff)
        check_choice("ties", self.ties, ("keep", "cut"))
        check_length("tie_tolerance", self.tie_tolerance, allow_zero=True)
        check_choice("symmetric", self.symmetric, (True, False))
        _check_min_distance(self.min_distance, self.cutoff or math.inf)


@dataclass(frozen=True)
class Voronoi:
    """Every pair whose Voronoi cells share a face of more than `min_area`, in Å².

    The graph gets `face_areas`. Every edge has its reverse, with the same area. All axes must be periodic.
    """

    min_area: float = 1e-6

    def __post_init__(self) -> None:
        area: object = self.min_area
        if not isinstance(area, Real) or isinstance(area, bool) or not 0 <= float(area) < math.inf:
            raise ValueError(f"min_area is {area!r}, but must be a finite area in Å², zero or more.")


@dataclass(frozen=True)
class LineGraph:
    """Pairs of edges `a = i -> j` and `b = j -> k`.

    Attributes:
        cutoff: both edges are at most this long; None admits all.
        exclude: "reverse" drops the `b` that leads back along `a`, image included. "same" drops `b = a`,
            as DGL does. None drops nothing.
    """

    cutoff: float | None = None
    _: KW_ONLY
    exclude: Literal["reverse", "same"] | None = "reverse"

    def __post_init__(self) -> None:
        if self.cutoff is not None:
            check_length("cutoff", self.cutoff)
        check_choice("exclude", self.exclude, ("reverse", "same", None))


def _read_pairs(pairs: object) -> dict[tuple[str, str], float]:
    """Return a copy whose keys are two symbols, the lighter element first."""
    example = 'as in {("Cl", "Cl"): 4.5}'
    if not isinstance(pairs, Mapping):
        raise ValueError(f"pairs is {pairs!r}, but must map pairs of elements to cutoffs, {example}.")
    cutoffs: dict[tuple[str, str], float] = {}
    for pair, cutoff in pairs.items():
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ValueError(f"pairs has the key {pair!r}, but each key must be two elements, {example}.")
        check_length(f"pairs[{pair!r}]", cutoff)
        lighter, heavier = sorted(map(_atomic_number, pair))
        earlier = cutoffs.setdefault((SYMBOLS[lighter], SYMBOLS[heavier]), float(cutoff))
        if earlier != float(cutoff):
            raise ValueError(
                f"pairs gives {pair!r} two cutoffs, {earlier} and {cutoff}. A pair has one cutoff, in either "
                "order, so list it once."
            )
    return cutoffs


def _atomic_number(element: object) -> int:
    if isinstance(element, str) and element in NUMBERS:
        return NUMBERS[element]
    if isinstance(element, Integral) and not isinstance(element, bool) and 0 <= int(element) < len(SYMBOLS):
        return int(element)
    raise ValueError(
        f'pairs names {element!r}, which is no element. Use a symbol such as "Cl", or a number such as 17.'
    )


def _check_min_distance(min_distance: float, cutoff: float) -> None:
    check_length("min_distance", min_distance, allow_zero=True)
    if min_distance >= cutoff:
        raise ValueError(
            f"min_distance is {min_distance}, which leaves no pair within the cutoff of {cutoff}."
        )
