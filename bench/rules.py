"""Times Voronoi edges and pair cutoffs on real data, on one thread. Needs `pip install freud-analysis`."""

import itertools
from collections.abc import Iterator
from functools import partial

import freud
import numpy as np
import torch
from pymatgen.analysis.local_env import VoronoiNN
from pymatgen.io.ase import AseAtomsAdaptor

from bench.common import best_seconds, print_table
from bench.engine import BATCH_SIZE, LARGE_CELL, SMALL_CELL, Row, read_sample, supercell
from lazygraph import GraphBuilder, Radius, Structures, Voronoi
from lazygraph.benchmark.measure import Work, one_pass
from lazygraph.benchmark.workload import split_batches

VORONOI = GraphBuilder(Voronoi(), device="cpu", threads=1)
# pymatgen takes a good part of a second for each.
PYMATGEN_CRYSTALS = 32


def cpu_times(work: dict[str, Work], count: int = 1, rounds: int = 5) -> dict[str, float]:
    """Return the least CPU time of each piece of work, in turns, in µs for each of `count` structures."""
    least = best_seconds(work.values(), rounds)
    return {name: 1e6 * seconds / count for name, seconds in zip(work, least, strict=True)}


def in_batches(build: GraphBuilder, structures: Structures) -> Work:
    return one_pass(build, split_batches(structures, BATCH_SIZE))


def freud_system(structure: Structures) -> tuple[freud.box.Box, np.ndarray]:
    """Return a reduced cell in the triangular form that freud needs, and the wrapped atoms."""
    atoms = structure.to_ase()[0]
    atoms.set_cell(atoms.cell.minkowski_reduce()[0])
    triangle = np.linalg.cholesky(atoms.cell.array @ atoms.cell.array.T)
    box = freud.box.Box.from_matrix(triangle.T)
    return box, box.wrap((atoms.get_scaled_positions() - 0.5) @ triangle)


def against_freud(name: str, structures: Structures) -> Row:
    peer, systems = freud.locality.Voronoi(), [freud_system(structure) for structure in structures]
    area = sum(peer.compute(system).nlist.weights.sum(dtype=float) for system in systems)
    areas = VORONOI(structures).face_areas
    assert areas is not None
    np.testing.assert_allclose(area, areas.double().sum(), rtol=1e-4)
    work = {"ours": in_batches(VORONOI, structures), "freud": one_pass(peer.compute, systems)}
    times = cpu_times(work, len(structures), rounds=3)
    return Row(f"`Voronoi()`, {name}", "freud", times["ours"], times["freud"])


def against_pymatgen() -> Row:
    crystals, peer = read_sample("crystals")[:PYMATGEN_CRYSTALS], VoronoiNN(compute_adj_neighbors=False)
    theirs = [AseAtomsAdaptor.get_structure(atoms) for atoms in crystals.to_ase()]
    work = {
        "ours": in_batches(VORONOI, crystals),
        "pymatgen": one_pass(peer.get_all_voronoi_polyhedra, theirs),
    }
    times = cpu_times(work, len(crystals), rounds=2)
    return Row("`Voronoi()`, crystals", "pymatgen's `VoronoiNN`", times["ours"], times["pymatgen"])


def scaling() -> Row:
    small, large = supercell(SMALL_CELL), supercell(LARGE_CELL)
    times = cpu_times({"large": partial(VORONOI, large), "small": partial(VORONOI, small)})
    work = f"`Voronoi()`, one cell of {len(large.numbers):,} atoms"
    against = f"the time for {len(small.numbers):,} atoms"
    return Row(work, against, times["large"] / 1e3, times["small"] / 1e3, "ms", is_growth=True)


def pair_cutoffs(name: str, structures: Structures) -> Iterator[Row]:
    """Time rules with `pairs` against plain `Radius(5)`. The fewer edges one drops, the slower it is."""
    pairs = itertools.combinations_with_replacement(range(1, 119), 2)
    rules = {
        "plain": Radius(5),
        "O–O within 4 Å and others within 5": Radius(5, pairs={("O", "O"): 4}),
        "all pairs listed, from 4 to 5 Å": Radius(5, pairs={pair: 5 - sum(pair) % 6 / 5 for pair in pairs}),
        "O–O within 5 Å and others within 3": Radius(3, pairs={("O", "O"): 5}),
    }
    builders = {title: GraphBuilder(rule, device="cpu", threads=1) for title, rule in rules.items()}
    work = {title: in_batches(build, structures) for title, build in builders.items()}
    times = cpu_times(work, len(structures), rounds=30)
    plain = times.pop("plain")
    for title, ours in times.items():
        yield Row(f"{title}, {name}", "`Radius(5)`", ours, plain, is_growth=True)


def main() -> None:
    torch.set_num_threads(1)
    freud.parallel.set_num_threads(1)
    slabs = read_sample("slabs")
    rows = [
        against_freud("crystals", read_sample("crystals")),
        against_freud("MOFs", read_sample("mofs")),
        against_freud("slabs with their vacuum", slabs.replace(pbc=torch.ones_like(slabs.pbc))),
        against_pymatgen(),
        scaling(),
        *pair_cutoffs("crystals", read_sample("crystals")),
        *pair_cutoffs("MOFs", read_sample("mofs")),
    ]
    title = f"CPU times for one structure, on one thread, in batches of {BATCH_SIZE}."
    print_table(title, [row.cells() for row in rows])


if __name__ == "__main__":
    main()
