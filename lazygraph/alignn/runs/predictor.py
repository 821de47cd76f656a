"""`Predictor`: a trained run, ready for new structures."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lazygraph.alignn import backends
from lazygraph.alignn.config import DTYPES, Config
from lazygraph.alignn.graphs import NetworkGraphs
from lazygraph.alignn.labels import EXTRA_FEATURES
from lazygraph.alignn.model import Outputs
from lazygraph.alignn.runs.checkpoints import Checkpoint, load_weights, make_network
from lazygraph.alignn.runs.inference import inputs_of, join, run_batch, run_in_batches
from lazygraph.engine.dispatch import CPU, default_gpu, parse_device
from lazygraph.errors import LazygraphError
from lazygraph.io.label_choice import InUse
from lazygraph.labels import GPA_PER_EV_PER_CUBIC_ANGSTROM
from lazygraph.structures import Structures

if TYPE_CHECKING:
    from ase.calculators.calculator import Calculator

__all__ = ["Predictor"]

# Finite differences move atoms by very little. So a calculator merges only values that differ by rounding.
_ROUNDING, _ROUNDING_OF_DOUBLES = 2e-6, 1e-12


class Predictor:
    """The model of a run of `lazygraph train` or of ALIGNN. No structure's result depends on the others.

    Args:
        run: the run's folder or ALIGNN's zip, which stand for their best weights, or a file of weights.
        device: None is the GPU, where there is one.
        fuse: whether to use the fused convolution, which needs less memory.
        symmetry: whether to compute equivalent atoms, edges and triplets only once.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        device: torch.device | str | int | None = None,
        fuse: bool = True,
        symmetry: bool = True,
    ) -> None:
        checkpoint = Checkpoint.open(Path(run).expanduser())
        self._path, self._config, self._reading = checkpoint.path, checkpoint.config, checkpoint.reading
        if any(self._config.scaling.is_total):  # A total is that of the cell which the user gives.
            self._reading = replace(self._reading, primitive=False)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            self._network = make_network(self._config, fuse)
            load_weights(self._network, checkpoint.weights, checkpoint.path)
            if device is None and self._config.model.moves_atoms:
                device = backends.default_device("dgl")
            device = default_gpu() or CPU if device is None else parse_device(device)
            self._network.eval().requires_grad_(False).to(device)
        self._graphs = NetworkGraphs(self._config, device, symmetry)

    def load(self, source: Any, **options: Any) -> Structures:
        """Read structures as the run read its own. It takes what `lazygraph.load` takes, and `reader`.

        Labels are not read, unless you pass `labels` or `targets`.
        """
        reading = self._reading.chosen(options.pop("reader", None), options.pop("primitive", None))
        if "tolerance" in options:
            reading = replace(reading, tolerance=options.pop("tolerance"))
        if options.get("labels") is None and options.get("targets") is None:
            is_needed = self._config.model.takes_extra_features or options.get("units")
            options["labels"] = InUse([EXTRA_FEATURES]) if is_needed else ()
        return reading.read(source, **options)

    def __call__(self, structures: Any) -> Tensor:
        """Return (B,), or (B, K) for several targets, on the CPU. A classifier gives its probabilities.

        Anything other than a `Structures` goes through `load` first.
        """
        outputs = self._gather(structures, "out")
        return outputs.exp() if self._config.model.classification else outputs.squeeze(1)

    def embeddings(self, structures: Any) -> Tensor:
        """Return (B, hidden): the features of the atoms after the last convolution, averaged."""
        return self._gather(structures, "embeddings")

    def calculator(self) -> Calculator:
        """Return an ASE calculator of the total energy, the forces and the stress."""
        from lazygraph.alignn.runs.calculator import ForceField

        self._check_force_field("Train with a gradwise_weight to get a calculator.")
        return ForceField(self._label)

    def _label(self, structures: Structures) -> Structures:
        with torch.inference_mode(False):
            inputs = inputs_of(self._network, self._reading.with_its_axes(structures))
            graph = self._graphs(
                inputs, _ROUNDING_OF_DOUBLES if self._config.dtype == "float64" else _ROUNDING
            )
            outputs = run_batch(self._network, graph, with_forces=True, with_stress=self._config.has_stress)
        return self._in_ases_units(outputs, structures)

    def _gather(self, structures: Any, name: str) -> Tensor:
        structures = structures if isinstance(structures, Structures) else self.load(structures)
        if len(structures):
            return join(self._batches(structures), name)[name]
        model = self._config.model
        width = max(model.num_outputs, 2 * model.classification) if name == "out" else model.hidden_features
        return torch.empty(0, width, dtype=DTYPES[self._config.dtype])

    def _batches(
        self, structures: Structures, with_forces: bool = False, **limits: int | None
    ) -> Iterator[Outputs]:
        return run_in_batches(self._network, self._graphs, structures, with_forces, **limits)

    @property
    def _is_force_field(self) -> bool:
        model = self._config.model
        return model.fits_forces and model.output_features == 1 and not model.classification

    def _check_force_field(self, remedy: str) -> None:
        if not self._is_force_field:
            raise LazygraphError(f"{self._path} was not trained on an energy and forces. {remedy}")
        if causes := _departures_from_gradient(self._config):
            warnings.warn(
                f"{self._path} gives the forces that it was trained to give. They are not the gradient of "
                f"its energy, so dynamics will not conserve energy: {'; '.join(causes)}.",
                stacklevel=3,
            )

    def _in_ases_units(self, outputs: Outputs, structures: Structures) -> Structures:
        """Return the structures with their total energies, their forces and any stresses as their labels."""
        is_per_atom = self._config.fits_energy_per_atom and not any(self._config.scaling.is_total)
        properties = {"energy": outputs["out"][:, 0].double() * (structures.num_atoms if is_per_atom else 1)}
        if "stress" in outputs:
            stress = outputs["stress"].double() / GPA_PER_EV_PER_CUBIC_ANGSTROM
            properties["stress"] = (stress + stress.mT) / 2
        return structures.replace(
            properties=properties, atom_properties={"forces": outputs["forces"].double()}
        )


def _departures_from_gradient(config: Config) -> list[str]:
    """Name the settings by which a force field's forces are not the gradient of its total energy."""
    model = config.model
    causes = {
        "it multiplies by the number of atoms twice": model.force_multipliers > 1,
        "they are those of the energy per atom": config.fits_energy_per_atom and not model.force_multipliers,
        "add_reverse_forces is false": not model.add_reverse_forces,
        "lg_on_fly is false": model.alignn_layers and not model.lg_on_fly,
        f"grad_multiplier is {model.grad_multiplier}": model.grad_multiplier != -1,
        f"its link is {model.link}": model.link != "identity",
        "it removes their torque": model.remove_torque,
        "radius_graph_jarvis squares its vectors": config.neighbor_strategy == "radius_graph_jarvis",
    }
    return [cause for cause, applies in causes.items() if applies]
