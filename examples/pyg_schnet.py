"""Train PyG's SchNet on crystals: python examples/pyg_schnet.py [frames.extxyz]

It learns energies and forces. Without a file it learns those of EMT, for shaken cells of copper and gold.
"""

import argparse

import numpy as np
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from torch import Tensor, nn
from torch.utils.data import random_split
from torch_geometric.nn.models import SchNet

import lazygraph
from lazygraph import Graph, GraphBuilder, Loader, Radius, Structures
from lazygraph.potential import evaluate

CUTOFF = 4.5


class PeriodicSchNet(nn.Module):
    """PyG's own SchNet, which asks its `interaction_graph` for edges. The usual one knows no cell."""

    def __init__(self) -> None:
        super().__init__()
        self.edges: list[tuple[Tensor, Tensor]] = []
        self.schnet = SchNet(32, 32, 2, num_gaussians=24, cutoff=CUTOFF, interaction_graph=self.take_edges)

    def take_edges(self, positions: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        return self.edges.pop()

    def forward(self, graph: Graph) -> Tensor:
        """Return (B,) energies."""
        batch = graph.to_pyg()
        # Every edge has its reverse and SchNet reads only lengths, so the direction of messages is no matter.
        self.edges = [(batch.edge_index, batch.distances)]
        return self.schnet(batch.z, batch.pos, batch.batch)[:, 0]


def shaken_crystals(count: int = 96) -> Structures:
    rng, frames = np.random.default_rng(0), []
    for _ in range(count):
        atoms = bulk("Cu", a=rng.uniform(3.7, 4.0), cubic=True)
        atoms.symbols[rng.random(4) < 0.5] = "Au"
        atoms.rattle(0.1, rng=rng)
        emt = EMT()
        labels = {"energy": emt.get_potential_energy(atoms), "forces": emt.get_forces(atoms)}
        atoms.calc = SinglePointCalculator(atoms, **labels)
        frames.append(atoms)
    return Structures.from_objects(frames)


def main() -> tuple[float, float]:
    """Return the mean absolute error of held-out forces: the model's, and that of guessing zero."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source", nargs="?", help="anything that lazygraph.load reads, with energy and forces"
    )
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    frames = lazygraph.load(options.source, primitive=False) if options.source else shaken_crystals()
    torch.manual_seed(0)
    seen, held_out = random_split(frames, [0.9, 0.1])
    mean = float((frames.properties["energy"] / frames.num_atoms)[seen.indices].mean())
    error_of_zero = float(frames[held_out.indices].atom_properties["forces"].abs().mean())

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    build = GraphBuilder(Radius(CUTOFF), device=device)
    model = PeriodicSchNet().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)

    def errors(graph: Graph, training: bool = False) -> tuple[Tensor, Tensor]:
        """Return those of the energies, in eV an atom, and of the forces."""
        energy, forces, _ = evaluate(model, graph, create_graph=training)
        of_energies = (energy - graph.properties["energy"]) / graph.num_atoms + mean
        return of_energies.abs(), (forces - graph.atom_properties["forces"]).abs()

    for epoch in range(options.epochs):
        for graph in Loader(seen, build, batch_size=8, shuffle=True):
            of_energies, of_forces = errors(graph, training=True)
            optimizer.zero_grad()
            (0.1 * of_energies.mean() + of_forces.mean()).backward()
            optimizer.step()
        error = float(torch.cat([errors(graph)[1] for graph in Loader(held_out, build, batch_size=8)]).mean())
        print(f"epoch {epoch + 1}: held-out error {error:.3f} eV/Å, against {error_of_zero:.3f} for zero")
    return error, error_of_zero


if __name__ == "__main__":
    main()
