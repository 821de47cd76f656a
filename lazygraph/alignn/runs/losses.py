"""ALIGNN's loss: the mean absolute error of each output, or a classifier's log-likelihood, weighted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from lazygraph.alignn import configs
from lazygraph.alignn.labels import TRAINER_NAMES
from lazygraph.alignn.runs.network import Network, sizes_of
from lazygraph.convert.frames import TARGET

if TYPE_CHECKING:
    from alignn.config import TrainingConfig


class Term(NamedTuple):
    output: str  # The network's name for it.
    label: str  # The structures' name for it.
    weight: str  # The setting of the model.
    title: str
    is_of_atoms: bool = False


# In the order of the columns of history_train.json, after the total.
TERMS = (
    Term("out", TARGET, "graphwise_weight", "target"),
    Term("atomwise_pred", TRAINER_NAMES["target_atomwise"], "atomwise_weight", "atomwise", is_of_atoms=True),
    Term("grad", TRAINER_NAMES["target_grad"], "gradwise_weight", "force", is_of_atoms=True),
    Term("stress", TRAINER_NAMES["target_stress"], "stresswise_weight", "stress"),
    Term("additional", TRAINER_NAMES["target_additional_output"], "additional_output_weight", "additional"),
)
UNITS = {"force": "eV/Å", "stress": "GPa"}

Pairs = dict[str, tuple[Tensor, Tensor]]  # For each output in the loss, its label and its prediction.


def terms_of(config: TrainingConfig) -> list[Term]:
    labels = {TARGET, *configs.label_options(config).values()}
    if not config.model.atomwise_output_features:
        labels.discard(TRAINER_NAMES["target_atomwise"])
    return [term for term in TERMS if term.label in labels]


class Objective(nn.Module):
    """Gives a batch's loss. `DistributedDataParallel` must see that alone, to tell what is unused."""

    def __init__(self, network: Network, config: TrainingConfig) -> None:
        super().__init__()
        self.network, self.terms = network, terms_of(config)
        self.fits_forces, self.is_classifier = configs.fits_forces(config), configs.is_classifier(config)

    def forward(self, batch: Sequence[Any]) -> tuple[Tensor, Tensor, Pairs]:
        """Return the loss; the unweighted errors of `terms`, and any accuracy; and what they compare."""
        outputs = self.network(batch, self.fits_forces, as_in_training=True)
        sizes, _ = sizes_of(g := batch[0])
        errors, pairs = [], {}
        for term in self.terms:
            label, prediction = (
                batch[-1] if term.label == TARGET else g.ndata[term.label],
                outputs[term.output],
            )
            if term.label != TARGET and not term.is_of_atoms:
                label = label[sizes.cumsum(0) - sizes]  # It is repeated on each atom.
            pairs[term.output] = label, prediction.detach()
            if term.label == TARGET and self.is_classifier:
                errors.append(nn.functional.nll_loss(prediction, label))
            else:
                errors.append(_mean_absolute_error(prediction.reshape(label.shape), label))
        loss = torch.stack(
            [self.weight_of(term) * error for term, error in zip(self.terms, errors, strict=True)]
        ).sum()
        if self.is_classifier:
            errors.append((outputs["out"].argmax(1) == batch[-1]).float().mean())
        return loss, torch.stack(errors).detach(), pairs

    def weight_of(self, term: Term) -> float:
        return self.network.settings[term.weight]


def _mean_absolute_error(prediction: Tensor, label: Tensor) -> Tensor:
    """Over the labels that are not NaN."""
    is_known = ~label.isnan()
    return ((prediction - label.nan_to_num()).abs() * is_known).sum() / is_known.sum()
