"""From the flags of `lazygraph train` to a `Run`: new, restarted from weights, or resumed."""

from __future__ import annotations

import json
import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lazygraph.alignn.collate import TIE_TOLERANCE
from lazygraph.alignn.config import LAZYGRAPH, Config, read_config
from lazygraph.alignn.elements import elements_of, skip_unknown_elements
from lazygraph.alignn.graphs import NetworkGraphs
from lazygraph.alignn.runs import settings
from lazygraph.alignn.runs.calibration import calibrate, default_batch_size
from lazygraph.alignn.runs.checkpoints import Checkpoint
from lazygraph.alignn.runs.distributed import Rank
from lazygraph.alignn.runs.folder import CURRENT_WEIGHTS, LAST_WEIGHTS, STATE
from lazygraph.alignn.runs.reading import Reading
from lazygraph.alignn.runs.run import Run, identity_of
from lazygraph.alignn.runs.sets import Division
from lazygraph.alignn.runs.training_data import Keys, read_training_data, rows_with_targets
from lazygraph.alignn.runs.weights import read_saved, read_weights
from lazygraph.errors import LazygraphError, StructureError
from lazygraph.labels import TARGET
from lazygraph.structures import Structures
from lazygraph.structures.elements import SYMBOLS


@dataclass
class Request:
    """`overrides` go into the config, and `reading_options` to `load`. The rest are flags."""

    root_dir: str
    output_dir: str
    config_name: Path | None
    overrides: dict[str, Any]
    keys: Keys
    division: Division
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


def plan_run(request: Request, rank: Rank) -> Run:
    """Read and check everything, and write nothing."""
    folder, division = request.folder, request.division
    given = settings.read_training_config(request.config_name) if request.config_name else None
    resumes = request.asks_to_resume() and (folder / STATE).exists()
    source = folder if resumes else request.restart_model_path
    earlier = Checkpoint.open(source) if source else None
    if request.freeze and earlier is None:
        raise LazygraphError("--freeze would keep random weights. Pass --restart_model_path.")
    config = given or (earlier.config if earlier and resumes else settings.default_config(earlier))
    config = replace(config, **request.overrides, output_dir=str(folder), model=replace(config.model))
    config.given |= set(request.overrides)
    config.model.classification |= config.classification_threshold is not None
    if earlier and request.restart_model_path:
        config = settings.with_model_of(earlier, config)
    if earlier:
        settings.inherit(config, earlier, bool(resumes))
    settings.check_model(config, earlier, rank.device)
    if config.neighbor_strategy == "radius_graph_jarvis" and earlier is None:
        raise LazygraphError(
            "radius_graph_jarvis gives wrong lengths and angles, and serves only existing weights. "
            "Set neighbor_strategy to radius_graph."
        )

    usual = earlier.reading if earlier else Reading("lazygraph", primitive=True)
    asked = usual.chosen(request.reader, request.primitive)
    keys = replace(request.keys, split=division.tag, group=division.group)
    data = read_training_data(
        request.root_dir,
        config,
        asked,
        keys,
        bool(resumes) or request.primitive is not None,
        **request.reading_options,
    )
    if request.reading_options["errors"] == "skip":
        data = data._replace(structures=skip_unknown_elements(data.structures))
    structures, reading = data.structures, data.reading
    if reading != asked and (earlier or request.reader or request.primitive is not None):
        how = "reduces cells" if reading.primitive else "keeps cells as they are"
        warnings.warn(
            f"For {request.root_dir}, the run {how}, with the reader {reading.reader}.", stacklevel=1
        )
    settings.fit_to_labels(config, data, bool(request.restart_model_path))
    rows = rows_with_targets(data)
    restart = None if resumes else earlier
    if resumes:
        divided = division.resume(structures, rows, config, folder)
    else:
        divided = division.divide(structures, rows, config, restart.path if restart else None)
    sets = divided.record.sets
    calibrate(config, data, sets["train"], earlier, bool(resumes))
    config.tie_tolerance = _tolerance(request, config, reading, earlier)
    named = [request.config_name, division.file, request.reading_options["targets"]]
    run = Run(
        config=config,
        structures=structures,
        target_names=data.targets,
        divided=divided,
        elements=_elements(structures[sets["train"]], earlier, bool(request.restart_model_path)),
        reading=reading,
        budget=_budget(request),
        freeze=request.freeze,
        fuse=request.fuse,
        symmetry=request.symmetry,
        tf32=request.tf32,
        restart=restart,
        state=None,
        named=list(filter(None, [*named, Path(request.root_dir)])),
    )
    is_open = config.model.name == LAZYGRAPH or not request.config_name
    if is_open and "batch_size" not in config.given and not resumes:
        config.batch_size = default_batch_size(len(sets["train"]) // rank.world_size)
    _check_sizes(run, rank, len(rows))
    NetworkGraphs(config, rank.device)  # Refuses bad options of the graphs now.
    if resumes and earlier:
        run.state = _read_state(run, earlier, rank)
    return run


def _elements(training: Structures, earlier: Checkpoint | None, is_fine_tuned: bool) -> list[str] | None:
    before = earlier.record.get("elements") if earlier else None
    if before is None and is_fine_tuned:
        return None
    return sorted({*(before or ()), *(SYMBOLS[number] for number in elements_of(training).unique().tolist())})


def _tolerance(request: Request, config: Config, reading: Reading, earlier: Checkpoint | None) -> float:
    if request.tie_tolerance is not None:
        return request.tie_tolerance
    if config.neighbor_strategy != "k-nearest":
        return 0.0
    if earlier:
        return earlier.config.tie_tolerance
    return TIE_TOLERANCE if reading.reader == "lazygraph" else 0.0


def _budget(request: Request) -> dict[str, int]:
    if request.max_triplets is None:
        return {}
    most = {"max_structures": request.overrides["batch_size"]} if "batch_size" in request.overrides else {}
    return {"max_triplets": request.max_triplets} | most


def _check_sizes(run: Run, rank: Rank, labelled: int) -> None:
    config, size = run.config, len(run.sets["train"])
    if not size:
        raise LazygraphError(
            f"The training set is empty, of {labelled:,} structures with a target. Enlarge it."
        )
    if not run.budget and size < config.batch_size * rank.world_size:
        ranks = f" on each of {rank.world_size} ranks" * (rank.world_size > 1)
        raise LazygraphError(
            f"The {size} training structures fill no batch of {config.batch_size}{ranks}. Lower --batch_size."
        )
    if config.epochs > (config.lr_total_epochs or math.inf) and config.scheduler == "onecycle":
        raise LazygraphError(f"The {config.epochs} epochs outlast the config's lr_total_epochs. Raise that.")
    if config.model.classification and config.classification_threshold is None:
        targets = run.structures.properties[TARGET].nan_to_num()
        if len(strays := torch.isin(targets, torch.arange(config.model.num_classes), invert=True).nonzero()):
            raise StructureError(
                f"Structure {run.structures.ids[int(strays[0, 0])]} has a target that is no class from 0 to "
                f"{config.model.num_classes - 1}. Pass --classification_threshold."
            )


def _read_state(run: Run, saved: Checkpoint, rank: Rank) -> dict[str, Any]:
    """ALIGNN, and lazygraph when it ran ALIGNN's trainer, keep part of the state in other files."""
    state = read_saved(run.folder / STATE)
    if "identity" not in state:
        rows: dict[str, list[list[float]]] = {"train": [], "val": []}
        with suppress(OSError, RecursionError, TypeError, ValueError):
            for name in rows:
                rows[name] = json.loads((run.folder / f"history_{name}.json").read_bytes())[: state["epoch"]]
        if any(len(each) != state["epoch"] for each in rows.values()):
            raise LazygraphError(
                f"The history in {run.folder} does not cover its {state['epoch']} epochs, so the run cannot "
                f"resume. Start from its weights with --restart_model_path {run.folder / CURRENT_WEIGHTS}."
            )
        state |= {
            "identity": identity_of(saved.config, saved.reading),
            "model": read_weights(run.folder / CURRENT_WEIGHTS),
            "history": rows,
            "is_finished": (run.folder / LAST_WEIGHTS).exists(),
        }
    state["identity"].pop("the sets", None)  # Earlier releases divided anew, where this one reads the sets.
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
