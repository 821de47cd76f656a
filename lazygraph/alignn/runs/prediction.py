"""A trained model over many structures, in batches, with the results that it gives each one alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lazygraph.alignn.collate import Collate
from lazygraph.alignn.labels import EXTRA_FEATURES, GPA_PER_EV_PER_CUBIC_ANGSTROM
from lazygraph.alignn.runs.checkpoints import Checkpoint
from lazygraph.errors import StructureError
from lazygraph.structures import Structures
from lazygraph.training.loader import Loader

if TYPE_CHECKING:
    from alignn.config import TrainingConfig


class Prediction(NamedTuple):
    """What a model gives for B structures with N atoms, on the CPU.

    Attributes:
        outputs: (B, K). A classifier's are the logarithms of its probabilities.
        forces: (N, 3) in eV/Å, if asked for.
        stresses: (B, 3, 3) in eV/Å³, tension positive, if forces are asked for and the model gives them.
    """

    outputs: Tensor
    forces: Tensor | None = None
    stresses: Tensor | None = None

    @staticmethod
    def join(parts: Sequence[Prediction]) -> Prediction:
        fields = zip(*parts, strict=True)
        return Prediction._make(None if values[0] is None else torch.cat(values) for values in fields)


def predict_batches(
    checkpoint: Checkpoint,
    model: torch.nn.Module,
    structures: Structures,
    batch_size: int,
    device: str | None,
) -> Iterator[Tensor]:
    """Yield just the (B, K) outputs of each batch."""
    return (batch.outputs for batch in run_model(checkpoint, model, structures, batch_size, device))


def run_model(
    checkpoint: Checkpoint,
    model: torch.nn.Module,
    structures: Structures,
    batch_size: int,
    device: str | None,
    with_forces: bool = False,
) -> Iterator[Prediction]:
    """Yield the predictions for each batch, in order."""
    model.eval().requires_grad_(False)
    collate = Collate.from_config(checkpoint.config, **checkpoint.graph_options, device=device)
    inputs = structures.replace(properties=_model_inputs(structures, checkpoint.config), atom_properties={})
    reach = _reach_of_coupling(model)
    if with_forces:
        _check_torques(structures, checkpoint.config)
        reach = max(reach, _reach_of_force_coupling(model))

    batch_size = 1 if reach == math.inf else batch_size
    for number, batch in enumerate(Loader(inputs, collate, batch_size=batch_size)):
        if len(batch[-1]) > 1 and (batch[0].edata["r"].norm(dim=1) < reach).any():
            members = inputs[number * batch_size : (number + 1) * batch_size]
            yield Prediction.join([_run(model, collate(structure), with_forces) for structure in members])
        else:
            yield _run(model, batch, with_forces)


def _run(model: torch.nn.Module, batch: tuple[Any, ...], with_forces: bool) -> Prediction:
    *graphs, lattices, _ = batch
    # Force fields differentiate within their forward pass.
    with torch.enable_grad():
        result = model.to(lattices.device)([*graphs, lattices])
    outputs = result["out"] if isinstance(result, dict) else result
    outputs = outputs.detach().reshape(len(lattices), -1).cpu()
    if not with_forces:
        return Prediction(outputs)
    forces, in_gpa = (result[name].detach().cpu().double() for name in ("grad", "stresses"))
    # A model without a stress gives one number in its place.
    stresses = in_gpa.reshape(-1, 3, 3) / GPA_PER_EV_PER_CUBIC_ANGSTROM if in_gpa.dim() > 1 else None
    return Prediction(outputs, forces.reshape(-1, 3), stresses)


def _model_inputs(structures: Structures, config: TrainingConfig) -> dict[str, Tensor]:
    if not getattr(config.model, "extra_features", 0):
        return {}
    features = structures.properties.get(EXTRA_FEATURES)
    if features is None or features.isnan().any():
        raise StructureError(f"The model takes {EXTRA_FEATURES!r}, which not every structure has. Add them.")
    return {EXTRA_FEATURES: features}


def _check_torques(structures: Structures, config: TrainingConfig) -> None:
    """The equations by which ALIGNN removes a structure's torque are singular for one atom or two."""
    if getattr(config.model, "remove_torque", False) and (is_small := structures.num_atoms < 3).any():
        raise StructureError(
            f"Structure {structures.ids[int(is_small.nonzero()[0])]} has fewer than three atoms, so this "
            "model cannot remove its torque. Give a supercell, or leave the structure out."
        )


def _reach_of_coupling(model: torch.nn.Module) -> float:
    """Return the length in Å under which an edge changes the outputs of the other structures in its batch.

    ALIGNN's models sum a penalty and a repulsion over a batch's short edges, and add them to each output.
    """
    settings = dict(model.config)  # type: ignore[arg-type]
    name, scales_by_atoms = settings["name"], settings.get("energy_mult_natoms")
    if scales_by_atoms and (settings["classification"] or settings["output_features"] > 1):
        return math.inf  # The product of (B, K) outputs and (B,) sizes fails, unless B is 1.
    if name == "alignn_atomwise_pure":
        return settings["zbl_cutoff"] if model.use_zbl and settings["calculate_gradient"] else 0.0
    if name in ("alignn_atomwise", "ealignn_atomwise") and settings["use_penalty"] and not scales_by_atoms:
        # These take the penalty from something other than the lengths of the edges that they are given.
        is_indirect = name == "ealignn_atomwise" or _takes_envelope(settings) or settings["include_pos_deriv"]
        return math.inf if is_indirect else settings["penalty_threshold"]
    return 0.0


def _reach_of_force_coupling(model: torch.nn.Module) -> float:
    """Return the same for forces and stresses, which take a batch's penalty once for each structure."""
    settings = dict(model.config)  # type: ignore[arg-type]
    # These scale by the atoms of the whole batch, or give it one stress.
    scales_by_batch = settings.get("force_mult_natoms") or settings.get("include_pos_deriv")
    if settings["name"] == "ealignn_atomwise" or scales_by_batch or not settings.get("batch_stress", True):
        return math.inf
    if not settings["use_penalty"]:
        return 0.0
    return math.inf if _takes_envelope(settings) else settings["penalty_threshold"]


def _takes_envelope(settings: dict[str, Any]) -> bool:
    """Whether the model puts the envelope of each length in the length's place."""
    return bool(settings.get("use_cutoff_function")) and not settings.get("multiply_cutoff")
