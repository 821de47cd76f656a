"""Molecular dynamics whose whole step, the neighbor search included, is one CUDA graph.

The search runs at every step, into tensors of a fixed capacity. When the atoms outgrow it, the run goes back
to its last checked state and captures a larger step. Without a GPU the same step runs uncaptured.
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lazygraph import Graph, GraphBuilder, GraphTooLargeError, Radius, Structures
from lazygraph.features import PolynomialEnvelope
from lazygraph.potential import evaluate

CUTOFF = 5.5
# Morse's potential for copper, from Girifalco and Weizer (1959): eV, 1/Å and Å.
DEPTH, STIFFNESS, BOND_LENGTH = 0.3429, 1.3588, 2.866
# In eV fs²/Å², fs and eV/K.
MASS, TIME_STEP, BOLTZMANN = 63.546 * 103.643, 2.0, 8.6173e-5
# The host waits for the GPU only this often.
STEPS_BETWEEN_CHECKS = 20
HEADROOM = 1.02

BUILD = GraphBuilder(Radius(CUTOFF), dtype=torch.float64)
ENVELOPE = PolynomialEnvelope(CUTOFF)


def morse(graph: Graph) -> Tensor:
    """Return the energy of each structure. It knows nothing of the padding."""
    decay = torch.exp(STIFFNESS * (BOND_LENGTH - graph.distances))
    on_edges = DEPTH / 2 * decay * (decay - 2) * ENVELOPE(graph)
    return on_edges.new_zeros(graph.num_structures).index_add(0, graph.batch[graph.edge_index[0]], on_edges)


class Dynamics:
    """Position Verlet. All that changes lives in `state`, which a captured step updates in place."""

    def __init__(self, structures: Structures, velocities: Tensor) -> None:
        self.structures = structures
        self.state = torch.stack([structures.positions, velocities])
        self.max_edges, self.captures = 0, 0
        self._grow()

    def step(self) -> Graph:
        positions, velocities = self.state
        halfway = positions + TIME_STEP / 2 * velocities
        graph = BUILD.padded(self.structures.replace(positions=halfway), max_edges=self.max_edges)
        forces = evaluate(morse, graph).forces[:-1]  # the last atom is the padding
        velocities = velocities + TIME_STEP / MASS * forces
        moved = torch.stack([halfway + TIME_STEP / 2 * velocities, velocities])
        # A step that does not fit gives NaN. The atoms then stand still, so the last graph tells why.
        self.state.copy_(torch.where(moved.isnan().any(), self.state, moved))
        return graph

    def run(self, steps: int) -> None:
        checked = self.state.clone()
        while True:
            for _ in range(steps):
                graph = self._advance()
            try:
                return graph.check()
            except GraphTooLargeError:
                self._grow()
                self.state.copy_(checked)

    def total_energy(self) -> float:
        positions, velocities = self.state
        potential = morse(BUILD(self.structures.replace(positions=positions))).sum()
        return float(potential + MASS / 2 * velocities.square().sum())

    def _grow(self) -> None:
        needed = int(BUILD.count(self.structures.replace(positions=self.state[0])).num_edges.sum())
        self.max_edges = round(HEADROOM * max(needed, self.max_edges)) + 1
        self.captures += 1
        self._advance: Callable[[], Graph] = self._capture() if self.state.is_cuda else self.step

    def _capture(self) -> Callable[[], Graph]:
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            graph = self.step()

        def replay() -> Graph:
            captured.replay()
            return graph

        return replay


def hot_copper(repeats: int, kelvin: float) -> tuple[Structures, Tensor]:
    """Return a crystal and its velocities. Heat brings the next shell of neighbors within the cutoff."""
    corners = np.indices((repeats,) * 3).reshape(3, -1, 1).transpose(1, 2, 0)
    sites = (corners + np.array([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]])).reshape(-1, 3)
    length, count = 3.615, len(sites)
    structures = Structures(
        [29] * count, length * sites, [length * repeats * np.eye(3)], [[True] * 3], [0, count]
    )
    velocities = np.random.default_rng(0).normal(0, np.sqrt(BOLTZMANN * kelvin / MASS), (count, 3))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return structures.to(device), torch.tensor(velocities, device=device)


def main(arguments: list[str] | None = None) -> tuple[Dynamics, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=25, help=f"of {STEPS_BETWEEN_CHECKS} steps each")
    parser.add_argument("--repeats", type=int, default=4, help="cubic cells along each axis")
    options = parser.parse_args(arguments)
    dynamics = Dynamics(*hot_copper(options.repeats, kelvin=3000))
    totals = [dynamics.total_energy()]
    for _ in range(options.checks):
        dynamics.run(STEPS_BETWEEN_CHECKS)
        totals.append(dynamics.total_energy())
    drift = float(1000 * np.ptp(totals) / len(dynamics.structures.numbers))
    print(f"The capacity grew {dynamics.captures - 1} times, to {dynamics.max_edges:,} edges.")
    print(f"The total energy ranged over {drift:.3f} meV an atom.")
    return dynamics, drift


if __name__ == "__main__":
    main()
