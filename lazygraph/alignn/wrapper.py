"""ALIGNN's other models and layers: its own classes, unchanged, behind the call of our network."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lazygraph.alignn.batches import batch_maker, fields_of
from lazygraph.alignn.config import ATOMWISE, DTYPES, EALIGNN, PURE, SMOOTH, Config
from lazygraph.alignn.model import ELEMENT_FEATURES, Outputs, mean_over_atoms, short_bond_penalty
from lazygraph.alignn.model_inputs import alignns_strategy
from lazygraph.alignn.scaling import Scaler
from lazygraph.errors import LazygraphError, StructureError, needs_extra
from lazygraph.graph import Graph
from lazygraph.graph.dgl import import_dgl

# Each lies in a module of its model's name.
_CLASSES = {
    ATOMWISE: "ALIGNNAtomWise",
    PURE: "ALIGNNAtomWisePure",
    SMOOTH: "ALIGNNAtomWisePureSmooth",
    EALIGNN: "eALIGNNAtomWise",
}
# Our name and ALIGNN's for the outputs that a model may lack.
_OUTPUTS = (("atomwise", "atomwise_pred"), ("additional", "additional"), ("stress", "stresses"))


class Wrapper(nn.Module):
    """Calls ALIGNN's class, on one structure at a time where it would mix those of a batch."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = model = config.model
        self.uses_zbl, self.strategy = config.uses_zbl, alignns_strategy(config)
        # The other classes show the penalty in their output themselves, with the settings that we train.
        self.adds_penalty = config.penalty_in_energy and model.is_pure and not model.mlp_first
        if model.moves_atoms and config.dtype != "float32":
            raise LazygraphError(f"This {model.name} computes positions in float32. Set dtype to float32.")
        if model.name == EALIGNN and model.classification:
            raise LazygraphError(f"{EALIGNN} gives no probabilities of classes. Name {ATOMWISE} instead.")
        if model.mlp_first and model.classification:
            raise LazygraphError(f"With mlp_first, {SMOOTH} gives no probabilities. Set that to false.")
        if not model.is_pure:
            import_dgl()
        with needs_extra("alignn"):
            module = import_module(f"alignn.models.{model.name}")
        name = _CLASSES[model.name]
        # Without batch_stress the stress comes from wrong vectors, so ALIGNN's calculator sets it too.
        settings = getattr(module, f"{name}Config")(**model.to_dict() | {"batch_stress": True})
        self.model: Any = getattr(module, name)(settings).to(DTYPES[config.dtype])
        self.scaler = Scaler(config.scaling, model.num_outputs)

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        return self.model.state_dict()

    def load_state_dict(self, weights: Mapping[str, Tensor]) -> None:  # type: ignore[override]
        self.model.load_state_dict(weights)

    def forward(self, graph: Graph, with_forces: bool = False, with_stress: bool = False) -> Outputs:
        """Return what `Alignn` would."""
        if with_forces and self.config.remove_torque and graph.num_atoms.min() < 3:
            raise StructureError(
                f"Structure {graph.ids[int(graph.num_atoms.argmin())]} has fewer than three atoms, so this "
                "model cannot remove its torque. Give a supercell, or leave the structure out."
            )
        differentiates = with_forces or self.uses_zbl  # The class adds the repulsion only with forces.
        self.model.config.calculate_gradient = differentiates
        self.model.config.stresswise_weight = float(with_stress)
        pooled: list[Tensor] = []
        head = getattr(self.model, self.config.head)
        with (
            torch.set_grad_enabled(differentiates or torch.is_grad_enabled()),
            self.model.fc.register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[0].detach())),
            head.register_forward_hook(lambda _, inputs, out: self.scaler.stretch(out)),
        ):
            results = [self.model(batch) for batch in self._batches(graph, differentiates)]
        embeddings = torch.cat(pooled)
        out = torch.cat([result["out"].reshape(-1, self.config.num_outputs) for result in results])
        if self.adds_penalty:
            penalty = short_bond_penalty(self.config, graph, graph.distances)
            out = out + (
                penalty / graph.num_atoms.unsqueeze(1) if self.config.energy_mult_natoms else penalty
            )
        outputs = {
            "out": self.scaler.finish(graph, out),
            "embeddings": mean_over_atoms(graph, embeddings) if self.config.mlp_first else embeddings,
        }
        if with_forces:
            outputs["forces"] = torch.cat([result["grad"].reshape(-1, 3) for result in results])
        for ours, theirs in _OUTPUTS:
            if results[0][theirs].dim() > 1:  # In the place of an output that it lacks, it gives one number.
                outputs[ours] = torch.cat([result[theirs] for result in results])
        return outputs

    def _mixes_structures(self, differentiates: bool) -> bool:
        model = self.config
        # These join (B, K) outputs with (B,) numbers.
        if model.num_outputs > 1 and (model.energy_mult_natoms or model.name == SMOOTH):
            return True
        if model.name == SMOOTH:
            return differentiates and model.force_mult_natoms
        # The others sum their penalty over the batch, and count all of its atoms.
        return differentiates or (model.use_penalty and not model.is_pure)

    def _batches(self, graph: Graph, differentiates: bool) -> Iterator[list[Any]]:
        """Yield the class's input for the whole graph, or for each of its structures."""
        make_batch = batch_maker("torch" if self.config.is_pure else "dgl")
        fields = fields_of(graph, self.strategy, graph.atom_features[ELEMENT_FEATURES])
        counts = graph.num_atoms, graph.num_edges, graph.num_triplets
        starts = [list(accumulate(each.tolist(), initial=0)) for each in counts]
        size = graph.num_structures
        for first, end in pairwise(range(size + 1) if self._mixes_structures(differentiates) else (0, size)):
            atoms, edges, triplets = (slice(each[first], each[end]) for each in starts)
            num_atoms, num_edges, num_triplets = (each[first:end] for each in counts)
            of_atoms, of_edges, of_triplets = (
                {name: values[rows] for name, values in named.items()}
                for named, rows in zip(fields, (atoms, edges, triplets), strict=True)
            )
            g = make_batch(graph.edge_index[:, edges] - atoms.start, num_atoms, num_edges, of_atoms, of_edges)
            if self.config.alignn_layers and graph.triplet_index is not None:
                index = graph.triplet_index[:, triplets] - edges.start
                lg = make_batch(index, num_edges, num_triplets, of_edges, of_triplets)
                yield [g, lg, graph.cell[first:end]]
            else:  # The pure models take two graphs even if they read one.
                yield [g, g, graph.cell[first:end]] if self.config.is_pure else [g, graph.cell[first:end]]
