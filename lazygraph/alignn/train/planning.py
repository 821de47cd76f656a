"""From the flags of `lazygraph train` to a `Run`: new, restarted from weights, or resumed."""

from __future__ import annotations

import json
import math
import warnings
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lazygraph.alignn.atom_features import elements_of, skip_unknown_elements
from lazygraph.alignn.checkpoint import Checkpoint
from lazygraph.alignn.collate import TIE_TOLERANCE
from lazygraph.alignn.config import LAZYGRAPH, Config, read_config
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.alignn.reading import Reading
from lazygraph.alignn.run_folder import CURRENT_WEIGHTS, LAST_WEIGHTS, STATE
from lazygraph.alignn.train import fine_tuning, settings
from lazygraph.alignn.train.calibration import calibrate, default_batch_size
from lazygraph.alignn.train.data import LabelKeys, TrainingData, read_training_data, rows_with_targets
from lazygraph.alignn.train.distributed import Rank
from lazygraph.alignn.train.set_record import Sets
from lazygraph.alignn.train.sets import ChosenSets, SplitOptions
from lazygraph.alignn.weights import read_saved, read_weights
from lazygraph.common.tf32 import has_tf32
from lazygraph.errors import LazygraphError, StructureError
from lazygraph.labels import TARGET
from lazygraph.structures import Structures
from lazygraph.structures.elements import SYMBOLS

_KEPT_ON_RESUMING = (
    "batch_size learning_rate weight_decay optimizer scheduler dtype random_seed classification_threshold "
    "target_multiplication_factor"
).split()
# The key of the data's checksums in a saved state.
_DATA = "the structures or their labels"

History = dict[str, list[list[float]]]  # For "train" and "val", a row of losses for each epoch.


@dataclass
class Run:
    """All that a training needs, read and checked before any file is written.

    Attributes:
        structures: as in `TrainingData`.
        target_names: as the user gave them, for the report.
        elements: those that the weights will have been trained on, if that is known.
        budget: `BudgetSampler`'s limits, or nothing for batches of the config's size.
        restart: the checkpoint whose weights it starts from.
        state: what was saved after the last whole epoch, if it resumes.
        inputs: the files that stay in place when an earlier run is moved aside. Weights are not among
            them, as they would be read with this run's config and scaling.
    """

    config: Config
    structures: Structures
    target_names: tuple[str, ...]
    keys: LabelKeys
    chosen: ChosenSets
    elements: list[str] | None
    reading: Reading
    budget: dict[str, Any]
    freeze: bool
    fuse: bool
    symmetry: bool
    tf32: bool
    restart: Checkpoint | None
    state: dict[str, Any] | None
    inputs: list[Path]

    @cached_property
    def sets(self) -> Sets:
        return self.chosen.record.sets

    @property
    def folder(self) -> Path:
        return Path(self.config.output_dir)

    @property
    def is_finished(self) -> bool:
        if self.state is None or not self.state["is_finished"]:
            return False
        return self.state["epoch"] >= self.config.epochs or self.stops_early(self.state["history"])

    def best_epoch(self, history: History) -> int:
        """Return the epoch of the lowest validation loss, from 1. Without a validation set, the last."""
        losses = [row[0] for row in history["val"]]
        return losses.index(min(losses)) + 1 if len(self.sets["val"]) else len(losses)

    def stops_early(self, history: History) -> bool:
        patience, done = self.config.n_early_stopping, len(history["val"])
        return patience is not None and done > 0 and done - self.best_epoch(history) >= patience

    def uses_tf32(self, device: torch.device) -> bool:
        """Tell whether the training steps multiply in TF32. Forces need all of float32's digits."""
        is_suited = self.config.dtype == "float32" and not self.config.model.fits_forces
        return self.tf32 and is_suited and has_tf32(device)

    def identity(self) -> dict[str, Any]:
        """Return what must be the same for a run to resume."""
        labels = self.structures.properties | self.structures.atom_properties
        # The offset hides a zero that another machine's arithmetic leaves as 1e-16.
        geometry = [(values + 1).float() for values in (self.structures.positions, self.structures.cell)]
        parts = [self.structures.numbers, *geometry, *(values.float() for values in labels.values())]
        return identity_of(self.config, self.reading) | {
            "max_triplets": self.budget.get("max_triplets"),
            "freeze": self.freeze,
            "the choice of the sets": self.chosen.choice,
            _DATA: sorted(zlib.crc32(part.contiguous().numpy().data) for part in parts),
            "the ids": [zlib.crc32(self.structures.ids.data.data)],
        }


def identity_of(config: Config, reading: Reading) -> dict[str, Any]:
    """Return the settings that must be the same for a run to resume."""
    of_training = {name: getattr(config, name) for name in _KEPT_ON_RESUMING}
    return of_training | config.model.to_dict() | reading.to_record() | config.graph_options()


@dataclass
class TrainOptions:
    """The flags of `lazygraph train`. `overrides` go into the config, and `reading_options` to `load`."""

    root_dir: str
    output_dir: str
    config_name: Path | None
    overrides: dict[str, Any]
    keys: LabelKeys
    split: SplitOptions
    reading_options: dict[str, Any]
    reader: str | None
    primitive: bool | None
    tie_tolerance: float | None
    restart_model_path: Path | None
    resume: bool
    freeze: bool
    fuse: bool
    symmetry: bool
    tf32: bool
    max_triplets: int | None

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser()

    def asks_to_resume(self) -> bool:
        return self.resume or (
            self.config_name is not None and read_config(self.config_name).resume_checkpoint
        )


def plan_run(options: TrainOptions, rank: Rank) -> Run:
    """Read and check everything, and write nothing."""
    resumes = options.asks_to_resume() and (options.folder / STATE).exists()
    is_fine_tuned = options.restart_model_path is not None
    source = options.folder if resumes else options.restart_model_path
    earlier = Checkpoint.open(source) if source else None
    restart = None if resumes else earlier
    config = _choose_config(options, earlier, resumes)
    settings.check_model(config, earlier, rank.device)

    data = _read_data(options, config, earlier, resumes)
    settings.fit_to_labels(config, data, is_fine_tuned)
    structures, rows = data.structures, rows_with_targets(data)
    if resumes:
        chosen = options.split.resume(structures, rows, config, options.folder)
    else:
        chosen = options.split.divide(structures, rows, config, restart.path if restart else None)

    training = structures[chosen.record.sets["train"]]
    calibrate(config, data, training, earlier, resumes)
    config.tie_tolerance = _tolerance(options, config, data.reading, earlier)
    has_own_defaults = config.model.name == LAZYGRAPH or "model" not in config.given
    if has_own_defaults and "batch_size" not in config.given and not resumes:
        config.batch_size = default_batch_size(len(training) // rank.world_size)
    NetworkGraphs(config, rank.device)  # Refuses bad options of the graphs now.

    inputs = [
        options.config_name,
        options.split.file,
        options.reading_options["targets"],
        Path(options.root_dir),
    ]
    run = Run(
        config=config,
        structures=structures,
        target_names=data.targets,
        keys=options.keys,
        chosen=chosen,
        elements=_elements(training, config, earlier, is_fine_tuned),
        reading=data.reading,
        budget=_budget(options),
        freeze=options.freeze,
        fuse=options.fuse,
        symmetry=options.symmetry,
        tf32=options.tf32,
        restart=None,
        state=None,
        inputs=[path for path in inputs if path is not None],
    )
    _check_sizes(run, rank, len(rows))
    if restart:
        run.restart = fine_tuning.with_suitable_head(restart, config, training)
    if resumes and earlier:
        run.state = _read_state(run, earlier, rank)
    return run


def _choose_config(options: TrainOptions, earlier: Checkpoint | None, resumes: bool) -> Config:
    """Return the user's config or the default, with the flags and what the earlier weights dictate."""
    if options.freeze and earlier is None:
        raise LazygraphError("--freeze would keep random weights. Pass --restart_model_path.")
    config = settings.read_training_config(options.config_name, earlier, resumes)
    config = replace(config, **options.overrides, output_dir=str(options.folder), model=replace(config.model))
    config.given |= set(options.overrides)
    config.model.classification |= config.classification_threshold is not None
    if earlier and options.restart_model_path:
        config = settings.with_model_of(earlier, config)
    if earlier:
        settings.inherit(config, earlier, resumes)
    return config


def _read_data(
    options: TrainOptions, config: Config, earlier: Checkpoint | None, resumes: bool
) -> TrainingData:
    """Read the structures as the flags say, or else as the earlier run did."""
    usual = earlier.reading if earlier else Reading("lazygraph", primitive=True)
    asked = usual.chosen(options.reader, options.primitive)
    keys = replace(options.keys, split=options.split.tag, group=options.split.group)
    is_settled = resumes or options.primitive is not None
    data = read_training_data(options.root_dir, config, asked, keys, is_settled, **options.reading_options)
    if options.reading_options["errors"] == "skip":
        data = data._replace(structures=skip_unknown_elements(data.structures))
    if data.reading != asked and (earlier or options.reader or options.primitive is not None):
        how = "reduces cells" if data.reading.primitive else "keeps cells as they are"
        warnings.warn(
            f"For {options.root_dir}, the run {how}, with the reader {data.reading.reader}.", stacklevel=1
        )
    return data


def _elements(
    training: Structures, config: Config, earlier: Checkpoint | None, is_fine_tuned: bool
) -> list[str] | None:
    """Return the elements that the weights will have seen, or None if the earlier run does not say."""
    before = fine_tuning.elements_known(earlier, config) if earlier else None
    if before is None and is_fine_tuned:
        return None
    return sorted({*(before or ()), *(SYMBOLS[number] for number in elements_of(training).unique().tolist())})


def _tolerance(options: TrainOptions, config: Config, reading: Reading, earlier: Checkpoint | None) -> float:
    if options.tie_tolerance is not None:
        return options.tie_tolerance
    if config.neighbor_strategy != "k-nearest":
        return 0.0
    if earlier:
        return earlier.config.tie_tolerance
    return TIE_TOLERANCE if reading.reader == "lazygraph" else 0.0


def _budget(options: TrainOptions) -> dict[str, int]:
    if options.max_triplets is None:
        return {}
    most = {"max_structures": options.overrides["batch_size"]} if "batch_size" in options.overrides else {}
    return {"max_triplets": options.max_triplets} | most


def _check_sizes(run: Run, rank: Rank, labelled: int) -> None:
    config, size = run.config, len(run.sets["train"])
    if not size:
        raise LazygraphError(
            f"The training set is empty, of {labelled:,} structures with a target. Enlarge it."
        )
    if not run.budget and size < config.batch_size * rank.world_size:
        ranks = f" on each of {rank.world_size} ranks" if rank.world_size > 1 else ""
        raise LazygraphError(
            f"The {size} training structures fill no batch of {config.batch_size}{ranks}. Lower --batch_size."
        )
    if config.epochs > (config.lr_total_epochs or math.inf) and config.scheduler == "onecycle":
        raise LazygraphError(f"The {config.epochs} epochs outlast the config's lr_total_epochs. Raise that.")
    if config.model.classification and config.classification_threshold is None:
        strays = settings.stray_classes(config.model, run.structures.properties[TARGET])
        if len(strays):
            raise StructureError(
                f"Structure {run.structures.ids[int(strays[0])]} has a target that is no class from 0 to "
                f"{config.model.num_classes - 1}. Pass --classification_threshold."
            )


def _read_state(run: Run, saved: Checkpoint, rank: Rank) -> dict[str, Any]:
    """Return the state to resume from, having checked that it is this run's."""
    state = read_saved(run.folder / STATE)
    if "identity" not in state:
        state |= _rest_of_alignns_state(run.folder, saved, state["epoch"])
    state["identity"].pop("the sets", None)  # Earlier releases divided anew, where this one reads the sets.
    state["identity"].get(_DATA, []).sort()  # They also ordered the checksums by other names for the labels.
    now = run.identity()
    if changed := [name for name, value in state["identity"].items() if now.get(name) != value]:
        raise LazygraphError(
            f"The run in {run.folder} cannot resume, as this one differs in {', '.join(changed)}. Repeat its "
            "command, or start a new run without --resume and resume_checkpoint."
        )
    if state["epoch"] >= run.config.epochs:
        run.config.epochs = state["epoch"]  # At most the report is left.
        return state
    ranks = saved.record.get("world_size", rank.world_size)
    if ranks != rank.world_size:
        warnings.warn(f"The run began on {ranks} ranks, so its batches change from here on.", stacklevel=1)
    spans = [config.lr_total_epochs or config.epochs for config in (saved.config, run.config)]
    if spans[0] != spans[1] and run.config.scheduler == "onecycle":
        warnings.warn(
            f"The learning rate followed a cycle of {spans[0]} epochs, and now jumps to one of {spans[1]}. "
            "To train in parts, set the config's lr_total_epochs from the start.",
            stacklevel=1,
        )
    return state


def _rest_of_alignns_state(folder: Path, saved: Checkpoint, epochs: int) -> dict[str, Any]:
    """Return the part of the state that ALIGNN's trainer keeps in other files."""
    history: History = {"train": [], "val": []}
    with suppress(OSError, RecursionError, TypeError, ValueError):
        for name in history:
            history[name] = json.loads((folder / f"history_{name}.json").read_bytes())[:epochs]
    if any(len(rows) != epochs for rows in history.values()):
        raise LazygraphError(
            f"The history in {folder} does not cover its {epochs} epochs, so the run cannot resume. "
            f"Start from its weights with --restart_model_path {folder / CURRENT_WEIGHTS}."
        )
    return {
        "identity": identity_of(saved.config, saved.reading),
        "model": read_weights(folder / CURRENT_WEIGHTS),
        "history": history,
        "is_finished": (folder / LAST_WEIGHTS).exists(),
    }
