"""Symmetric structures, an oracle for their classes, and a network that tells if a reduction is exact."""

from collections import defaultdict

import numpy as np
import torch
from torch import nn

from lazygraph import Structures
from lazygraph.potential import evaluate
from lazygraph.structures import concatenate
from tests.samples import copper, random_structure, single, supercell

KINDS = ("atom", "edge", "triplet")
MIRRORS_AND_AXES = [np.diag(signs) for signs in ([-1, 1, 1], [1, -1, -1], [-1, -1, -1], [1, 1, -1])]
MIRRORS_AND_AXES += [np.eye(3)[[1, 0, 2]], np.eye(3)[[1, 2, 0]], np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])]


def rutile():
    u = 0.3053
    fractions = [
        [0, 0, 0],
        [0.5, 0.5, 0.5],
        [u, u, 0],
        [-u, -u, 0],
        [0.5 + u, 0.5 - u, 0.5],
        [0.5 - u, 0.5 + u, 0.5],
    ]
    cell = np.diag([4.594, 4.594, 2.959])
    return single(fractions @ cell, cell).replace(numbers=[22, 22, 8, 8, 8, 8], ids=["rutile"])


def symmetric_structure(rng, pbc=(True, True, True)):
    """The orbits of a few random sites under a random group of a cube's operations, turned at random."""
    generators = [MIRRORS_AND_AXES[index] for index in rng.choice(len(MIRRORS_AND_AXES), 2)]
    group = {tuple(np.eye(3).ravel())}
    for _ in range(12):
        group |= {tuple((np.reshape(each, (3, 3)) @ step).ravel()) for each in group for step in generators}
    operations = np.reshape(sorted(group), (-1, 3, 3))
    num_sites = rng.integers(1, 4) if len(operations) <= 8 else 1
    fractions = np.concatenate([operations @ site for site in rng.uniform(0.05, 0.45, (num_sites, 3))])
    numbers = rng.integers(6, 9, num_sites).repeat(len(operations))
    cell = np.cbrt(14 * len(numbers)) * np.linalg.qr(rng.normal(size=(3, 3)))[0]
    order = rng.permutation(len(numbers))
    return single(fractions[order] @ cell, cell, pbc).replace(numbers=numbers[order])


def symmetric_batch(seed):
    """Crystals, a slab, a molecule, a supercell with a foreign atom, no atoms, and a random cell."""
    rng = np.random.default_rng(seed)
    doped = supercell(copper(), (2, 1, 1)).replace(numbers=[7] + [6] * 7)
    parts = [symmetric_structure(rng, pbc) for pbc in ([True] * 3, [True, True, False], [False] * 3)]
    parts += [rutile(), random_structure(rng, 0), doped, random_structure(rng, 3), copper()]
    return concatenate(parts).replace(ids=[f"symmetric-{index}" for index in range(len(parts))])


def rattled(structures, amplitude, seed=0):
    moves = np.random.default_rng(seed).normal(0, amplitude, structures.positions.shape)
    return structures.replace(positions=structures.positions + torch.from_numpy(moves))


def repeated(structure, repeats):
    return supercell(structure, repeats).replace(numbers=structure.numbers.repeat(int(np.prod(repeats))))


def sizes_of(graph):
    return len(graph.numbers), len(graph.distances), 0 if graph.cosines is None else len(graph.cosines)


def numbered(keys):
    numbers = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _refined(colours, ends, colours_between):
    around = defaultdict(list)
    for (start, stop), colour in zip(ends, colours_between, strict=True):
        around[start].append((0, colour))
        around[stop].append((1, colour))
    return numbered((colour, *sorted(around[member])) for member, colour in enumerate(colours))


def _with_ends(colours, ends, of_ends):
    return numbered((colour, of_ends[a], of_ends[b]) for colour, (a, b) in zip(colours, ends, strict=True))


def _levels(values):
    """For exact structures, whose values are equal to rounding or far apart."""
    ordered = np.sort(values.numpy())
    return np.searchsorted(ordered[1:][np.diff(ordered) > 1e-9], values.numpy(), "right").tolist()


def expected_classes(graph):
    """Colour refinement as the textbooks give it, without hashes."""
    pairs = graph.edge_index.T.tolist()
    triples = [] if graph.cosines is None else graph.triplet_index.T.tolist()
    atoms = numbered(zip(graph.batch.tolist(), graph.numbers.tolist(), strict=True))
    edges, triplets = _levels(graph.distances), _levels(graph.cosines) if triples else []
    while True:
        before = atoms, edges, triplets
        triplets = _with_ends(triplets, triples, edges)
        edges = _refined(_with_ends(edges, pairs, atoms), triples, triplets)
        atoms = _refined(atoms, pairs, edges)
        if (atoms, edges, triplets) == before:
            return before


def assert_sound(reduced, graph, tolerance=1e-4):
    """Each class's row stands for all its members, which have the same classes around them."""
    classes = [getattr(reduced, f"{kind}_class") for kind in KINDS[: 2 if graph.cosines is None else 3]]
    assert torch.equal(reduced.numbers[classes[0]], graph.numbers)
    assert torch.equal(reduced.batch[classes[0]], graph.batch)
    for kind, of in zip(KINDS, classes, strict=False):
        assert of.tolist() == numbered(of.tolist())
        assert torch.equal(getattr(reduced, f"{kind}_multiplicity"), of.bincount())
    names = ("edge_index", "distances"), ("triplet_index", "cosines")
    for (ends, values), owners, of in zip(names, classes, classes[1:], strict=False):
        whole_ends, whole_values = getattr(graph, ends), getattr(graph, values)
        assert torch.equal(getattr(reduced, ends)[:, of], owners[whole_ends])
        means, of = getattr(reduced, values), of.long()
        low, mean, high = (
            means.double().scatter_reduce(0, of, whole_values.double(), how, include_self=False)
            for how in ("amin", "mean", "amax")
        )
        assert (high - low <= tolerance).all()
        torch.testing.assert_close(means.double(), mean, rtol=4 * torch.finfo(means.dtype).eps, atol=1e-12)
        assert _refined(owners.tolist(), whole_ends.T.tolist(), of.tolist()) == owners.tolist()


class Network(nn.Module):
    """Random energies, from messages along and against both edges and triplets."""

    def __init__(self, seed=0, width=6, depth=2):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.elements = nn.Embedding(120, width)
            self.of_distance, self.of_cosine = nn.Linear(1, width), nn.Linear(1, width)
            self.layers = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(4 * depth))
            self.head = nn.Linear(width, 1)
        self.double()

    def forward(self, graph):
        atoms, edges = self.elements(graph.numbers), self.of_distance(graph.distances[:, None]).sin()
        triplets = None if graph.cosines is None else self.of_cosine(3 * graph.cosines[:, None]).sin()
        layers = iter(self.layers)

        def update(rows, first, second):
            return rows + next(layers)(torch.cat([rows, first, second], 1)).tanh()

        for _ in range(len(self.layers) // 4):
            if triplets is not None:
                triplets = update(triplets, *edges[graph.triplet_index])
                edges = update(
                    edges, *(graph.sum_triplets(triplets, end) / 12 for end in ("first", "second"))
                )
            edges = update(edges, *atoms[graph.edge_index])
            atoms = update(atoms, *(graph.sum_edges(edges, end) / 12 for end in ("centre", "neighbor")))
        return graph.sum_atoms(self.head(atoms))[:, 0]


def results_of(model, network, graph):
    """Return energies, forces, stresses, and the gradients of a loss against random forces."""
    energy, forces, stress = evaluate(model, graph, stress=True, create_graph=True)
    targets = torch.randn(forces.shape, generator=torch.Generator().manual_seed(0)).to(forces)
    loss = (forces - targets).square().sum()
    gradients = torch.autograd.grad(loss, list(network.parameters()), allow_unused=True)
    return energy, forces, stress, torch.cat([each.flatten() for each in gradients if each is not None])


def assert_same_physics(graph, seed=0):
    network = Network(seed).to(graph.device)
    energy, *derivatives = results_of(lambda whole: network(whole.reduce_symmetry()), network, graph)
    expected_energy, *expected = results_of(network, network, graph)
    torch.testing.assert_close(energy, expected_energy, rtol=0, atol=1e-7)
    for name, found, wanted in zip(("forces", "stress", "gradients"), derivatives, expected, strict=True):
        assert (found - wanted).norm() <= 1e-3 * wanted.norm(), name
        assert wanted.norm() > 0 or name == "stress"


def line_of_atoms(spacings):
    """A straight molecule."""
    places = np.cumsum([0, *spacings])
    return single(places[:, None] * [1, 0, 0])


def separate_pairs(distances) -> Structures:
    """One molecule of pairs that are 10 Å from each other."""
    return single([[[0, 10 * row, 0], [distance, 10 * row, 0]] for row, distance in enumerate(distances)])
