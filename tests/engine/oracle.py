"""The rules by brute force in float64 NumPy, sharing no code with the engine."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest

from lazygraph import Radius, Voronoi
from lazygraph.engine.job import RadiusBetweenAtoms
from lazygraph.structures import GEOMETRY
from lazygraph.structures.elements import SYMBOLS

SLACK = 1e-8


class Expected(NamedTuple):
    edges: np.ndarray  # (E, 6) sorted rows of centre, neighbor, shift, and 1 for a repeated copy
    vectors: np.ndarray
    areas: np.ndarray | None
    triplets: np.ndarray | None  # (T, 2) sorted
    num_edges: list
    num_triplets: list


def short_basis(vectors):
    """Whole-number combinations of `vectors` that span the same lattice, found by trying all small steps."""
    steps = np.eye(len(vectors), dtype=np.int64)
    improved = True
    while improved:
        improved = False
        for row in range(len(steps)):
            others = np.delete(steps, row, axis=0)
            nearest = np.linalg.lstsq((others @ vectors).T, steps[row] @ vectors, rcond=None)[0].round()
            for nudge in itertools.product((0, -1, 1), repeat=len(others)):
                trial = steps[row] - (nearest + nudge).astype(np.int64) @ others
                if np.linalg.norm(trial @ vectors) < 0.999 * np.linalg.norm(steps[row] @ vectors):
                    steps[row], improved = trial, True
    return steps


def offsets(shifts, cell):
    return (shifts[:, :1] * cell[0] + shifts[:, 1:2] * cell[1]) + shifts[:, 2:] * cell[2]


def lengths(vectors):
    x, y, z = vectors.T
    return np.sqrt((x * x + y * y) + z * z)


def polygon_area(corners, normal):
    """Of a convex polygon whose corners come in any order."""
    x, y = np.linalg.svd(normal[None])[2][1:] @ (corners - corners.mean(0)).T
    order = np.argsort(np.arctan2(y, x))
    return (x[order] @ np.roll(y[order], -1) - y[order] @ np.roll(x[order], -1)) / 2


class Crystal:
    def __init__(self, numbers, positions, cell, pbc):
        self.numbers, self.positions, self.cell = numbers, positions, cell
        self.areas = {}
        self.steps = short_basis(cell[pbc]) @ np.eye(3, dtype=np.int64)[pbc]
        self.dual = np.linalg.pinv(self.steps @ cell) if pbc.any() else np.zeros((3, 0))

    def neighbors(self, centre, radius, rule):
        """Rows of (neighbor, shift) and their distances, nearest first."""
        reach = [int(radius * np.linalg.norm(column) + 0.51) for column in self.dual.T]
        images = np.array(list(itertools.product(*(range(-n, n + 1) for n in reach))), dtype=np.int64)
        closest = -((self.positions - self.positions[centre]) @ self.dual).round().astype(np.int64)
        shifts = ((closest[:, None] + images) @ self.steps).reshape(-1, 3)
        atoms = np.arange(len(self.positions)).repeat(len(images))
        here, there, offset = self.positions[centre], self.positions[atoms], offsets(shifts, self.cell)
        distances = lengths(
            (offset + there) - here if getattr(rule, "shift_first", False) else (there - here) + offset
        )
        found = (distances > rule.min_distance) & (distances <= radius)
        rows, distances = np.column_stack([atoms, shifts])[found], distances[found]
        order = np.lexsort((*rows.T[::-1], distances))
        return rows[order], distances[order]

    def faces(self, centre):
        """The area of each face by (neighbor, shift), from Qhull's cell among ever more neighbors."""
        radius, spatial = 6.0, pytest.importorskip("scipy.spatial")
        while True:
            radius *= 1.5
            rows = self.neighbors(centre, radius, Radius(radius))[0]
            vectors = self.positions[rows[:, 0]] - self.positions[centre] + offsets(rows[:, 1:], self.cell)
            walls = 2 * radius * np.concatenate([np.eye(3), -np.eye(3)])
            points = np.concatenate([vectors, walls])
            planes = np.column_stack([points, -(points**2).sum(1) / 2])
            cell = spatial.HalfspaceIntersection(planes, np.zeros(3))
            if 2 * lengths(cell.intersections).max() < radius:
                break
        corners = defaultdict(list)
        for corner, faces in zip(cell.intersections, cell.dual_facets, strict=True):
            for face in faces:
                corners[face].append(corner)
        return {
            tuple(rows[face]): polygon_area(np.array(each), vectors[face]) for face, each in corners.items()
        }

    def selected(self, centre, rule):
        if isinstance(rule, Voronoi):
            self.areas[centre] = self.faces(centre)
            return np.array([row for row, area in self.areas[centre].items() if area > rule.min_area])
        cap = np.inf if rule.cutoff is None else rule.cutoff + SLACK
        if isinstance(rule, Radius) and rule.pairs:
            rows, distances = self.neighbors(centre, max(rule.cutoff, *rule.pairs.values()) + SLACK, rule)
            pairs = [sorted(self.numbers[[centre, atom]]) for atom in rows[:, 0]]
            cutoffs = [rule.pairs.get((SYMBOLS[a], SYMBOLS[b]), rule.cutoff) for a, b in pairs]
            return rows[distances <= np.array(cutoffs) + SLACK]
        if isinstance(rule, Radius):
            rows = self.neighbors(centre, cap, rule)[0]
            return rows[rows[:, 0] != centre] if isinstance(rule, RadiusBetweenAtoms) else rows
        radius = min(4.0, cap) if len(self.steps) else cap
        while True:
            rows, distances = self.neighbors(centre, radius, rule)
            bound = distances[rule.k - 1] + rule.tie_tolerance if len(rows) >= rule.k else np.inf
            if bound <= radius or radius == cap:
                return rows[: rule.k] if rule.ties == "cut" else rows[distances <= bound]
            radius = min(2 * radius, cap)

    def edges(self, rule):
        selected = {(i, *row) for i in range(len(self.positions)) for row in self.selected(i, rule).tolist()}
        edges = [(*edge, 0) for edge in selected]
        repeats = getattr(rule, "repeats", "never")
        for i, j, a, b, c in selected if getattr(rule, "symmetric", False) else ():
            reverse = (j, i, -a, -b, -c)
            if reverse not in selected or repeats == "always" or (repeats == "own_images" and i == j):
                edges.append((*reverse, int(repeats != "never")))
        return np.array(sorted(edges), dtype=np.int64).reshape(-1, 6)


def triplets_of(edges, distances, line_graph):
    short = np.flatnonzero(distances <= (line_graph.cutoff or np.inf) + SLACK)
    found = [np.zeros((0, 2), dtype=np.int64)]
    for middle in np.unique(edges[short, 1]):
        arriving, leaving = short[edges[short, 1] == middle], short[edges[short, 0] == middle]
        first, second = arriving.repeat(len(leaving)), np.tile(leaving, len(arriving))
        leads_back = (edges[second, 1] == edges[first, 0]) & (edges[second, 2:5] == -edges[first, 2:5]).all(
            axis=1
        )
        dropped = {"reverse": leads_back, "same": first == second, None: first < 0}[line_graph.exclude]
        found.append(np.column_stack([first, second])[~dropped])
    triplets = np.concatenate(found)
    return triplets[np.lexsort(triplets.T[::-1])]


_known = {}


def expected_graph(structures, rule, line_graph):
    """Remembered, as every back end asks for the same."""
    arrays = [getattr(structures, name).numpy(force=True) for name in GEOMETRY]
    key = (rule, line_graph, *(array.tobytes() for array in arrays))
    if key not in _known:
        _known[key] = _solve(*arrays, rule, line_graph)
    return _known[key]


def _solve(numbers, positions, cells, pbc, ptr, rule, line_graph):
    edges, vectors, triplets = (
        [np.zeros((0, 6), dtype=np.int64)],
        [np.zeros((0, 3))],
        [np.zeros((0, 2), dtype=np.int64)],
    )
    areas = []
    for begin, end, cell, periodic in zip(ptr[:-1], ptr[1:], cells, pbc, strict=True):
        crystal = Crystal(numbers[begin:end], positions[begin:end], cell, periodic)
        found = crystal.edges(rule)
        if isinstance(rule, Voronoi):
            areas += [crystal.areas[row[0]][tuple(row[1:5])] for row in found]
        found[:, :2] += begin
        vectors.append((positions[found[:, 1]] - positions[found[:, 0]]) + offsets(found[:, 2:5], cell))
        local = triplets_of(found, lengths(vectors[-1]), line_graph) if line_graph else triplets[0]
        triplets.append(local + sum(map(len, edges)))
        edges.append(found)
    return Expected(
        np.concatenate(edges),
        np.concatenate(vectors),
        np.array(areas) if isinstance(rule, Voronoi) else None,
        np.concatenate(triplets) if line_graph else None,
        [len(part) for part in edges[1:]],
        [len(part) for part in triplets[1:]],
    )
