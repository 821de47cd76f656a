"""Starting from another run's weights: which scaling and which last layer suit the new labels.

A model that already predicts them stays exactly as it is.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from lazygraph.alignn.checkpoint import Checkpoint, Network, load_state, unfolded
from lazygraph.alignn.config import LAZYGRAPH, Config
from lazygraph.alignn.inference import join, run_in_batches
from lazygraph.alignn.model import HEADS
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.alignn.scaling import Scaling, refit_offsets
from lazygraph.alignn.weights import Weights
from lazygraph.engine.job import CPU
from lazygraph.labels import TARGET
from lazygraph.structures import Structures

# A last layer soon learns outputs up to this size, and differences down to this spread.
_LARGEST_OUTPUT, _SMALLEST_SPREAD = 5.0, 0.02
# Enough to tell the order of a model's errors.
_STRUCTURES_TRIED = 32


def scaling_for(earlier: Checkpoint, config: Config, fitted: Scaling, training: Structures) -> Scaling:
    """Return the earlier weights' scaling if it can serve the `training` set, and else the `fitted` one."""
    if not _has_same_outputs(earlier, config):
        return fitted
    labels = training.properties[TARGET].reshape(len(training), -1)
    if config.model.name != LAZYGRAPH:  # The weights of ALIGNN's models include their scaling.
        unscaled = Scaling(names=fitted.names, is_total=fitted.is_total)
        return unscaled if _suits(unscaled, training, labels) else fitted

    kept = replace(earlier.config.scaling, names=fitted.names, is_total=fitted.is_total)
    kept = refit_offsets(kept, training, labels, fixed=earlier.record.get("elements") or ())
    if _suits(kept, training, labels):
        return kept
    if (_rms(_errors(earlier, fitted, training)) <= torch.tensor(fitted.scale)).all():
        return kept
    # New energies of the elements leave the forces as they were.
    return refit_offsets(kept, training, labels, fixed=()) if config.model.fits_forces else fitted


def elements_known(earlier: Checkpoint, config: Config) -> list[str] | None:
    """Return the earlier run's elements that the model can still predict, or None if it does not say."""
    scaling = config.scaling
    needs_offsets = config.model.name == LAZYGRAPH and (scaling.offsets or any(scaling.is_total))
    is_fitted_anew = scaling.mean != earlier.config.scaling.mean
    return [] if needs_offsets and is_fitted_anew else earlier.record.get("elements")


def with_suitable_head(earlier: Checkpoint, config: Config, training: Structures) -> Checkpoint:
    """Return the checkpoint with a head for the new labels, or without one if it is of no use."""
    model, before, head = config.model, earlier.config, config.model.head
    headless = {name: values for name, values in earlier.weights.items() if name.partition(".")[0] != head}
    if not _has_same_outputs(earlier, config):
        return replace(earlier, weights=headless)
    if model.name == LAZYGRAPH or model.classification or model.link != "identity":
        return earlier

    # ALIGNN's models hold the size and the zero of their old labels in the head.
    weights, width = dict(earlier.weights), model.output_features
    if before.scaling.factor != 1:
        division = Scaling(scale=(1 / before.scaling.factor,) * width, mean=(0.0,) * width)
        weights = division.fold(weights, head)
    if model.mlp_first:
        return replace(earlier, weights=weights)
    errors = _errors(earlier, config.scaling, training)
    shift, limit = errors.nanmean(0), _LARGEST_OUTPUT * torch.tensor(config.scaling.scale or 1.0)
    keeps_forces = model.fits_forces and before.model.fits_forces
    if (_rms(errors - shift) > limit).any() and not keeps_forces:
        return replace(earlier, weights=headless)
    bias = weights[f"{head}.bias"]
    weights[f"{head}.bias"] = bias + shift.where(shift.abs() > limit, 0).to(bias.dtype)
    return replace(earlier, weights=weights)


def load_earlier(network: Network, earlier: Checkpoint) -> list[str]:
    """Start from a checkpoint. Return the last layers that stay new, as it has none of their shape."""
    fresh, saved = network.state_dict(), unfolded(network, earlier.weights)
    replaced = {name for name in HEADS if _shape_of(fresh, name) != _shape_of(saved, name)}
    state = {name: values for name, values in saved.items() if name.partition(".")[0] not in replaced}
    state |= {name: values for name, values in fresh.items() if name.partition(".")[0] in replaced}
    load_state(network, state, earlier.path)
    return sorted(replaced)


def _shape_of(weights: Weights, layer: str) -> tuple[int, ...] | None:
    return weights[f"{layer}.weight"].shape if f"{layer}.weight" in weights else None


def _has_same_outputs(earlier: Checkpoint, config: Config) -> bool:
    before, now = earlier.config, config
    return (
        before.model.classification == now.model.classification
        and before.model.num_outputs == now.model.num_outputs
        and before.scaling.classes == now.scaling.classes
    )


def _suits(scaling: Scaling, training: Structures, labels: Tensor) -> bool:
    """Tell whether a last layer with this scaling could learn the labels about as fast as with their own."""
    outputs = scaling.standardize(training, labels)
    spreads = _rms(outputs - outputs.nanmean(0))
    is_resolved = (spreads >= _SMALLEST_SPREAD) | (spreads == 0)
    return bool(((_rms(outputs) <= _LARGEST_OUTPUT) & is_resolved).all())


def _errors(earlier: Checkpoint, scaling: Scaling, training: Structures) -> Tensor:
    """Return (B, K) on a sample: the labels less the earlier model's predictions, with totals per atom."""
    sample = training[:: math.ceil(len(training) / _STRUCTURES_TRIED)]
    # On the CPU, since the ranks that will use the GPUs may not have started.
    network, graphs = earlier.network(CPU, fused=True), NetworkGraphs(earlier.config, CPU)
    predictions = join(run_in_batches(network, graphs, sample, with_forces=False), "out")["out"]
    labels, sizes = sample.properties[TARGET].reshape(predictions.shape), sample.num_atoms.unsqueeze(1)
    label_sizes = sizes.where(torch.tensor(scaling.is_total), 1)
    return labels / label_sizes - predictions / network.scaler.sizes(sample.num_atoms)


def _rms(values: Tensor) -> Tensor:
    return values.square().nanmean(0).sqrt()
