"""What a run takes from its training set before the first step: the scaling, the cutoffs, the batch size."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from lazygraph.alignn.checkpoint import Checkpoint
from lazygraph.alignn.config import FADING_NEAREST, FADING_RADIUS, LAZYGRAPH, SMOOTH, Config
from lazygraph.alignn.scaling import Scaling, fit_scaling, fits_better_as_total
from lazygraph.alignn.train import fine_tuning
from lazygraph.alignn.train.data import TrainingData
from lazygraph.builder import GraphBuilder
from lazygraph.errors import LazygraphError
from lazygraph.labels import TARGET
from lazygraph.rules import Nearest
from lazygraph.structures import Structures
from lazygraph.structures.elements import has_mixed_site

_NAME_OURS = f'Leave out --config_name, or name the model "{LAZYGRAPH}" in the config.'
# The cutoff of the angles is this many times the distance of the nearest neighbor, and at least 3.2 Å. That
# takes in the first shell of a close-packed metal, whose second is at 1.41 times the distance.
_FIRST_SHELL, _SHORTEST_ANGLE_CUTOFF = 1.4, 3.2
_STRUCTURES_SAMPLED = 256
# In eV an atom. Energies with pseudopotentials spread by a few, and those with all electrons by hundreds.
_WIDEST_SPREAD_WITHOUT_OFFSETS = 30.0


def calibrate(
    config: Config, data: TrainingData, training: Structures, earlier: Checkpoint | None, resumes: bool
) -> None:
    """Complete the config from the training set, or refuse a model that cannot learn it."""
    model, structures = config.model, data.structures
    if earlier and resumes:
        config.scaling = replace(earlier.config.scaling, names=data.targets)
        if "version" in earlier.record and not earlier.config.target_multiplication_factor:
            _drop_factor(config)
        # Version 1 divided a force field's total energies before it trained, and predicted those per atom.
        if config.fits_energy_per_atom and data.is_total[0] and not any(config.scaling.is_total):
            structures.properties[TARGET] = structures.properties[TARGET] / structures.num_atoms
        return
    if not len(training):
        return
    if model.name == LAZYGRAPH:
        _choose_graphs(config, training, earlier)
    else:
        _refuse_pure_elements(config, training)
    if earlier is None:
        config.penalty_in_energy = model.fits_forces and model.use_penalty
    _drop_factor(config)
    config.scaling = Scaling(names=data.targets, classes=data.classes)
    if not model.classification:
        config.scaling = _choose_scaling(config, data, training, earlier)


def default_batch_size(count: int) -> int:
    """Return the batch size for so many training structures. A small set needs many steps an epoch."""
    return min(64, max(1, math.isqrt(count) // 2))


def _drop_factor(config: Config) -> None:
    """Remove the factor, whose job the scaling does. A classifier keeps it, for its threshold."""
    if not config.model.classification:
        config.target_multiplication_factor = None


def _choose_graphs(config: Config, training: Structures, earlier: Checkpoint | None) -> None:
    if earlier:
        if config.model.fits_forces and config.neighbor_strategy == FADING_NEAREST:
            raise LazygraphError(
                f"{earlier.path} is a model of properties, whose graph gives no smooth forces. "
                "Train a force field from the start."
            )
        return
    strategy = FADING_RADIUS if config.model.fits_forces else FADING_NEAREST
    unused = {"max_neighbors"} if config.model.fits_forces else {"cutoff", "three_body_cutoff"}
    unused |= {"neighbor_strategy"}
    # A run's own config names them all.
    if config.neighbor_strategy != strategy and (named := sorted(unused & config.given)):
        warnings.warn(f"This model {LAZYGRAPH} does not use the config's {', '.join(named)}.", stacklevel=1)
    config.neighbor_strategy = strategy
    if strategy == FADING_NEAREST:
        return
    if config.three_body_cutoff is None:
        sample = training[:: math.ceil(len(training) / _STRUCTURES_SAMPLED)]
        nearest = Nearest(1, cutoff=config.cutoff, ties="cut", symmetric=False)
        distances = GraphBuilder(nearest, device="cpu")(sample).distances
        first_shell = _FIRST_SHELL * distances.quantile(0.9).item() if len(distances) else 0.0
        config.three_body_cutoff = max(round(first_shell, 1), _SHORTEST_ANGLE_CUTOFF)
    # No edge is longer than the cutoff, so the triplets must have faded by then.
    config.three_body_cutoff = min(config.three_body_cutoff, config.cutoff)


def _refuse_pure_elements(config: Config, training: Structures) -> None:
    """Refuse one of ALIGNN's models where it would give most of the structures the same few predictions."""
    if config.model.name == SMOOTH or config.model.takes_extra_features or has_mixed_site(training):
        return
    owners = torch.repeat_interleave(training.num_atoms)
    first = training.numbers[training.ptr[:-1]]
    is_pure = torch.ones(len(training), dtype=torch.bool)
    is_pure[owners[training.numbers != first[owners]]] = False
    if is_pure.sum() - len(first[is_pure].unique()) >= len(training) / 2:
        raise LazygraphError(
            f"{is_pure.sum():,} of the {len(training):,} training structures hold only one element. "
            f"The model {config.model.name} cannot tell such structures apart, and the default model can. "
            + _NAME_OURS
        )


def _choose_scaling(
    config: Config, data: TrainingData, training: Structures, earlier: Checkpoint | None
) -> Scaling:
    model, labels = config.model, training.properties[TARGET].reshape(len(training), -1)
    before = earlier.config.scaling if earlier else Scaling()
    is_total = _find_totals(data, training, labels, dict(zip(before.names, before.is_total, strict=False)))
    if model.mlp_first:  # It sums over the atoms itself.
        return config.scaling
    if model.fits_forces and not config.fits_energy_per_atom:
        if is_total[0] and len(training.num_atoms.unique()) > 1 and earlier is None:
            raise LazygraphError(
                f"This {model.name} would give a cell and two of it the same {data.targets[0]!r}. "
                "Set energy_mult_natoms to true."
            )
        is_total = (False,)
    known = replace(config.scaling, is_total=is_total)
    if model.link != "identity":
        return known

    forces = training.atom_properties.get("forces")
    lowest_scale = 0.0 if forces is None else forces.square().nanmean().sqrt().nan_to_num().item()
    is_ours = model.name == LAZYGRAPH
    fitted = fit_scaling(known, training, labels, with_offsets=is_ours, lowest_scale=lowest_scale)
    for name, scale, grows in zip(data.targets, fitted.scale, is_total, strict=True):
        if grows and "energy" in name.lower() and not is_ours and scale > _WIDEST_SPREAD_WITHOUT_OFFSETS:
            raise LazygraphError(
                f"{name!r} spreads by {scale:.0f} eV an atom. It needs an energy for each element, which "
                f"{model.name} has no place for. {_NAME_OURS}"
            )
    return fine_tuning.scaling_for(earlier, config, fitted, training) if earlier else fitted


def _find_totals(
    data: TrainingData, training: Structures, labels: Tensor, earlier: dict[str, bool]
) -> tuple[bool, ...]:
    """Tell which targets grow with the cell. Where nobody knows, the compositions decide, and we say how."""
    found: list[bool] = []
    guessed: dict[bool, list[str]] = {}
    for name, is_total, values in zip(data.targets, data.is_total, labels.T, strict=True):
        if is_total is None:
            is_total = earlier[name] if name in earlier else fits_better_as_total(training, values)
            guessed.setdefault(is_total, []).append(name)
        found.append(is_total)
    for is_total, names in guessed.items():
        listed = ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
        how = "a total, which grows with the cell" if is_total else "a mean, the same for any cell"
        warnings.warn(
            f"The run takes {listed} as {how}, since the training set suggests so. To decide yourself, pass "
            "--extensive NAME for a total, or --primitive for a mean.",
            stacklevel=1,
        )
    return tuple(found)
