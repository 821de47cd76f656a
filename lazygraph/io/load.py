"""`load`, and its stages in order: list, split, parse, label, check, reduce, gather."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from functools import partial
from itertools import compress
from typing import Any, Literal

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io import store as stores
from lazygraph.io.assembly import Assembly, JobResult, refuse_rare_names
from lazygraph.io.cleanup.checks import check
from lazygraph.io.cleanup.primitive import find_reducible, to_primitive
from lazygraph.io.formats.parsing import as_structure_error
from lazygraph.io.jobs import JOB_ENTRIES, Entry, Job, make_jobs, unpack
from lazygraph.io.label_choice import LabelChoice
from lazygraph.io.options import TOLERANCE, Options
from lazygraph.io.parallel import map_in_order, progress_bar, refuse_unguarded_script
from lazygraph.io.selection import Selection, open_targets
from lazygraph.io.sources import list_parts
from lazygraph.io.store.columns import BlockWriter
from lazygraph.io.stored import fingerprint_of, store_that_serves, with_chosen_labels
from lazygraph.labels import POSITIONS
from lazygraph.report import Remark, Report, headlines, without_repeats
from lazygraph.structures.cells import with_periodic_axes
from lazygraph.structures.core import Structures, from_block
from lazygraph.structures.elements import is_occupant
from lazygraph.structures.frames import Frame, stack

__all__ = ["load"]


def load(
    source: Any,
    *,
    targets: Any = None,
    labels: Iterable[str] | Mapping[str, str] | None = None,
    units: Mapping[str, str | float] | None = None,
    missing: Literal["raise", "nan", "keep"] = "raise",
    primitive: bool | None = None,
    tolerance: float = TOLERANCE,
    extensive: Iterable[str] | None = None,
    disorder: Literal["raise", "majority", "mix"] = "raise",
    errors: Literal["raise", "skip"] = "raise",
    format: str | None = None,
    elements: Sequence[str] | Mapping[int, str] | None = None,
    reader: Literal["lazygraph", "alignn"] = "lazygraph",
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
        units: the source's units, by the new names, such as {"positions": "bohr", "stress": "-kbar"}. They
            come before any that the files state.
        missing: "nan" keeps a table's row whose label is empty. "keep" also keeps the structures that have
            no row, after the others.
        primitive: None reduces a crystal to its primitive cell if it is known what that does to each of its
            labels. True says that the labels of unknown kind do not grow with the cell. False keeps all.
        tolerance: how far, in Å, an atom may lie from its image in the smaller cell.
        extensive: the labels that grow with the cell. By default they are total energies and virials. Naming
            any, or none with [], says that the others do not.
        disorder: "majority" gives a partly occupied site to its main element, and "mix" keeps the shares.
        errors: "skip" leaves out broken and missing structures, together with their labels.
        format: the files' format, where their names do not show it.
        elements: the element of each atom type in LAMMPS's files, as ["Si", "O"] or {1: "Si", 2: "O"}.
        reader: "alignn" gives the cells that ALIGNN would get from the files. It needs JARVIS.
        workers: read in this many processes. With `executor`, how many it has.
        executor: any `concurrent.futures` executor, such as Dask's `client.get_executor()`.
        store: write a store there while reading, and return it memory-mapped. A store made from the same
            files and options is reused.

    Raises:
        StructureError: a structure, a file or the table is broken.
        StoreError: the store cannot be opened or written, or a source's store cannot honour an option.
    """
    choice = LabelChoice.of(labels, units, missing)
    options = Options(choice, primitive, tolerance, extensive, disorder, errors, format, elements, reader)
    if workers is not None and (not isinstance(workers, int) or workers < 0):
        raise ValueError(f"workers must be a number of processes, or None, not {workers!r}.")

    with ExitStack() as resources:
        table = open_targets(targets, choice)
        parts = list_parts(source, resources)
        opened = store_that_serves(parts, table is not None, options, store)
        if opened is not None:
            return with_chosen_labels(opened, choice)
        fingerprint = None if store is None else fingerprint_of(parts, table, options)
        reused = None if store is None else stores.reuse(store, fingerprint)
        if reused is not None:
            return reused
        refuse_unguarded_script(workers, executor)
        writer = BlockWriter()
        if store is not None:
            writer = resources.enter_context(stores.drafting(store, fingerprint))
            # Another rank may have packed it while this one waited for the lock.
            reused = stores.reuse(store, fingerprint)
            if reused is not None:
                return reused
        selection = Selection(parts, table, options)
        structures = _read(selection, options, writer, workers, executor)
    for message in headlines(selection.report):
        warnings.warn(message, stacklevel=2)
    return structures


def _read(
    selection: Selection,
    options: Options,
    writer: BlockWriter,
    workers: int | None,
    executor: Executor | None,
) -> Structures:
    """Split the selected files into jobs, have each job run, and gather the results in `writer`."""
    jobs = make_jobs(selection.entries(), options)
    from_table = list(selection.matcher.table.labels) if selection.matcher else []
    results = map_in_order(partial(_run_job, options, from_table), jobs, workers, executor)
    assembly = Assembly(selection, options, writer)
    with closing(results), progress_bar("Reading", selection.expected_count) as bar:
        for result in results:
            assembly.add(result)
            bar.update(len(result.ranks) + len(result.report.skipped))
    return assembly.finish()


def _run_job(options: Options, from_table: Sequence[str], job: Job) -> JobResult:
    """Parse, label, check and reduce the structures of a job, which can be done in another process.

    `from_table` are the labels that they will get from a table, once their ids are known.
    """
    report = Report()
    offered: dict[str, None] = {}
    present: Counter[str] = Counter()
    entries, frames = [], []
    for entry in (part for whole in job.entries for part in unpack(whole, options)):
        try:
            with as_structure_error():
                frame = entry.parse()
                offered |= dict.fromkeys(frame.names())
                frame = _label_and_check(frame, entry, options, from_table, report)
        except StructureError as error:
            entry.leave_out(error, options, report)
            continue
        entries.append(entry)
        frames.append(frame)
        present.update(frame.names())
        if len(frames) % JOB_ENTRIES == 0:  # One small file may hold many more.
            refuse_rare_names(present, len(frames))
    refuse_rare_names(present, len(frames))

    atoms_read = np.array([len(frame.numbers) for frame in frames], np.int64)
    if options.reduces:
        _reduce(frames, entries, options, from_table, report)
    report.warnings = without_repeats(Remark(str(frame.id), note) for frame in frames for note in frame.notes)
    shapes = Report()
    block = stack(frames, shapes)
    if options.reader == "alignn":
        boxed = with_periodic_axes(from_block(block, Report()))
        block.cell, block.pbc = boxed.cell.numpy(), boxed.pbc.numpy()
    return JobResult(
        block=block,
        ranks=np.array([entry.rank for entry in entries], np.int64),
        atoms_read=atoms_read,
        offered=[name for name in offered if not is_occupant(name)],
        uneven=shapes.warnings,
        report=report,
        large_file=job.large_file,
        is_broken=job.entries[-1].is_broken,
    )


def _label_and_check(
    frame: Frame, entry: Entry, options: Options, from_table: Sequence[str], report: Report
) -> Frame:
    """Return `frame` checked, with its chosen labels in lazygraph's units and those of its table's row."""
    choice, overridden = options.choice, entry.labels or from_table
    per_atom = choice.apply_to_frame(frame, overridden)
    if not entry.is_final:
        choice.check_finite(frame.properties | frame.atom_properties, overridden)
        frame = check(frame, options.disorder, report, has_known_unit=POSITIONS in choice.units)
    frame.properties.update(entry.labels)
    frame.tags.update(entry.tags)
    # Only now that disorder is resolved is the number of atoms known.
    for name in (*per_atom, *entry.per_atom):
        frame.properties[name] = np.asarray(frame.properties[name] * len(frame.numbers))
    return frame


def _reduce(
    frames: list[Frame], entries: list[Entry], options: Options, from_table: Sequence[str], report: Report
) -> None:
    """Replace each of `frames` by its primitive cell, wherever that spoils no label."""
    places = [place for place, entry in enumerate(entries) if not entry.is_final]
    is_reducible = find_reducible([frames[place] for place in places], options.tolerance)
    for place in compress(places, is_reducible):
        unknown = [name for name in (*frames[place].properties, *from_table) if options.grows(name) is None]
        if unknown:
            report.unknown_labels += [name for name in unknown if name not in report.unknown_labels]
        else:
            frames[place] = to_primitive(frames[place], options.tolerance)
