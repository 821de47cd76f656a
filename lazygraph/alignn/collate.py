"""`Collate`: structures in, the batch that ALIGNN's models take out."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.utils.data import Dataset

from lazygraph.adapters.base import pinnable
from lazygraph.alignn.atom_features import check_elements, feature_table, features_of
from lazygraph.alignn.batches import (
    batch_maker,
    check_label_names,
    choose_backend,
    default_device,
    fields_of,
    fractions_and_volumes,
    geometry_inputs,
    lengths_and_angles,
)
from lazygraph.alignn.config import CONFIG_NAME, DTYPES, RECORD_NAME, read_config, read_run
from lazygraph.alignn.graphs import Strategy
from lazygraph.alignn.label_options import EXTRA_FEATURES, TRAINER_LABELS, LabelOptions
from lazygraph.alignn.records import gather
from lazygraph.builder import Counts, GraphBuilder
from lazygraph.engine.dispatch import CPU, parse_device
from lazygraph.errors import check_choice
from lazygraph.rules import LineGraph, Radius
from lazygraph.structures import Structures
from lazygraph.structures.cells import complete_cells
from lazygraph.structures.core import unchecked
from lazygraph.structures.datasets import gather_in_chunks, map_chunks
from lazygraph.structures.elements import has_mixed_site, occupant_columns, refuse_mixed

if TYPE_CHECKING:
    from alignn.config import TrainingConfig

__all__ = ["Collate"]

# The targets travel to the device among the properties, under a name that no label can have.
_TARGETS = ""
# In Å: above the rounding of any file, so that a crystal's graph does not depend on its format.
TIE_TOLERANCE = 1e-4


class Collate:
    """Builds what ALIGNN's collate function gives, `(g, lg, lattices, targets)`, from structures.

    Call it on a `Structures`, or on one or a list of: ALIGNN's records, or anything that a `GraphBuilder`
    takes. Without a line graph it returns `(g, lattices, targets)`, as ALIGNN does. It is picklable. The
    options that ALIGNN's `get_train_val_loaders` has keep their meanings and defaults. Lengths are in Å.

    Args:
        neighbor_strategy: "k-nearest", "radius_graph", "radius_graph_jarvis", "fast_graph", "torch_graph"
            or "pure_torch".
        cutoff: "k-nearest" finds its neighbors at any distance, so its graph does not depend on this.
        max_neighbors: a floor for "k-nearest", and a cap, or None, for the last three strategies.
        atom_features: "cgcnn", "basic", "cfid", "atomic_number", or names of JARVIS's element properties.
        use_canonize: false makes "k-nearest" hold an edge once for each end that selects it.
        cutoff_extra: the step by which a radius graph grows while a structure's last atom has no edge.
        three_body_cutoff: the longest edge in a triplet of "pure_torch". None is `cutoff`.
        line_graph: whether to build it. `compute_line_graph`, the name in ALIGNN's config, overrides it.
        use_lattice_prop: give the cell's lengths and angles as extra features, where there are no others.
        tie_tolerance: "k-nearest" also keeps neighbors this close to the last. None is 1e-4, so that the
            graph does not depend on rotation. Zero gives ALIGNN's own graph.
        target: the property or key that holds the target, or several. None is "target", or else NaN.
        target_atomwise, target_grad: labels with a row for each atom, to put in `g.ndata` under these names.
        target_stress, target_additional_output: labels of a structure, to repeat on its atoms.
        classification: give the targets as int64.
        classification_threshold: the class is 1 for a target above it, and otherwise 0.
        target_multiplication_factor: scales the target, before any threshold.
        dtype: of all floats. None is torch's default.
        backend: "dgl", "torch" for ALIGNN's `TorchGraph`, or "auto" for DGL where it imports.
        device: None is the current CUDA device, where there is one and the back end runs on it.
        threads, max_bytes: as for `GraphBuilder`.
    """

    def __init__(
        self,
        *,
        neighbor_strategy: str = "k-nearest",
        cutoff: float = 8.0,
        max_neighbors: int | None = 12,
        atom_features: str | Sequence[str] = "cgcnn",
        use_canonize: bool = True,
        cutoff_extra: float = 3.0,
        three_body_cutoff: float | None = None,
        line_graph: bool = True,
        compute_line_graph: bool | None = None,
        use_lattice_prop: bool = False,
        tie_tolerance: float | None = None,
        target: str | Sequence[str] | None = None,
        target_atomwise: str | None = None,
        target_grad: str | None = None,
        target_stress: str | None = None,
        target_additional_output: str | None = None,
        classification: bool = False,
        classification_threshold: float | None = None,
        target_multiplication_factor: float | None = None,
        dtype: torch.dtype | str | None = None,
        backend: Literal["auto", "dgl", "torch"] = "auto",
        device: torch.device | str | int | None = None,
        threads: int | None = None,
        max_bytes: float | None = None,
    ) -> None:
        if tie_tolerance is None:
            tie_tolerance = TIE_TOLERANCE if neighbor_strategy == "k-nearest" else 0.0
        self._strategy = Strategy(
            neighbor_strategy=neighbor_strategy,
            cutoff=cutoff,
            max_neighbors=max_neighbors,
            use_canonize=use_canonize,
            cutoff_extra=cutoff_extra,
            three_body_cutoff=three_body_cutoff,
            line_graph=line_graph if compute_line_graph is None else compute_line_graph,
            tie_tolerance=tie_tolerance,
        )
        self._labels = LabelOptions(
            target=target if isinstance(target, str | None) else tuple(target),
            target_atomwise=target_atomwise,
            target_grad=target_grad,
            target_stress=target_stress,
            target_additional_output=target_additional_output,
            classification=classification,
            classification_threshold=classification_threshold,
            target_multiplication_factor=target_multiplication_factor,
        )
        check_label_names(self._strategy, self._labels)
        self._atom_features = atom_features if isinstance(atom_features, str) else tuple(atom_features)
        feature_table(self._atom_features, CPU, torch.float32)  # Refuses an unknown set now, not in a worker.
        self._use_lattice_prop = use_lattice_prop
        check_choice("dtype", dtype, (None, *DTYPES, *DTYPES.values()))
        self._limits: dict[str, Any] = {"threads": threads, "max_bytes": max_bytes}
        GraphBuilder(Radius(cutoff), **self._limits)  # Refuses bad limits now.
        self.dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype
        self.backend = choose_backend(backend)
        self.device = None if device is None else parse_device(device)
        _warn_of_surprises(self._strategy)

    @classmethod
    def from_config(
        cls, config: TrainingConfig | Mapping[str, Any] | str | os.PathLike[str], **overrides: Any
    ) -> Collate:
        """Return the collate function for ALIGNN's config, given as an object, a dict or a file.

        Given a run's folder, or the config in it, it makes the graphs on which that run was trained.

        What the config leaves out takes the default of ALIGNN's config, such as a cutoff of 5 Å. The labels
        in the model's loss are attached where the structures have them.
        """
        path = Path(config) if isinstance(config, str | os.PathLike) else None
        if path and path.name == CONFIG_NAME and path.with_name(RECORD_NAME).exists():
            path = path.parent
        settings = read_run(path)[0] if path and path.is_dir() else read_config(config)
        # The strategy decides whether the three_body_cutoff and the tie_tolerance apply.
        settings.neighbor_strategy = overrides.get("neighbor_strategy", settings.neighbor_strategy)
        if settings.neighbor_strategy != "k-nearest":
            settings.tie_tolerance = 0.0
        labels: dict[str, Any] = dict(TRAINER_LABELS[name] for name in settings.model.further_labels)
        labels["target"] = settings.target
        options: dict[str, Any] = settings.graph_options() | {
            "classification_threshold": settings.classification_threshold,
            "target_multiplication_factor": settings.target_multiplication_factor,
            "dtype": settings.dtype,
            "backend": "torch" if settings.model.is_pure else "auto",
        }
        collate = cls(**options | labels | overrides)
        optional = frozenset(name for option, name in labels.items() if option not in overrides)
        collate._labels = replace(collate._labels, optional=optional)
        return collate

    def __repr__(self) -> str:
        options = vars(self._strategy) | {"atom_features": self._atom_features, "backend": self.backend}
        return f"Collate({', '.join(f'{name}={value!r}' for name, value in options.items())})"

    @property
    def line_graph(self) -> LineGraph | None:
        return self._strategy.line_graph_rule()

    def count(self, structures: Any) -> Counts:
        """Return each structure's atoms, edges and triplets, as a `BudgetSampler` needs them.

        Its memory is bounded. Takes what a call takes, and any map-style dataset of those.
        """
        convert = self._lazygraph_convert
        is_dataset = isinstance(structures, Dataset)
        chunks = gather_in_chunks(structures, convert) if is_dataset else [convert(structures)]
        # max_bytes limits a batch, and these are no batches.
        placement = {"device": self.device, "threads": self._limits["threads"]}
        counts = map_chunks(partial(self._strategy.count, **placement), chunks)
        return Counts(*map(torch.cat, zip(*counts, strict=True)))

    @property
    def _lazygraph_convert(self) -> Callable[..., Structures]:
        """`Loader` and `BudgetSampler` gather a dataset's items with this."""
        return partial(gather, self._labels)

    def __call__(self, items: Any) -> tuple[Any, ...]:
        structures = items if isinstance(items, Structures) else self._lazygraph_convert(items)
        check_elements(structures)
        if self._strategy.neighbor_strategy == "pure_torch" and self._labels.target_grad:
            refuse_mixed(structures, "a pure_torch force field, for the repulsion of its nuclei,")
        device = self.device or default_device(self.backend)
        graph = self._strategy.build(
            self._inputs(structures), device=device, dtype=self.dtype, **self._limits
        )
        dtype = graph.vectors.dtype
        if dtype.itemsize < 4:  # ALIGNN's model and loss take all in one dtype.
            graph = graph._convert(dtype, dtype)
        targets = graph.properties.pop(_TARGETS)
        atoms, edges, triplets = fields_of(graph, self._strategy, features_of(graph, self._atom_features))
        make_batch = batch_maker(self.backend)
        g = make_batch(graph.edge_index, graph.num_atoms, graph.num_edges, atoms, edges)
        if graph.triplet_index is None:
            return pinnable((g, graph.cell, targets), graph.device)
        lg = make_batch(graph.triplet_index, graph.num_edges, graph.num_triplets, edges, triplets)
        return pinnable((g, lg, graph.cell, targets), graph.device)

    def _inputs(self, structures: Structures) -> Structures:
        """Return the structures with just the properties that the batch needs, which share one upload."""
        inputs = unchecked(**vars(structures))
        inputs.cell = complete_cells(structures)
        inputs.properties, inputs.atom_properties = geometry_inputs(
            self._strategy.neighbor_strategy, *fractions_and_volumes(inputs)
        )
        if self._use_lattice_prop:
            inputs.properties[EXTRA_FEATURES] = lengths_and_angles(inputs.cell)
        inputs.properties |= self._labels.of_structures(structures)
        inputs.properties[_TARGETS] = self._labels.targets(structures)
        inputs.atom_properties |= self._labels.of_atoms(structures)
        if has_mixed_site(structures):
            inputs.atom_properties |= occupant_columns(structures.atom_properties)
        return inputs


def _warn_of_surprises(strategy: Strategy) -> None:
    name = strategy.neighbor_strategy
    if strategy.three_body_cutoff is not None and name != "pure_torch":
        warnings.warn(
            f"As in ALIGNN, three_body_cutoff applies to pure_torch, and not to {name}.", stacklevel=3
        )
    if name == "radius_graph_jarvis":
        warnings.warn(
            "As in ALIGNN, radius_graph_jarvis gives the squares of each vector's components as `r`, so its "
            "lengths and angles are wrong. Train new models with radius_graph.",
            stacklevel=3,
        )
