"""`Predictor`: a trained run, ready for new structures."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lazygraph.alignn import backends, configs
from lazygraph.alignn.collate import Collate
from lazygraph.alignn.labels import EXTRA_FEATURES, GPA_PER_EV_PER_CUBIC_ANGSTROM
from lazygraph.alignn.runs.checkpoints import Checkpoint
from lazygraph.alignn.runs.inference import inputs_of, join, run_batch, run_in_batches, takes_extra_features
from lazygraph.alignn.runs.network import Network, Outputs
from lazygraph.alignn.runs.weights import read_weights
from lazygraph.engine.choice import CPU, default_gpu, parse_device
from lazygraph.errors import LazygraphError
from lazygraph.io.labels.choice import InUse
from lazygraph.structures import Structures

if TYPE_CHECKING:
    from ase.calculators.calculator import Calculator

__all__ = ["Predictor"]


class Predictor:
    """The model of a run of `lazygraph train` or of ALIGNN. No structure's result depends on the others.

    Args:
        run: the run's folder, which stands for its best weights, or one of the files of weights in it.
        device: None is the GPU, where there is one.
        fuse: whether to use the fused convolution, which needs less memory.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        device: torch.device | str | int | None = None,
        fuse: bool = True,
    ) -> None:
        self._checkpoint = Checkpoint.open(Path(run).expanduser())
        self._is_fused = fuse
        self._weights = read_weights(self._checkpoint.weights)
        self._network, self._collate = self._prepare(None if device is None else parse_device(device))

    def load(self, source: Any, **options: Any) -> Structures:
        """Read structures as the run read its own. It takes what `lazygraph.load` takes, and `reader`.

        Labels are not read, unless you pass `labels` or `targets`.
        """
        reading = self._checkpoint.reading.chosen(options.pop("reader", None), options.pop("primitive", None))
        if "tolerance" in options:
            reading = replace(reading, tolerance=options.pop("tolerance"))
        if options.get("labels") is None and options.get("targets") is None:
            is_needed = takes_extra_features(self._network) or options.get("units")
            options["labels"] = InUse([EXTRA_FEATURES]) if is_needed else ()
        return reading.read(source, **options)

    def __call__(self, structures: Any) -> Tensor:
        """Return (B,), or (B, K) for several targets, on the CPU. A classifier gives its probabilities.

        Anything other than a `Structures` goes through `load` first.
        """
        outputs = self._gather(structures, "out")
        return outputs.exp() if configs.is_classifier(self._checkpoint.config) else outputs.squeeze(1)

    def embeddings(self, structures: Any) -> Tensor:
        """Return (B, hidden): the features of the atoms after the last convolution, averaged."""
        return self._gather(structures, "embeddings")

    def calculator(self) -> Calculator:
        """Return an ASE calculator of the total energy, the forces and the stress."""
        from lazygraph.alignn.runs.calculator import ForceField

        self._check_force_field("Train with a gradwise_weight to get a calculator.")
        config = self._checkpoint.config
        # A model gives a stress only if that has a weight. That of radius_graph_jarvis lacks the volume.
        has_stress = config.neighbor_strategy != "radius_graph_jarvis"
        changes = {"stresswise_weight": float(has_stress), "batch_stress": True}
        known = {name: value for name, value in changes.items() if name in dict(config.model)}
        return ForceField(partial(self._label, *self._prepare(self._collate.device, **known)))

    def _label(self, network: Network, collate: Collate, structures: Structures) -> Structures:
        with torch.inference_mode(False):
            inputs = inputs_of(network, self._checkpoint.reading.with_its_axes(structures), with_forces=True)
            return self._in_ases_units(run_batch(network, collate(inputs), with_forces=True), structures)

    def _prepare(self, device: torch.device | None, **settings: Any) -> tuple[Network, Collate]:
        checkpoint = self._checkpoint
        config = checkpoint.config.model_copy(
            update={"model": checkpoint.config.model.model_copy(update=settings)}
        )
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            network = Network(config, self._is_fused)
            network.load_weights(self._weights, checkpoint.weights)
            device = device or backends.default_device(network.backend) or default_gpu() or CPU
            network.eval().requires_grad_(False).to(device)
        options = checkpoint.graph_options
        return network, Collate(**options, dtype=config.dtype, backend=network.backend, device=device)

    def _gather(self, structures: Any, name: str) -> Tensor:
        structures = structures if isinstance(structures, Structures) else self.load(structures)
        if len(structures):
            return join(self._batches(structures), name)[name]
        settings = self._network.settings
        width = 2 if settings["classification"] else settings["output_features"]
        shape = 0, width if name == "out" else settings["hidden_features"]
        return torch.empty(shape, dtype=self._collate.dtype)

    def _batches(
        self, structures: Structures, with_forces: bool = False, **limits: int | None
    ) -> Iterator[Outputs]:
        return run_in_batches(self._network, self._collate, structures, with_forces, **limits)

    @property
    def _is_force_field(self) -> bool:
        config = self._checkpoint.config
        is_energy = config.model.output_features == 1 and not configs.is_classifier(config)
        return is_energy and configs.fits_forces(config)

    def _check_force_field(self, remedy: str) -> None:
        weights = self._checkpoint.weights
        if not self._is_force_field:
            raise LazygraphError(f"{weights} was not trained on an energy and forces. {remedy}")
        if configs.force_multipliers(self._checkpoint.config) > 1:
            warnings.warn(
                f"{weights} multiplies by the number of atoms twice. As in ALIGNN, its forces are that many "
                "times its energy's gradient. Train with energy_mult_natoms false.",
                stacklevel=3,
            )

    def _in_ases_units(self, outputs: Outputs, structures: Structures) -> Structures:
        """Return the structures with their total energies, their forces and any stresses as their labels."""
        is_per_atom = configs.fits_energy_per_atom(self._checkpoint.config)
        properties = {"energy": outputs["out"][:, 0].double() * (structures.num_atoms if is_per_atom else 1)}
        if "stress" in outputs:
            stress = outputs["stress"].double() / GPA_PER_EV_PER_CUBIC_ANGSTROM
            properties["stress"] = (stress + stress.mT) / 2
        return structures.replace(properties=properties, atom_properties={"forces": outputs["grad"].double()})
