"""Train a small force field on forces, with noise as augmentation."""

import argparse

import torch
from alloys import rattled_alloys
from torch import Tensor, nn

import lazygraph
from lazygraph import Graph, GraphBuilder, Loader, Radius
from lazygraph.features import BesselBasis, PolynomialEnvelope
from lazygraph.potential import evaluate
from lazygraph.transforms import Rattle

CUTOFF = 4.5


class ForceField(nn.Module):
    """Each atom's energy follows from a sum over its neighbors. The basis learns, so it lives here."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.element = nn.Embedding(119, width)
        self.basis = BesselBasis(CUTOFF, 8, learnable=True)
        self.radial = nn.Sequential(nn.Linear(self.basis.size, width), nn.SiLU(), nn.Linear(width, width))
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, graph: Graph) -> Tensor:
        centres, neighbors = graph.edge_index
        atoms = self.element(graph.numbers)
        messages = (
            atoms[neighbors] * self.radial(self.basis(graph)) * graph.edge_features["envelope"][:, None]
        )
        energies = self.readout(atoms.index_add(0, centres, messages))[:, 0]
        return energies.new_zeros(graph.num_structures).index_add(0, graph.batch, energies)


def force_errors(model: ForceField, graph: Graph) -> Tensor:
    return evaluate(model, graph, create_graph=model.training).forces - graph.atom_properties["forces"]


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="structures with forces; by default, generated alloys")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--noise", type=float, default=0.002, help="in Å; small, as the labels do not follow")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    structures = lazygraph.load(options.source, primitive=False) if options.source else rattled_alloys(80)
    train, held_out = torch.utils.data.random_split(structures, [0.8, 0.2])
    build = GraphBuilder(
        Radius(CUTOFF),
        edge_features={"envelope": PolynomialEnvelope(CUTOFF)},
        defer_features=True,
        transforms=[Rattle(options.noise)],
    )
    training = Loader(train, build, batch_size=8, shuffle=True)
    evaluation = Loader(held_out, build.without_transforms(), batch_size=64)

    model = ForceField().to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    history = []
    for epoch in range(options.epochs):
        model.train()
        for graph in training:
            optimizer.zero_grad()
            force_errors(model, graph).square().mean().backward()
            optimizer.step()
        model.eval()
        history.append(float(torch.cat([force_errors(model, graph) for graph in evaluation]).abs().mean()))
        print(f"epoch {epoch + 1}: held-out forces are off by {history[-1]:.3f} eV/Å")
    return history


if __name__ == "__main__":
    main()
