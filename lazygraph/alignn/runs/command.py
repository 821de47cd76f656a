"""What one `lazygraph train` does: plan a run and launch it on its ranks, once or for each fold."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from lazygraph.alignn.config import CONFIG_NAME
from lazygraph.alignn.runs import folds
from lazygraph.alignn.runs.distributed import Rank
from lazygraph.alignn.runs.folder import FOLDS_RECORD, STATE, fold_folder, locked, write_json
from lazygraph.alignn.runs.planning import Request
from lazygraph.alignn.runs.run import Run
from lazygraph.alignn.runs.training import clear_folder, say
from lazygraph.errors import LazygraphError

# The command line wraps these two steps, to word their warnings. The flag says that a run is the first.
Planner = Callable[[Request, bool], Run]
Trainer = Callable[[Run, Rank], None]


def carry_out(request: Request, rank: Rank, plan: Planner, train: Trainer) -> None:
    count = request.division.folds if request.division.fold is None else None
    restart = request.restart_model_path and str(request.restart_model_path)
    record = None if count is None else {"folds": count, "restart_model_path": restart}
    resumes = request.asks_to_resume()
    saved = folds.read_folds(request.folder) if resumes else None
    if resumes and saved != record and (saved or (request.folder / STATE).exists()):
        flags = " ".join(f"--{name} {value}" for name, value in (saved or {}).items() if value)
        raise LazygraphError(
            f"The run in {request.folder} cannot resume, as it had {flags or 'no folds'}. Repeat its "
            "command, or start a new run without --resume and resume_checkpoint."
        )
    if count is None:
        _launch(plan(request, True), rank, train)
        return

    _check_restart_outlasts_the_folds(request, count)
    with ExitStack() as lock:
        for fold in range(count):
            # Each fold reads the data anew, so that only one copy is in memory.
            run = plan(_request_of_fold(request, fold), fold == 0)
            if rank.writes and fold == 0:
                lock.enter_context(locked(request.folder))
                if saved is None:
                    clear_folder(request.folder, run.named, rank, with_folds=not resumes)
                    write_json(request.folder / FOLDS_RECORD, record, indent=4)
            say(rank, f"Fold {fold}, of the folds 0 to {count - 1}:")
            _launch(run, rank, train)
            names = run.target_names
            del run
        if rank.writes:
            folds.summarize(request.folder, names)


def _check_restart_outlasts_the_folds(request: Request, count: int) -> None:
    """Each fold reads the restarted run again, with its sets, so that run must stay where it is."""
    if request.restart_model_path is None:
        return
    path = request.restart_model_path.resolve()
    source = path if path.is_dir() else path.parent
    folders = [request.folder, *request.folder.glob("fold_[0-9]*")]
    if source in [folder.resolve() for folder in folders]:
        raise LazygraphError(
            f"All {count} folds start from {request.restart_model_path}, but the files in "
            f"{request.folder} would be replaced. Choose another --output_dir."
        )


def _request_of_fold(request: Request, fold: int) -> Request:
    """Without a config, a later fold takes the first one's, which may be that of a run that now resumes."""
    config_name: Path | None = request.config_name
    if config_name is None and fold > 0:
        config_name = fold_folder(request.folder, 0) / CONFIG_NAME
    return replace(
        request,
        output_dir=str(fold_folder(request.folder, fold)),
        config_name=config_name,
        division=replace(request.division, fold=fold),
    )


def _launch(run: Run, rank: Rank, train: Trainer) -> None:
    if run.is_finished:
        say(rank, f"The run in {run.folder} has finished its {run.config.epochs} epochs. Nothing is changed.")
        return
    with ExitStack() as lock:
        if rank.writes:
            lock.enter_context(locked(run.folder))
        rank.launch(partial(train, run))
