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
from lazygraph.alignn.scaling import Scaler, Scaling, refit_offsets
from lazygraph.alignn.weights import Weights
from lazygraph.engine.job import CPU
from lazygraph.labels import TARGET
from lazygraph.structures import Structures

# A last layer soon learns outputs up to this size, and differences down to this spread.
_LARGEST_OUTPUT, _SMALLEST_SPREAD = 5.0, 0.02
# A mean error is a wrong zero if it is so many times the scatter about it.
_CLEAR_SHIFT = 2.0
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

    before, sample = earlier.config, _sample_of(training)
    outputs = before.scaling.standardize(sample, _predict(earlier, sample))

    def errors_with(scaling: Scaling) -> Tensor:
        wanted = scaling.standardize(sample, sample.properties[TARGET].reshape(outputs.shape))
        return (wanted - outputs) * torch.tensor(scaling.scale)

    kept = replace(before.scaling, names=fitted.names, is_total=fitted.is_total)
    spread = torch.tensor(fitted.scale)
    keeps_forces = _keeps_forces(earlier, config)
    is_named_alike = fitted.names == before.scaling.names and TARGET not in fitted.names
    if not (keeps_forces or is_named_alike or (_rms(errors_with(kept)) < spread).all()):
        return fitted

    # It is the same quantity. New energies of the elements leave the forces as they were.
    kept = refit_offsets(kept, training, labels, fixed=earlier.record.get("elements") or ())
    if (_rms(kept.standardize(training, labels)) > _LARGEST_OUTPUT).any():
        kept = refit_offsets(kept, training, labels, fixed=())
    errors, scale = errors_with(kept), torch.tensor(kept.scale)
    is_in_another_unit = (_scatter(errors) > _LARGEST_OUTPUT * spread) | (spread > _LARGEST_OUTPUT * scale)
    if is_in_another_unit.any() and not keeps_forces:
        return fitted
    mean = torch.tensor(kept.mean, dtype=torch.float64) + _shift(errors, scale)
    return replace(kept, mean=tuple(mean.tolist()))


def elements_known(earlier: Checkpoint, config: Config) -> list[str] | None:
    """Return the earlier run's elements that the model can still predict, or None if it does not say."""
    scaling = config.scaling
    needs_offsets = config.model.name == LAZYGRAPH and (scaling.offsets or any(scaling.is_total))
    is_fitted_anew = scaling.scale != earlier.config.scaling.scale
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
    sample, scale = _sample_of(training), torch.tensor(config.scaling.scale or 1.0)
    predictions = _predict(earlier, sample) / Scaler(before.scaling, width).sizes(sample.num_atoms)
    labels = sample.properties[TARGET].reshape(predictions.shape)
    labels = labels / Scaler(config.scaling, width).sizes(sample.num_atoms)
    errors = labels - predictions
    if (_scatter(errors) > _LARGEST_OUTPUT * scale).any() and not _keeps_forces(earlier, config):
        return replace(earlier, weights=headless)
    bias, shift = weights[f"{head}.bias"], _shift(errors, scale)
    if not config.scaling.scale:
        # Weights that know nothing of these labels, and can soon reach them, start as they do in ALIGNN.
        follows_labels = _CLEAR_SHIFT * _scatter(errors) < _scatter(labels)
        shift = shift.where(follows_labels | (shift.abs() > _LARGEST_OUTPUT), 0)
    weights[f"{head}.bias"] = bias + shift.to(bias.dtype)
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


def _keeps_forces(earlier: Checkpoint, config: Config) -> bool:
    return earlier.config.model.fits_forces and config.model.fits_forces


def _suits(scaling: Scaling, training: Structures, labels: Tensor) -> bool:
    """Tell whether a last layer with this scaling could learn the labels about as fast as with their own."""
    outputs = scaling.standardize(training, labels)
    spreads = _scatter(outputs)
    is_resolved = (spreads >= _SMALLEST_SPREAD) | (spreads == 0)
    return bool(((_rms(outputs) <= _LARGEST_OUTPUT) & is_resolved).all())


def _sample_of(training: Structures) -> Structures:
    return training[:: math.ceil(len(training) / _STRUCTURES_TRIED)]


def _predict(earlier: Checkpoint, structures: Structures) -> Tensor:
    """Return (B, K), computed on the CPU, since the ranks that will use the GPUs may not have started."""
    network, graphs = earlier.network(CPU, fused=True), NetworkGraphs(earlier.config, CPU)
    return join(run_in_batches(network, graphs, structures, with_forces=False), "out")["out"].double()


def _shift(errors: Tensor, scale: Tensor) -> Tensor:
    """Return (K,): the mean of the (B, K) errors where it shows a wrong zero, and else 0."""
    mean = errors.nanmean(0)
    return mean.where(mean.abs() > torch.minimum(_CLEAR_SHIFT * _scatter(errors), _LARGEST_OUTPUT * scale), 0)


def _scatter(values: Tensor) -> Tensor:
    return _rms(values - values.nanmean(0))


def _rms(values: Tensor) -> Tensor:
    return values.square().nanmean(0).sqrt()
