"""The loss: a weighted sum of each output's mean error, or of a classifier's log-likelihood."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lazygraph.alignn.checkpoint import Network
from lazygraph.alignn.config import DTYPES, Config
from lazygraph.alignn.metrics import TARGET_TERM, TERMS, Pairs, Term, terms_of
from lazygraph.graph import Graph
from lazygraph.labels import TARGET


class BatchLoss(NamedTuple):
    """A batch's loss, its unweighted terms, and the labels and predictions that it compares.

    `terms` is (2, T): each mean, in which a missing label counts as zero, and the share of known labels.
    """

    total: Tensor
    terms: Tensor
    pairs: Pairs


class Objective(nn.Module):
    """Gives a batch's loss. `DistributedDataParallel` must see that alone, to tell what is unused.

    Totals count per atom, and each of several targets in proportion to its scale. The loss is divided by
    their mean scale, so that it does not depend on their unit.
    """

    weights: Tensor
    target_weights: Tensor

    def __init__(self, network: Network, config: Config) -> None:
        super().__init__()
        self.network, self.model, self.terms = network, config.model, terms_of(config)
        self.power = 2 if config.criterion == "mse" else 1
        scaling = config.scaling
        scales = torch.tensor(scaling.scale or (1.0,), dtype=torch.float64)
        weights = torch.tensor([getattr(self.model, term.weight) for term in self.terms], dtype=torch.float64)
        dtype = torch.promote_types(DTYPES[config.dtype], torch.float32)
        self.register_buffer("weights", (weights / scales.mean() ** self.power).to(dtype))
        self.register_buffer("target_weights", scaling.factor * scales.mean() / scales)
        self.has_totals = any(scaling.is_total)
        self.weighs_targets = len(scales) > 1 or scaling.factor != 1

    def forward(self, graph: Graph) -> BatchLoss:
        outputs = self.network(graph, self.model.fits_forces, self.model.fits_stress)
        labels = graph.properties | graph.atom_properties | {"out": graph.properties[TARGET]}
        means, shares, pairs = [], [], {}
        for term in self.terms:
            label, prediction = labels[term.output], outputs[term.output]
            pairs[term.output] = label, prediction.detach()
            is_known = ~label.isnan()
            means.append(self._mean_loss(term, label, prediction, is_known, graph.num_atoms))
            shares.append(is_known.mean(dtype=torch.float32))
        of_all, known = torch.hstack(means), torch.hstack(shares)
        total = (self.weights * of_all / known.clamp(min=1e-12)).sum()
        return BatchLoss(total, torch.stack([of_all.detach(), known]), pairs)

    def _mean_loss(
        self, term: Term, label: Tensor, prediction: Tensor, is_known: Tensor, num_atoms: Tensor
    ) -> Tensor:
        if term is TARGET_TERM and self.model.classification:
            return nn.functional.nll_loss(prediction, label)
        errors = (prediction.reshape(label.shape) - label).where(is_known, 0).abs().reshape(prediction.shape)
        if term is TARGET_TERM and self.has_totals:
            errors = errors / self.network.scaler.sizes(num_atoms)
        if term is TARGET_TERM and self.weighs_targets:
            errors = errors * self.target_weights
        return (errors.square() if self.power == 2 else errors).mean()

    def history_row(self, terms: Tensor) -> list[float]:
        """Return ALIGNN's row for summed `terms`: the total, and each of `TERMS` with its weight."""
        means = dict(zip(self.terms, (terms[0] / terms[1].clamp(min=1e-12)).tolist(), strict=True))
        weighted = [means.get(term, 0.0) * getattr(self.model, term.weight) for term in TERMS]
        return [sum(weighted), *weighted]

    def sum_errors(self, term: Term, batches: list[Pairs]) -> Tensor:
        """Return (2, K): the sum of the absolute errors, and the number of labels. Only targets have K > 1.

        A classifier's error is 1 for a wrong class.
        """
        is_class = term is TARGET_TERM and self.model.classification
        width = self.model.output_features if term is TARGET_TERM and not is_class else 1
        sums = torch.zeros(2, width, dtype=torch.float64)
        for pairs in batches:
            label, prediction = pairs[term.output]
            label = label.reshape(-1, width).double()
            if is_class:
                sums[0] += (prediction.argmax(1, keepdim=True) != label).sum(0)
            else:
                sums[0] += (prediction.reshape(-1, width) - label).abs().nansum(0)
            sums[1] += (~label.isnan()).sum(0)
        return sums
