"""`load`, and its stages in order: list, parse, label, check, reduce, gather."""

import os
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lazygraph.common.printable import printable
from lazygraph.convert.frames import Frame, stack
from lazygraph.errors import StructureError
from lazygraph.io import store as stores
from lazygraph.io.assembly import Assembly, Outcome
from lazygraph.io.cleanup.checks import check
from lazygraph.io.cleanup.primitive import reduce_frames
from lazygraph.io.formats.parsing import LabelFault, as_structure_error
from lazygraph.io.jobs import make_jobs, unpack
from lazygraph.io.labels.choice import LabelChoice, LabelLog
from lazygraph.io.options import Options
from lazygraph.io.parallel import map_in_order
from lazygraph.io.progress import progress_bar
from lazygraph.io.sources.entries import Entry
from lazygraph.io.sources.source import Source, is_path
from lazygraph.io.store.columns import BlockWriter
from lazygraph.report import Remark, Report
from lazygraph.structures import Structures
from lazygraph.structures.mixtures import MAIN_OCCUPANT

__all__ = ["load"]


def load(
    source: Any,
    *,
    targets: Any = None,
    labels: Iterable[str] | Mapping[str, str] | None = None,
    units: Mapping[str, str | float] | None = None,
    missing: Literal["raise", "nan"] = "raise",
    primitive: bool = True,
    tolerance: float = 1e-3,
    extensive: Iterable[str] | None = None,
    disorder: Literal["raise", "majority", "mix"] = "raise",
    errors: Literal["raise", "skip"] = "raise",
    format: str | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Structures:
    """Read structures and their labels. The result's `.report` says what was reduced or skipped.

    Args:
        source: a file, folder, archive, glob or store; a DataFrame with a column of structures; or an
            iterable of paths or objects, which is consumed lazily.
        targets: a table of ids and labels, as a path or a DataFrame. A folder's `id_prop.csv` is the default.
        labels: the labels to keep, as a list or as a mapping from new names to the source's. The others are
            neither kept nor checked. Tags are always kept.
        units: the source's units, by the new names, such as {"positions": "bohr", "stress": "-kbar"}.
        missing: "nan" keeps a table's row whose label is empty.
        primitive: reduce crystals to their primitive cells, unless they carry per-atom data.
        tolerance: how far, in Å, an atom may lie from its image in the smaller cell.
        extensive: the properties that shrink with the cell. None means total energies and virials, and a
            warning that names the other properties of reduced structures.
        disorder: "majority" gives a partly occupied site to its main element, and "mix" keeps the shares.
        errors: "skip" leaves out broken and missing structures, together with their labels.
        format: the files' format, where their names do not show it.
        workers: read in this many processes. With `executor`, how many it has.
        executor: any `concurrent.futures` executor, such as Dask's `client.get_executor()`.
        store: write a store there while reading, and return it memory-mapped. A store made from the same
            files and options is reused.

    Raises:
        StructureError: a structure, a file or the table is broken.
        StoreError: the store cannot be opened or written.
    """
    if extensive is not None:
        extensive = (extensive,) if isinstance(extensive, str) else tuple(sorted(extensive))
    choice = LabelChoice.of(labels, units, missing)
    options = Options(bool(primitive), float(tolerance), extensive, disorder, errors, format, choice)
    if workers is not None and (not isinstance(workers, int) or workers < 0):
        raise ValueError(f"workers must be a number of processes, or None, not {workers!r}.")
    if disorder == "majority" and _is_only_a_store(source, None):
        source = _with_sites_to_order(source, store)
    if targets is None and _is_only_a_store(source, store):
        return _open_store(source, store, choice)

    with ExitStack() as resources:
        parts, writer = Source(source, targets, options, resources), BlockWriter()
        if store is not None:
            fingerprint = parts.fingerprint()
            if (reused := stores.reuse(store, fingerprint)) is not None:
                return reused
            writer = resources.enter_context(stores.drafting(store, fingerprint))
            # Another rank may have built it while this one waited for the lock.
            if (reused := stores.reuse(store, fingerprint)) is not None:
                return reused
        assembly = assemble(parts, options, writer, workers, executor)
        structures = assembly.to_structures()
    assembly.warn()
    return structures


def assemble(
    source: Source,
    options: Options,
    writer: BlockWriter,
    workers: int | None = None,
    executor: Executor | None = None,
) -> Assembly:
    """Take each structure of `source` through the stages, into `writer`."""
    entries, matcher, report, expected_count, log = source.select()  # List.
    run = partial(_run_job, options, frozenset(matcher.table.labels if matcher else ()))
    outcomes = map_in_order(run, make_jobs(entries, options), workers, executor)
    assembly = Assembly(matcher, report, options, writer)
    writer.reading = source.reading()
    with closing(outcomes), progress_bar("Reading", expected_count) as bar:
        for outcome, job_log in outcomes:  # Parse, label, check and reduce.
            assembly.add(outcome)  # Gather.
            log.update(job_log)
            bar.update(len(outcome.ranks) + len(outcome.report.skipped))
    report.warnings[:0] = log.warnings  # Only the first is issued, and these concern every structure.
    if len(writer):
        options.choice.check_found(
            log, {*writer.properties, *writer.atom_properties}, writer.tags, writer.uneven
        )
    return assembly


def _run_job(options: Options, from_table: frozenset[str], job: list[Entry]) -> tuple[Outcome, LabelLog]:
    """Parse, label, check and reduce, which can be done in another process.

    `from_table` are the labels that the assembly will add.
    """
    report, shapes, log = Report(), Report(), LabelLog()
    entries: list[Entry] = []
    frames: list[Frame] = []
    for entry in (part for whole in job for part in unpack(whole, options)):
        try:
            with as_structure_error():
                frame = entry.parse()
                entry.identify(frame)
                for note in frame.notes:
                    if isinstance(note, LabelFault) and options.choice.keeps(note.label):
                        raise StructureError(str(note))
                frame = options.choice.apply_to_frame(frame, log, entry.labels or from_table)
                entry.label(frame)
                if not entry.is_final:
                    frame = check(frame, options.disorder, report)
        except StructureError as error:
            entry.leave_out(error, options, report)
        else:
            frame.notes += entry.notes
            entries.append(entry)
            frames.append(frame)
    atoms_read = np.array([len(frame.numbers) for frame in frames], np.int64)
    if options.primitive:
        frames = reduce_frames(frames, [entry.is_final for entry in entries], options.tolerance)
    report.warnings += [Remark(str(frame.id), note) for frame in frames for note in frame.notes]
    ranks = np.array([entry.rank for entry in entries], np.int64)
    return Outcome(stack(frames, shapes), ranks, atoms_read, shapes.warnings, report), log


def _open_store(source: Any, store: str | os.PathLike[str] | None, choice: LabelChoice) -> Structures:
    if choice.changes_nothing:
        return stores.open_store(source)
    if store is not None:
        raise ValueError(f"labels and units would overwrite the source, {store}. Choose another store.")
    structures, doubts = choice.apply_to_dataset(stores.open_store(source))
    for name, reason in doubts:
        warnings.warn(printable(f"{name}: {reason}"), stacklevel=3)
    return structures


def _with_sites_to_order(source: Any, store: str | os.PathLike[str] | None) -> Any:
    """A store is taken as it was packed, so one with mixed sites must pass for any other structures."""
    structures = stores.open_store(source)
    if MAIN_OCCUPANT not in structures.atom_properties:
        return source
    if store is not None and _is_only_a_store(source, store):
        raise ValueError(f'disorder="majority" would overwrite the source, {store}. Choose another store.')
    return structures


def _is_only_a_store(source: Any, store: str | os.PathLike[str] | None) -> bool:
    """Tell whether `source` is a store that need not be copied to another."""
    if not is_path(source) or not stores.is_store(path := Path(os.path.expanduser(source))):  # noqa: PTH111
        return False
    return store is None or Path(store).expanduser().resolve() == path.resolve()
