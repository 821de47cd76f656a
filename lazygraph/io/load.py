"""`load`, and its stages in order: list, split, parse, label, check, reduce, gather."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from functools import partial
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np

from lazygraph.common.printable import progress_bar
from lazygraph.errors import StructureError
from lazygraph.io.cleanup.checks import check_frame
from lazygraph.io.cleanup.primitive import find_reducible, to_primitive
from lazygraph.io.formats.parsing import as_structure_error
from lazygraph.io.jobs import (
    JOB_ENTRIES,
    Entry,
    ReadJob,
    make_jobs,
    map_in_order,
    refuse_unguarded_script,
    unpack,
)
from lazygraph.io.options import TOLERANCE, LabelChoice, Options, made_totals
from lazygraph.io.reuse import fingerprint_of, open_if_current, usable_source_store, with_chosen_labels
from lazygraph.io.selection import Selection, open_targets
from lazygraph.io.sources import list_parts
from lazygraph.io.store import open_draft
from lazygraph.io.store.columns import BlockWriter
from lazygraph.labels import POSITIONS
from lazygraph.report import Reduction, Remark, Report, warning_lines, without_repeats
from lazygraph.structures.cells import with_periodic_axes
from lazygraph.structures.core import Structures, from_block
from lazygraph.structures.elements import is_occupant
from lazygraph.structures.frames import Block, Frame, nan_dtype, stack
from lazygraph.structures.ragged import Integers

__all__ = ["load"]

# Each name is a column for all structures, so names that differ from one to the next would exhaust memory.
_MAX_RARE_NAMES = 1000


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
    options = Options(
        choice,
        primitive=primitive,
        tolerance=tolerance,
        extensive=extensive,
        disorder=disorder,
        errors=errors,
        format=format,
        elements=elements,
        reader=reader,
    )
    if workers is not None and (not isinstance(workers, int) or workers < 0):
        raise ValueError(f"workers must be a number of processes, or None, not {workers!r}.")

    with ExitStack() as resources:
        table = open_targets(targets, choice)
        parts = list_parts(source, resources)
        opened = usable_source_store(parts, table is not None, options, store)
        if opened is not None:
            return with_chosen_labels(opened, choice)
        fingerprint = None if store is None else fingerprint_of(parts, table, options)
        reused = open_if_current(store, fingerprint)
        if reused is not None:
            return reused
        refuse_unguarded_script(workers, executor)
        writer = BlockWriter()
        if store is not None:
            writer = resources.enter_context(open_draft(store, fingerprint))
            # Another rank may have packed it while this one waited for the lock.
            reused = open_if_current(store, fingerprint)
            if reused is not None:
                return reused
        selection = Selection(parts, table, options)
        structures = _read(selection, options, writer, workers, executor)
    for message in warning_lines(selection.report):
        warnings.warn(message, stacklevel=2)
    return structures


class _JobResult(NamedTuple):
    """The structures of a job, and what became of its other entries."""

    block: Block
    sort_keys: Integers
    atoms_read: Integers
    offered: list[str]  # The source's names for the labels and tags, chosen or not.
    uneven: list[Remark]  # The properties left out of `block` because their shapes differ.
    report: Report
    large_file: int | None  # As in the job.
    is_broken: bool  # Whether that file broke off here.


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
    assembly = _Assembly(selection, options, writer)
    with closing(results), progress_bar("Reading", selection.expected_count) as bar:
        for result in results:
            assembly.add(result)
            bar.update(len(result.sort_keys) + len(result.report.skipped))
    return assembly.finish()


def _run_job(options: Options, from_table: Sequence[str], job: ReadJob) -> _JobResult:
    """Parse, label, check and reduce the structures of a job, which can be done in another process.

    `from_table` are the labels that they will get from a table, once their ids are known.
    """
    report = Report()
    offered: dict[str, None] = {}
    present: Counter[str] = Counter()
    entries: list[Entry] = []
    frames: list[Frame] = []
    for whole in job.entries:
        num_frames, num_ordered = len(frames), len(report.ordered)
        for entry in unpack(whole, options):
            if entry.is_broken:  # A file that breaks off is left out whole.
                del entries[num_frames:], frames[num_frames:], report.ordered[num_ordered:]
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
                _refuse_rare_names(present, len(frames))
    _refuse_rare_names(present, len(frames))

    atoms_read = np.array([len(frame.numbers) for frame in frames], np.int64)
    if options.reduces:
        _reduce(frames, entries, options, from_table, report)
    report.warnings = without_repeats(Remark(str(frame.id), note) for frame in frames for note in frame.notes)
    of_stacking = Report()
    block = stack(frames, of_stacking)
    if options.reader == "alignn":
        boxed = with_periodic_axes(from_block(block, Report()))
        block.cell, block.pbc = boxed.cell.numpy(), boxed.pbc.numpy()
    return _JobResult(
        block=block,
        sort_keys=np.array([entry.sort_key for entry in entries], np.int64),
        atoms_read=atoms_read,
        offered=[name for name in offered if not is_occupant(name)],
        uneven=of_stacking.warnings,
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
        frame = check_frame(frame, options.disorder, report, has_known_unit=POSITIONS in choice.units)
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


class _Written(NamedTuple):
    """What is remembered of a result whose structures are in the writer."""

    sort_keys: Integers
    present: dict[str, int]  # For each label and tag, the number of structures that have it.
    report: Report
    large_file: int | None


class _Assembly:
    """Joins the results of jobs into one dataset, and gives them the rows of a table of ids."""

    def __init__(self, selection: Selection, options: Options, writer: BlockWriter) -> None:
        self._selection, self._options, self._writer = selection, options, writer
        self._matcher, self._report = selection.matcher, selection.report
        self._written: list[_Written] = []
        self._broken_files: set[int | None] = set()
        self._present: Counter[str] = Counter()
        if self._matcher is not None:
            for remark in self._matcher.bad_rows():
                options.skip_or_raise(remark, self._report)

    def add(self, result: _JobResult) -> None:
        """Write the structures of a job."""
        block, sort_keys, atoms_read = result.block, result.sort_keys, result.atoms_read
        self._selection.offered.update(dict.fromkeys(result.offered))
        if result.is_broken and result.large_file is not None:
            self._broken_files.add(result.large_file)
        if self._matcher is not None:
            block, sort_keys, atoms_read = self._matcher.label(block, atoms_read, result.report)
        present = _count_present(block)
        self._written.append(_Written(sort_keys, present, result.report, result.large_file))
        if len(sort_keys):
            self._scale_totals(block, atoms_read, result.report)
            result.report.converted += block.converted
            for remark in result.uneven:
                self._writer.leave_out(remark)
            self._writer.append(block)
            self._present.update(present)
            _refuse_rare_names(self._present, len(self._writer))

    def finish(self) -> Structures:
        """Complete the selection's report, and return the structures in their final order."""
        writer, report = self._writer, self._report
        present: Counter[str] = Counter()
        for part in self._written:
            # A file that breaks off is left out whole, although its first structures are written already.
            if part.large_file in self._broken_files:
                report.skipped += part.report.skipped
            else:
                present.update(part.present)
                _extend_report(report, part.report)
        report.warnings = [Remark(name, str(reason)) for name, reason in without_repeats(report.warnings)]
        report.converted = list(dict.fromkeys(report.converted))
        report.unknown_labels = list(dict.fromkeys(report.unknown_labels))
        if self._matcher is not None:
            for remark in self._matcher.unused_rows():
                self._options.skip_or_raise(remark, report)

        order = self._final_order()
        for name in self._present.keys() - present.keys():
            writer.remove(name)
        if not np.array_equal(order, np.arange(len(writer))):
            writer.reorder(order)

        self._check_result(report)
        report.warnings += writer.uneven.values()
        for name in writer.extra_tags:
            reason = f"{writer.no_room_for(name)} It is left out. Load without a store to keep it."
            report.warnings.append(Remark(name, reason))
        for name in (*writer.properties, *writer.atom_properties):
            if present[name] < len(writer) and not is_occupant(name):
                report.incomplete[name] = len(writer) - present[name]
        writer.reading = self._selection.provenance(writer.properties)._asdict()
        return writer.to_structures(report)

    def _final_order(self) -> Integers:
        """Return the places in the writer of the structures to keep, sorted by their keys."""
        keys = np.concatenate([np.empty(0, np.int64), *(part.sort_keys for part in self._written)])
        is_whole = [part.large_file not in self._broken_files for part in self._written]
        kept = np.flatnonzero(np.repeat(is_whole, [len(part.sort_keys) for part in self._written]))
        order = kept[keys[kept].argsort(kind="stable")]
        if self._matcher is not None:
            self._matcher.refuse_shared_rows(keys[order])
        return order

    def _scale_totals(self, block: Block, atoms_read: Integers, report: Report) -> None:
        """Report the reduced structures, and shrink their extensive properties with their cells."""
        atoms_kept = np.diff(block.ptr)
        reduced = np.flatnonzero(atoms_kept < atoms_read)
        if not len(reduced):
            return
        report.reduced += map(
            Reduction, block.ids.take(reduced), atoms_read[reduced].tolist(), atoms_kept[reduced].tolist()
        )
        copies = atoms_read // atoms_kept
        totals = made_totals([*block.converted, *self._report.converted])
        for name, values in block.properties.items():
            if self._options.grows(name) or name in totals:
                block.properties[name] = (values.T / copies).T.astype(nan_dtype(values.dtype))

    def _check_result(self, report: Report) -> None:
        """Raise if no structure is left, or if the user has named a label that none has."""
        writer = self._writer
        if len(writer):
            labels = {*writer.properties, *writer.atom_properties}
            self._options.choice.check_found(self._selection.offered, labels, writer.tags, writer.uneven)
            unknown = sorted(set(self._options.extensive or ()) - writer.properties.keys())
            if unknown:
                raise StructureError(
                    f"extensive names {unknown}, but the properties are {list(writer.properties)}. "
                    "Name only those."
                )
        elif report.skipped:
            count, first = len(report.skipped), report.skipped[0].reason
            raise StructureError(f"No structure is left after skipping {count:,}. The first was {first}")
        elif report.ignored:
            raise StructureError(f"No file holds a structure; {report.ignored[0]} does not. Check the path.")


def _refuse_rare_names(present: Counter[str], num_structures: int) -> None:
    """Raise if too many labels and tags are each `present` in only a few structures."""
    if len(present) <= _MAX_RARE_NAMES:
        return
    rare = [name for name, count in present.items() if 2 * count < num_structures]
    if len(rare) > _MAX_RARE_NAMES:
        raise StructureError(
            f"More than {_MAX_RARE_NAMES:,} labels and tags, such as {rare[:3]}, are missing from most "
            "structures, which is the limit. Give the structures the same keys, or name a few in labels."
        )


def _count_present(block: Block) -> dict[str, int]:
    """Return for each label and tag the number of structures that have it."""
    first_rows = block.ptr[:-1][np.diff(block.ptr) > 0]
    rows = {name: values[first_rows] for name, values in block.atom_properties.items()} | block.properties
    counts = {name: int(np.count_nonzero(np.diff(texts.ptr))) for name, texts in block.tags.items()}
    for name, values in rows.items():
        is_absent = np.isnan(values).all(axis=tuple(range(1, values.ndim)))
        counts[name] = int((~is_absent).sum())
    return counts


def _extend_report(report: Report, other: Report) -> None:
    for kind, entries in vars(other).items():
        if isinstance(entries, list):
            getattr(report, kind).extend(entries)
