"""ALIGNN's loss: the mean absolute error of each output, or a classifier's log-likelihood, weighted."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lazygraph.alignn.config import DTYPES, Config
from lazygraph.alignn.labels import TRAINER_NAMES
from lazygraph.graph import Graph
from lazygraph.labels import TARGET


class Term(NamedTuple):
    output: str  # The network's name for it.
    label: str  # The structures' name for it.
    weight: str  # The setting of the model.
    title: str
    is_of_atoms: bool = False


# In the order of the columns of history_train.json, after the total.
TERMS = (
    Term("out", TARGET, "graphwise_weight", "target"),
    Term("atomwise", TRAINER_NAMES["target_atomwise"], "atomwise_weight", "atomwise", is_of_atoms=True),
    Term("forces", TRAINER_NAMES["target_grad"], "gradwise_weight", "force", is_of_atoms=True),
    Term("stress", TRAINER_NAMES["target_stress"], "stresswise_weight", "stress"),
    Term("additional", TRAINER_NAMES["target_additional_output"], "additional_output_weight", "additional"),
)
UNITS = {"force": "eV/Å", "stress": "GPa"}

Pairs = dict[str, tuple[Tensor, Tensor]]  # For each output in the loss, its label and its prediction.


def terms_of(config: Config) -> list[Term]:
    labels = {TARGET, *config.label_options().values()}
    if not config.model.atomwise_output_features:
        labels.discard(TRAINER_NAMES["target_atomwise"])
    return [term for term in TERMS if term.label in labels]


class Objective(nn.Module):
    """Gives a batch's loss. `DistributedDataParallel` must see that alone, to tell what is unused.

    `has_gaps` says that some labels are NaN. Leaving those out takes more operations.
    """

    weights: Tensor

    def __init__(self, network: nn.Module, config: Config, has_gaps: bool = False) -> None:
        super().__init__()
        self.network, self.model, self.has_gaps = network, config.model, has_gaps
        self.terms = terms_of(config)
        weights = [getattr(config.model, term.weight) for term in self.terms]
        dtype = torch.promote_types(DTYPES[config.dtype], torch.float32)
        self.register_buffer("weights", torch.tensor(weights, dtype=dtype))

    def forward(self, graph: Graph) -> tuple[Tensor, Tensor, Pairs]:
        """Return the loss; the unweighted errors of `terms`, and any accuracy; and what they compare."""
        outputs = self.network(graph, self.model.fits_forces, self.model.fits_stress)
        labels = graph.properties | graph.atom_properties
        errors = torch.stack(
            [self._error(term, outputs[term.output], labels[term.label]) for term in self.terms]
        )
        loss = (self.weights * errors).sum()
        if self.model.classification:
            accuracy = (outputs["out"].argmax(1) == labels[TARGET]).float().mean(0, keepdim=True)
            errors = torch.cat([errors, accuracy])
        pairs = {term.output: (labels[term.label], outputs[term.output].detach()) for term in self.terms}
        return loss, errors.detach(), pairs

    def _error(self, term: Term, prediction: Tensor, label: Tensor) -> Tensor:
        if term.label == TARGET and self.model.classification:
            return nn.functional.nll_loss(prediction, label)
        prediction = prediction.reshape(label.shape)
        if not self.has_gaps:
            return (prediction - label).abs().mean()
        is_known = ~label.isnan()
        return ((prediction - label.nan_to_num()).abs() * is_known).sum() / is_known.sum()
