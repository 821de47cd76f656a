"""Dynamics in ASE with a torch model of the energy, which they conserve.

That takes `Radius` and an envelope that vanishes at its cutoff. Under `Nearest`, an edge comes or goes at
full strength whenever two neighbors change places, and the energy jumps.
"""

import argparse

import numpy as np
import torch
from ase import units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet
from torch import Tensor

from lazygraph import Graph, GraphBuilder, Nearest, Radius
from lazygraph.features import PolynomialEnvelope
from lazygraph.potential import Calculator

CUTOFF = 5.5
# Morse's potential for copper, from Girifalco and Weizer (1959): eV, 1/Å and Å.
DEPTH, STIFFNESS, BOND_LENGTH = 0.3429, 1.3588, 2.866


def morse(graph: Graph) -> Tensor:
    decay = torch.exp(STIFFNESS * (BOND_LENGTH - graph.distances))
    on_edges = DEPTH / 2 * decay * (decay - 2) * graph.edge_features["envelope"]
    return on_edges.new_zeros(graph.num_structures).index_add(0, graph.batch[graph.edge_index[0]], on_edges)


def morse_calculator(neighbors: Radius | Nearest) -> Calculator:
    features = {"envelope": PolynomialEnvelope(CUTOFF)}
    return Calculator(morse, GraphBuilder(neighbors, edge_features=features, dtype=torch.float64))


def energy_range(calculator: Calculator, steps: int) -> float:
    """Return how far the total energy of hot copper ranges, in meV an atom."""
    atoms = bulk("Cu", cubic=True).repeat(2)
    spread = np.sqrt(units.kB * 1000 * atoms.get_masses())[:, None]
    atoms.set_momenta(spread * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    atoms.calc = calculator
    totals = [atoms.get_total_energy() for _ in VelocityVerlet(atoms, timestep=units.fs).irun(steps)]
    return float(1000 * np.ptp(totals) / len(atoms))


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of 1 fs")
    steps = parser.parse_args(arguments).steps
    ranges = {}
    for rule in (Radius(CUTOFF), Nearest(14)):
        name = type(rule).__name__
        ranges[name] = energy_range(morse_calculator(rule), steps)
        print(f"{name}: the total energy ranges over {ranges[name]:.3f} meV an atom")
    return ranges


if __name__ == "__main__":
    main()
