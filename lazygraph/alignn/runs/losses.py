"""The loss: a weighted sum of each output's mean error, or of a classifier's log-likelihood."""

from __future__ import annotations

from typing import Any, NamedTuple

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

    Totals count per atom, and each of several targets in proportion to its scale. The loss is divided by
    their mean scale, so that it does not depend on their unit.

    `has_gaps` says that some labels are NaN. Leaving those out takes more operations.
    """

    weights: Tensor
    target_weights: Tensor

    def __init__(self, network: Any, config: Config, has_gaps: bool = False) -> None:
        super().__init__()
        self.network, self.model, self.has_gaps = network, config.model, has_gaps
        self.terms, self.power = terms_of(config), 2 if config.criterion == "mse" else 1
        scaling = config.scaling
        scales = torch.tensor(scaling.scale or (1.0,), dtype=torch.float64)
        weights = torch.tensor(
            [getattr(config.model, term.weight) for term in self.terms], dtype=torch.float64
        )
        dtype = torch.promote_types(DTYPES[config.dtype], torch.float32)
        self.register_buffer("weights", (weights / scales.mean() ** self.power).to(dtype))
        self.register_buffer("target_weights", scaling.factor * scales.mean() / scales)
        self.has_totals = any(scaling.is_total)
        self.weighs_targets = len(scales) > 1 or scaling.factor != 1
        # Whether the target's term is its mean absolute error, so that nothing more need be measured.
        self.is_plain = self.model.classification or not (
            self.has_totals or self.weighs_targets or self.power == 2
        )

    @property
    def num_measures(self) -> int:
        if self.is_plain:
            return len(self.terms) + self.model.classification
        return 2 * len(self.terms) - 1 + self.model.output_features

    def forward(self, graph: Graph) -> tuple[Tensor, Tensor, Pairs]:
        """Return the loss, its (2, M) measures, and what they compare.

        The first row of the measures is a mean in which a missing label counts as zero, and the second is the
        share of the labels that are known. The columns are the unweighted `terms`. Then comes a classifier's
        accuracy, or unless `is_plain` the mean absolute error of each target and of the further terms.
        """
        outputs = self.network(graph, self.model.fits_forces, self.model.fits_stress)
        labels = graph.properties | graph.atom_properties
        pairs = {term.output: (labels[term.label], outputs[term.output].detach()) for term in self.terms}
        terms, measures = [], []
        for term in self.terms:
            label, prediction = labels[term.label], outputs[term.output]
            if term.label == TARGET and self.model.classification:
                terms.append(_Mean(nn.functional.nll_loss(prediction, label)))
                measures.append(_Mean((prediction.argmax(1) == label).float().mean()))
                continue
            label = label.reshape(prediction.shape)
            is_known = ~label.isnan() if self.has_gaps else None
            errors = (prediction - (label.nan_to_num() if self.has_gaps else label)).abs()
            if not self.is_plain:
                measures.append(_mean(errors.detach(), is_known, by_column=term.label == TARGET))
            if term.label == TARGET and self.has_totals:
                errors = errors / self.network.scaler.sizes(graph.num_atoms)
            if term.label == TARGET and self.weighs_targets:
                errors = errors * self.target_weights
            terms.append(_mean(errors.square() if self.power == 2 else errors, is_known))
        means = torch.hstack([each.mean for each in terms + measures])
        shares = torch.ones_like(means)
        values = means[: len(terms)] if measures else means
        if self.has_gaps:
            shares = torch.hstack([each.share() for each in terms + measures])
            values = values / shares[: len(terms)].clamp(min=1e-12)
        return (self.weights * values).sum(), torch.stack([means.detach(), shares]), pairs


class _Mean(NamedTuple):
    """The mean of errors in which those of missing labels are zero, and the share of the others."""

    mean: Tensor
    known: Tensor | None = None

    def share(self) -> Tensor:
        return torch.ones_like(self.mean) if self.known is None else self.known


def _mean(errors: Tensor, is_known: Tensor | None, by_column: bool = False) -> _Mean:
    axis = 0 if by_column else None
    if is_known is None:
        return _Mean(errors.mean(axis))
    return _Mean((errors * is_known).mean(axis), is_known.float().mean(axis))
