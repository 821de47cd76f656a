"""`Predictor`: a trained run, ready for new structures."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lazygraph import potential
from lazygraph.alignn.atom_features import elements_of, skip_unknown_elements
from lazygraph.alignn.batches import default_device
from lazygraph.alignn.checkpoint import Checkpoint, Network
from lazygraph.alignn.config import DTYPES, LAZYGRAPH, Config
from lazygraph.alignn.inference import (
    explaining_lack_of_memory,
    inputs_of,
    join,
    run_batch,
    run_in_batches,
)
from lazygraph.alignn.label_options import EXTRA_FEATURES
from lazygraph.alignn.model import Outputs
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.alignn.run_folder import members_of
from lazygraph.engine.dispatch import CPU, default_gpu, parse_device
from lazygraph.errors import LazygraphError
from lazygraph.io.options import InUse
from lazygraph.labels import GPA_PER_EV_PER_CUBIC_ANGSTROM
from lazygraph.structures import Structures
from lazygraph.structures.elements import SYMBOLS

if TYPE_CHECKING:
    from ase import Atoms
    from ase.calculators.calculator import Calculator

__all__ = ["Predictor"]

# Finite differences move atoms by very little. So a calculator merges only values that differ by rounding.
_ROUNDING, _ROUNDING_OF_DOUBLES = 2e-6, 1e-12


class _Member(NamedTuple):
    network: Network
    graphs: NetworkGraphs


class Predictor:
    """The model of a run of `lazygraph train` or of ALIGNN. No structure's result depends on the others.

    Args:
        run: the run's folder or ALIGNN's zip, which stand for their best weights, or a file of weights.
            The folder of a cross-validation gives the mean of its folds' models.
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
        checkpoints = [Checkpoint.open(path) for path in members_of(Path(run).expanduser())]
        first = checkpoints[0]
        self._paths, self._config = [each.path for each in checkpoints], first.config
        self._reading, self._label_keys = first.reading, first.record.get("keys", {})
        # A total is that of the cell which the user gives.
        if any(any(each.config.scaling.is_total) for each in checkpoints):
            self._reading = replace(self._reading, primitive=False)
        seen = [each.record.get("elements") for each in checkpoints]
        self._elements = None if None in seen else {symbol for symbols in seen for symbol in symbols or ()}
        if device is None and self._config.model.moves_atoms:
            device = default_device("dgl")
        if device is None:
            device = default_gpu() or CPU
        device = parse_device(device)
        with explaining_lack_of_memory(None):
            self._members = [
                _Member(each.network(device, fuse), NetworkGraphs(each.config, device, symmetry))
                for each in checkpoints
            ]
        self._network, self._graphs = self._members[0]

    def load(self, source: Any, **options: Any) -> Structures:
        """Read structures as the run read its own. It takes what `lazygraph.load` takes, and `reader`.

        Unless you pass `labels` or `targets`, it reads no labels, and also the files that have none.
        """
        reading = self._reading.chosen(options.pop("reader", None), options.pop("primitive", None))
        if "tolerance" in options:
            reading = replace(reading, tolerance=options.pop("tolerance"))
        if options.get("labels") is None and options.get("targets") is None:
            is_needed = self._config.model.takes_extra_features or options.get("units")
            options = {"missing": "keep"} | options | {"labels": InUse([EXTRA_FEATURES]) if is_needed else ()}
        structures = reading.read(source, **options)
        return skip_unknown_elements(structures) if options.get("errors") == "skip" else structures

    def __call__(self, structures: Any) -> Tensor:
        """Return (B,), or (B, K) for several targets, on the CPU. A classifier gives its probabilities.

        It takes a `Structures`, or anything that `load` takes. Either way the cells become the run's.
        """
        outputs = self._gather(structures, "out")
        return outputs.exp() if self._config.model.classification else outputs.squeeze(1)

    def spread(self, structures: Any) -> Tensor:
        """Return the standard deviation of the folds' predictions, in the shape that a call gives."""
        if len(self._members) == 1:
            raise LazygraphError(f"{self._paths[0]} is one model, and has no spread. Train with --folds.")
        return self._gather(structures, "spread").squeeze(1)

    def embeddings(self, structures: Any) -> Tensor:
        """Return (B, hidden): the features of the atoms after the last convolution, averaged.

        Those of several folds stand side by side.
        """
        return self._gather(structures, "embeddings")

    def unseen_elements(self, structures: Any) -> list[tuple[str, ...]]:
        """Return each structure's elements that were in no training structure. Older runs cannot tell."""
        structures = structures if isinstance(structures, Structures) else self.load(structures)
        unseen: list[tuple[str, ...]] = [()] * len(structures)
        if self._elements is None:
            return unseen
        numbers, ptr = elements_of(structures).cpu(), structures.ptr.cpu()
        for number in numbers.unique().tolist():
            if 0 <= number < len(SYMBOLS) and SYMBOLS[number] not in self._elements:
                atoms = (numbers == number).any(1).nonzero()[:, 0]
                for row in torch.bucketize(atoms, ptr[1:], right=True).unique().tolist():
                    unseen[row] += (SYMBOLS[number],)
        return unseen

    def calculator(self) -> Calculator:
        """Return an ASE calculator of the total energy, the forces and the stress."""
        self._check_force_field("Train with a gradwise_weight to get a calculator.")
        return potential.Calculator._from_function(self._evaluate)

    def _evaluate(self, atoms: Atoms) -> potential.Evaluation:
        structures = Structures.from_objects(atoms)
        self._warn_of_unseen_elements(structures)
        rounding = _ROUNDING_OF_DOUBLES if self._config.dtype == "float64" else _ROUNDING
        with torch.inference_mode(False):
            inputs = inputs_of(self._network, self._reading.with_its_axes(structures))
            outputs = [
                run_batch(network, graphs(inputs, rounding), True, self._config.has_stress)
                for network, graphs in self._members
            ]
        labelled = self._in_ases_units(self._combine(outputs), structures)
        stress = labelled.properties.get("stress") if atoms.cell.rank == 3 else None
        return potential.Evaluation(labelled.properties["energy"], labelled.atom_properties["forces"], stress)

    def _gather(self, structures: Any, name: str) -> Tensor:
        model = self._config.model
        if not isinstance(structures, Structures):
            structures = self.load(structures)
        elif len(structures):
            structures = self._in_its_cells(structures)
        if len(structures):
            self._warn_of_unseen_elements(structures)
            return join(self._batches(structures), name)[name]
        width = max(model.num_outputs, 2) if model.classification else model.num_outputs
        if name == "embeddings":
            width = model.hidden_features * len(self._members)
        return torch.empty(0, width, dtype=DTYPES[self._config.dtype])

    def _in_its_cells(
        self, structures: Structures, reader: str | None = None, primitive: bool | None = None
    ) -> Structures:
        """Return the structures as `load` would give them. Our own model does not mind the cell."""
        reading = self._reading.chosen(reader, primitive)
        if not reading.primitive or self._config.model.name == LAZYGRAPH:
            return reading.with_its_axes(structures)
        inputs = inputs_of(self._network, structures).to(CPU)
        return reading.read([inputs], extensive=()).replace(report=structures.report)

    def _warn_of_unseen_elements(self, structures: Structures) -> None:
        unseen = self.unseen_elements(structures)
        if rows := [row for row, symbols in enumerate(unseen) if symbols]:
            more = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            symbols = ", ".join(sorted({symbol for each in unseen for symbol in each}))
            warnings.warn(
                f"The run never saw {symbols}, so do not trust it on {structures.ids[rows[0]]}{more}.",
                stacklevel=4,
            )

    def _batches(
        self, structures: Structures, with_forces: bool = False, **limits: int | None
    ) -> Iterator[Outputs]:
        """Yield the outputs of each batch. The first model's graphs decide its size."""
        inputs, done = inputs_of(self._network, structures), 0
        for first in run_in_batches(self._network, self._graphs, inputs, with_forces, **limits):
            rows = slice(done, done + len(first["out"]))
            others = [
                run_batch(network, graphs(inputs[rows]), with_forces, "stress" in first)
                for network, graphs in self._members[1:]
            ]
            yield self._combine([first, *others])
            done = rows.stop

    def _combine(self, members: list[Outputs]) -> Outputs:
        """Return the mean of the members' outputs, and the "spread" of their predictions."""
        if len(members) == 1:
            return members[0]
        stacks = {name: torch.stack([outputs[name] for outputs in members]) for name in members[0]}
        combined = {name: values.mean(0) for name, values in stacks.items()}
        predictions = stacks["out"]
        if self._config.model.classification:
            predictions = predictions.exp()
            combined["out"] = predictions.mean(0).log()
        combined["spread"] = predictions.std(0, correction=0)
        combined["embeddings"] = torch.cat(list(stacks["embeddings"]), 1)
        return combined

    @property
    def _is_force_field(self) -> bool:
        model = self._config.model
        return model.fits_forces and model.output_features == 1 and not model.classification

    def _check_force_field(self, remedy: str) -> None:
        if not self._is_force_field:
            raise LazygraphError(f"{self._paths[0]} was not trained on an energy and forces. {remedy}")
        if causes := _departures_from_gradient(self._config):
            warnings.warn(
                f"{self._paths[0]} gives the forces that it was trained to give. They are not the "
                f"gradient of its energy, so dynamics will not conserve energy: {'; '.join(causes)}.",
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
