"""ALIGNN's network on a `Graph`, with the state dicts of its three main models, and our own model.

Ours differs in how a node averages its messages. Each edge and triplet has a weight that fades to zero where
it leaves the graph, so the outputs are continuous. And a constant is added to the sum of the gates. Without
it, equal messages would average to themselves, and all structures of one element would look the same.
"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor, nn

from lazygraph.alignn.config import (
    ATOMWISE,
    CLASSIC,
    DTYPES,
    FADING_NEAREST,
    LAZYGRAPH,
    PURE,
    Config,
    ModelConfig,
)
from lazygraph.alignn.conv import Dense, EdgeGatedConv, Edges, Embedding, run_convolutions
from lazygraph.alignn.label_options import EXTRA_FEATURES
from lazygraph.alignn.scaling import Scaler
from lazygraph.engine.symmetry import tie_means
from lazygraph.graph import Graph
from lazygraph.labels import GPA_PER_EV_PER_CUBIC_ANGSTROM

# "out" (B, K) in the units of the user's labels, or a classifier's log-probabilities, and "embeddings"
# (B, hidden). Where the model has them, "atomwise" (N, ...) and "additional" (B, ...). On request, "forces"
# (N, 3) in eV/Å and "stress" (B, 3, 3) in GPa, tension positive.
Outputs = dict[str, Tensor]

# The name of the graph's atom features that the network reads.
ELEMENT_FEATURES = "element"
# The name of the extra field in which a graph may carry its `ReducedGraph`. That one then has the features.
REDUCED = "reduced"
# With `FADING_NEAREST`, the name of the atom feature that holds the distance of the k-th neighbor.
KTH_DISTANCE = "kth_distance"
# In Å: beyond the k-th neighbor, an edge fades over this length.
NEAREST_FADE = 0.1
# In Å: with `FADING_RADIUS`, edges and triplets fade over this length before their cutoffs.
_RADIUS_FADE = 1.5
# What our model adds to the sum of a node's gates. Twelve half-open gates sum to 6.
_GATE_CONSTANT = 4.0
# The last layers. `fc3` takes the place of `fc` in a model with extra features.
HEADS = ("fc", "fc3", "fc_atomwise", "fc_additional_output")
# With the link "log", ALIGNN's first prediction is the mean band gap of JARVIS-DFT, in eV.
_FIRST_PREDICTION = 0.7
# The universal screening function of Ziegler, Biersack and Littmark: a sum of c * exp(-d * x), as (c, d).
_SCREENING = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))
_SCREENING_LENGTH = 0.46850  # Å
_COULOMB_CONSTANT = 14.399645  # eV Å


class Alignn(nn.Module):
    """The model `lazygraph`, `alignn`, `alignn_atomwise` or `alignn_atomwise_pure`, as `config` names.

    Each structure gets what ALIGNN's class gives it in a batch of its own. Only batch norm, in training,
    looks at the others. Unless `fused`, the layers run in plain torch.
    """

    def __init__(self, config: Config, fused: bool = True) -> None:
        super().__init__()
        self.config = model = config.model
        self.uses_zbl, self.fused = config.uses_zbl, fused
        self.graph_options, self.penalty_in_energy = config.graph_options(), config.penalty_in_energy
        norm = nn.BatchNorm1d if model.name == CLASSIC else nn.LayerNorm
        width = model.hidden_features
        dense = partial(Dense, norm=norm, fused=fused)
        embedding = partial(Embedding, middle=model.embedding_features, width=width, norm=norm, fused=fused)
        conv = partial(EdgeGatedConv, width, norm=norm, fused=fused)
        if model.name == LAZYGRAPH:
            conv = partial(conv, constant=_GATE_CONSTANT)

        # The optimizer's saved state follows the order of these.
        self.atom_embedding = dense(model.atom_input_features, width)
        self.edge_embedding = embedding(0.0, 8.0, model.edge_input_features)
        self.angle_embedding = embedding(-1.0, 1.0, model.triplet_input_features)
        self.alignn_layers = nn.ModuleList(
            nn.ModuleDict({"node_update": conv(), "edge_update": conv()}) for _ in range(model.alignn_layers)
        )
        self.gcn_layers = nn.ModuleList(conv() for _ in range(model.gcn_layers))
        if model.takes_extra_features:
            joined = width + model.extra_features
            self.extra_feature_embedding = dense(model.extra_features, model.extra_features)
            self.fc3 = nn.Linear(joined, model.output_features)
            self.fc1, self.fc2 = dense(joined, joined), dense(joined, joined)
        if model.atomwise_output_features:
            self.fc_atomwise = nn.Linear(width, model.atomwise_output_features)
        if model.additional_output_features:
            self.fc_additional_output = nn.Linear(width, model.additional_output_features)
        self.fc = nn.Linear(width, model.num_outputs)
        if model.link == "log":
            self.fc.bias = nn.Parameter(torch.tensor(math.log(_FIRST_PREDICTION)))
        if model.name == PURE:  # ALIGNN fills it when it exports a model to LAMMPS.
            self.register_buffer("_species_table", torch.zeros(120, model.atom_input_features))
        self.to(DTYPES[config.dtype])
        self.scaler = Scaler(config.scaling, model.num_outputs)

    def forward(self, graph: Graph, with_forces: bool = False, with_stress: bool = False) -> Outputs:
        """Return the `Outputs`. Forces need gradients to be enabled, and the stress needs the forces."""
        vectors, distances, cosines = graph.vectors, graph.distances, graph.cosines
        if with_forces:
            vectors = vectors.detach().requires_grad_()
            distances = torch.linalg.vector_norm(vectors, dim=1)
            # Without lg_on_fly, the forces leave out how the angles change.
            if self.config.lg_on_fly and graph.triplet_index is not None:
                directions = vectors / distances.unsqueeze(1)
                first, second = (directions.index_select(0, edges) for edges in graph.triplet_index)
                cosines = -(first * second).sum(1)
        atoms = self._convolve(graph, distances, cosines)
        # What follows is cheap, and bfloat16 would round an energy to three digits.
        with torch.autocast(graph.device.type, enabled=False):
            outputs = self._read_out(graph, atoms.to(self.fc.weight.dtype))
            out = self.scaler.stretch(outputs["out"])
            out, energy = self._add_repulsion(graph, out, distances, with_forces)
            if with_forces:
                outputs |= self._differentiate(graph, energy, vectors, with_stress)
            return outputs | {"out": self.scaler.finish(graph, self._link(out))}

    def _convolve(self, graph: Graph, distances: Tensor, cosines: Tensor | None) -> Tensor:
        """Return the atoms' features after the last layer, computed once for each class if there are any."""
        if self.alignn_layers and cosines is None:
            raise ValueError("The model's alignn_layers need triplets. Build the graph with a LineGraph.")
        reduced = getattr(graph, REDUCED, None)
        if reduced is None:
            return self._run_layers(graph, distances, cosines)
        distances = tie_means(reduced.distances, distances, reduced.edge_class, reduced.edge_multiplicity)
        if cosines is not None:
            cosines = tie_means(reduced.cosines, cosines, reduced.triplet_class, reduced.triplet_multiplicity)
        return self._run_layers(reduced, distances, cosines).index_select(0, reduced.atom_class)

    def _run_layers(self, graph: Graph, distances: Tensor, cosines: Tensor | None) -> Tensor:
        bonds = Edges.of_atoms(graph)
        angles = Edges.of_line_graph(graph) if self.alignn_layers else None
        if self.config.name == LAZYGRAPH:
            self._fade(graph, distances, bonds, angles)
        # No variable holds the first features, so that they are freed once a layer has replaced them.
        return run_convolutions(
            self,
            bonds,
            angles,
            x=self.atom_embedding(graph.atom_features[ELEMENT_FEATURES], bonds.node_multiplicity),
            y=self._embed_distances(distances, bonds.multiplicity),
            z=None if angles is None else self.angle_embedding(cosines, angles.multiplicity),
        )

    def _fade(self, graph: Graph, distances: Tensor, bonds: Edges, angles: Edges | None) -> None:
        """Give the edges and the triplets weights that reach zero where they leave the graph."""
        options = self.graph_options
        if options["neighbor_strategy"] == FADING_NEAREST:
            cutoffs = graph.atom_features[KTH_DISTANCE][graph.edge_index].amax(0) + NEAREST_FADE
            weights = _cosine_step((cutoffs - distances) / NEAREST_FADE)
            _weigh(bonds, weights)
            if angles is not None:
                _weigh(angles, weights.index_select(0, angles.sources))
            return
        _weigh(bonds, _cosine_step((options["cutoff"] - distances) / _RADIUS_FADE))
        if angles is not None:
            weights = _cosine_step((options["three_body_cutoff"] - distances) / _RADIUS_FADE)
            _weigh(angles, weights.index_select(0, angles.sources) * weights.index_select(0, angles.targets))

    def _embed_distances(self, distances: Tensor, multiplicity: Tensor | None) -> Tensor:
        model = self.config
        if not model.use_cutoff_function:
            return self.edge_embedding(distances, multiplicity)
        envelope = _envelope(distances, model.inner_cutoff, model.exponent)
        if model.multiply_cutoff:
            return self.edge_embedding(distances, multiplicity) * envelope.unsqueeze(1)
        return self.edge_embedding(envelope, multiplicity)

    def _read_out(self, graph: Graph, atoms: Tensor) -> Outputs:
        """Return what the last layers give."""
        model = self.config
        outputs = {"embeddings": mean_over_atoms(graph, atoms)}
        if model.takes_extra_features:
            extra = graph.properties[EXTRA_FEATURES].reshape(graph.num_structures, -1).to(atoms.dtype)
            # ALIGNN embeds a copy for each atom, and so batch norm weighs a structure by its atoms.
            extra = mean_over_atoms(graph, self.extra_feature_embedding(extra[graph.batch]))
            outputs["out"] = self.fc3(self.fc2(self.fc1(torch.cat([outputs["embeddings"], extra], 1))))
        else:
            outputs["out"] = self.fc(outputs["embeddings"])
        if model.atomwise_output_features:
            outputs["atomwise"] = self.fc_atomwise(atoms)
        if model.additional_output_features:
            outputs["additional"] = self.fc_additional_output(outputs["embeddings"])
        return outputs

    def _add_repulsion(
        self, graph: Graph, out: Tensor, distances: Tensor, with_forces: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the energy whose gradient gives the forces. Both are (B, K).

        In ALIGNN, the penalty on short bonds is always in the second, but not always in the first.
        """
        model, num_atoms = self.config, graph.num_atoms.unsqueeze(1)
        energy = out * num_atoms if with_forces and model.energy_mult_natoms else out
        shows_penalty = model.name == ATOMWISE and not model.energy_mult_natoms
        if model.use_penalty and (with_forces or shows_penalty or self.penalty_in_energy):
            lengths = distances
            if model.name == ATOMWISE and model.use_cutoff_function and not model.multiply_cutoff:
                lengths = _envelope(distances, model.inner_cutoff, model.exponent)
            penalty = short_bond_penalty(model, graph, lengths)
            energy = energy + penalty
            if shows_penalty or self.penalty_in_energy:
                out = out + (penalty / num_atoms if model.energy_mult_natoms else penalty)
        if self.uses_zbl:
            zbl = _sum_over_edges(graph, _zbl(graph, distances, model.zbl_cutoff).unsqueeze(1))
            out, energy = out + zbl / num_atoms, energy + zbl
        return out, energy

    def _differentiate(self, graph: Graph, energy: Tensor, vectors: Tensor, with_stress: bool) -> Outputs:
        """Return the forces and the stress that the model is trained to give."""
        model, (centres, neighbors) = self.config, graph.edge_index
        scale = torch.full_like(energy, model.grad_multiplier)
        if model.force_mult_natoms:
            scale = scale * graph.num_atoms.unsqueeze(1)
        (pair_forces,) = torch.autograd.grad(energy, vectors, scale, create_graph=self.training)
        forces = _sum(pair_forces, neighbors, len(graph.numbers))
        if model.add_reverse_forces:
            forces = forces.index_add(0, centres, pair_forces, alpha=-1)
        if not with_stress:
            return {"forces": forces}
        virials = _sum_over_edges(graph, vectors.detach().unsqueeze(2) * pair_forces.unsqueeze(1))
        a, b, c = graph.cell.unbind(1)
        volumes = (a * torch.linalg.cross(b, c)).sum(1).abs()
        factors = -GPA_PER_EV_PER_CUBIC_ANGSTROM * model.stress_multiplier / volumes
        return {"forces": forces, "stress": virials * factors.view(-1, 1, 1)}

    def _link(self, out: Tensor) -> Tensor:
        if self.config.link != "identity":
            out = out.exp() if self.config.link == "log" else out.sigmoid()
        if not self.config.classification:
            return out
        if out.shape[1] == 1:  # A sigmoid is the softmax of zero and its argument.
            out = nn.functional.pad(out, (1, 0))
        return out.log_softmax(1)


def mean_over_atoms(graph: Graph, rows: Tensor) -> Tensor:
    """Return (B, C) from (N, C)."""
    return _sum(rows, graph.batch, graph.num_structures) / graph.num_atoms.unsqueeze(1)


def short_bond_penalty(model: ModelConfig, graph: Graph, lengths: Tensor) -> Tensor:
    """Return (B, 1): ALIGNN's penalty on each structure's edges, whose `lengths` are (E,)."""
    overlaps = (model.penalty_threshold - lengths).relu().unsqueeze(1)
    return model.penalty_factor * _sum_over_edges(graph, overlaps)


def _sum_over_edges(graph: Graph, rows: Tensor) -> Tensor:
    return _sum(rows, graph.batch.index_select(0, graph.edge_index[0]), graph.num_structures)


def _sum(rows: Tensor, owners: Tensor, size: int) -> Tensor:
    return rows.new_zeros(size, *rows.shape[1:]).index_add_(0, owners, rows)


def _weigh(edges: Edges, weights: Tensor) -> None:
    """Multiply the weights of the edges. Those of a reduced graph already count the members of a class."""
    edges.weights = weights if edges.weights is None else edges.weights * weights


def _cosine_step(values: Tensor) -> Tensor:
    """Return 0 below 0 and 1 above 1, joined by half a wave."""
    return 0.5 - 0.5 * torch.cos(math.pi * values.clamp(0, 1))


def _envelope(distances: Tensor, cutoff: float, p: int) -> Tensor:
    """Return DimeNet's polynomial, which falls smoothly from 1 to 0 at the cutoff."""
    t = (distances / cutoff).clamp(max=1)
    return 1 - t**p * ((p + 1) * (p + 2) / 2 - t * (p * (p + 2) - p * (p + 1) / 2 * t))


def _zbl(graph: Graph, distances: Tensor, cutoff: float) -> Tensor:
    """Return (E,) in eV: half of the screened Coulomb repulsion between each edge's nuclei."""
    charges = graph.numbers.to(distances.dtype)[graph.edge_index]
    reduced = distances * (charges**0.23).sum(0) / _SCREENING_LENGTH
    screening = sum(share * torch.exp(-rate * reduced) for share, rate in _SCREENING)
    coulomb = _COULOMB_CONSTANT * charges.prod(0) / distances
    return coulomb * screening * _envelope(distances, cutoff, 4) / 2
