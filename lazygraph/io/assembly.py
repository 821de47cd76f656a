"""The last stage, gather: from the results of jobs to one dataset and its report."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from lazygraph.common.printable import printable
from lazygraph.errors import StructureError
from lazygraph.io.options import Options
from lazygraph.io.selection import Selection
from lazygraph.io.store.columns import BlockWriter
from lazygraph.report import Reduction, Remark, Report, without_repeats
from lazygraph.structures import Structures
from lazygraph.structures.elements import is_occupant
from lazygraph.structures.frames import Block, nan_dtype
from lazygraph.structures.ragged import Integers

# Each name is a column for all structures, so names that differ from one to the next would exhaust memory.
_MOST_RARE_NAMES = 1000


class JobResult(NamedTuple):
    """The structures of a job, and what became of its other entries."""

    block: Block
    ranks: Integers
    atoms_read: Integers
    offered: list[str]  # The source's names for the labels and tags, chosen or not.
    uneven: list[Remark]  # The properties left out of `block` because their shapes differ.
    report: Report
    large_file: int | None  # As in the job.
    is_broken: bool  # Whether that file broke off here.


class _Written(NamedTuple):
    """What is remembered of a result whose structures are in the writer."""

    ranks: Integers
    present: dict[str, int]  # For each label and tag, the number of structures that have it.
    report: Report
    large_file: int | None


class Assembly:
    """Joins results, and gives them the rows of a table that names their ids."""

    def __init__(self, selection: Selection, options: Options, writer: BlockWriter) -> None:
        self._selection, self._options, self._writer = selection, options, writer
        self._written: list[_Written] = []
        self._broken_files: set[int | None] = set()
        self._present: Counter[str] = Counter()

    def add(self, result: JobResult) -> None:
        block, ranks, atoms_read, report = result.block, result.ranks, result.atoms_read, result.report
        self._selection.offered.update(dict.fromkeys(result.offered))
        if result.is_broken and result.large_file is not None:
            self._broken_files.add(result.large_file)
        matcher = self._selection.matcher
        if matcher is not None:
            self._report_rows(self._selection.report, is_complete=False)
            matcher.claim([remark.id for remark in report.skipped])
            block, ranks, kept = matcher.label(block, report)
            atoms_read = atoms_read[kept]
            for name in matcher.table.per_atom:
                block.properties[name] = (block.properties[name].T * atoms_read).T
        present = _count_present(block)
        self._written.append(_Written(ranks, present, report, result.large_file))
        if len(ranks):
            self._scale(block, atoms_read, report)
            report.converted += block.converted
            for remark in result.uneven:
                self._writer.leave_out(remark)
            self._writer.append(block)
            self._present.update(present)
            refuse_rare_names(self._present, len(self._writer))

    def finish(self) -> Structures:
        """Complete the selection's report, and return the structures in their final order."""
        writer, report = self._writer, self._selection.report
        # A file that breaks off is left out whole, although its first structures are written already.
        is_whole = [part.large_file not in self._broken_files for part in self._written]
        present: Counter[str] = Counter()
        for part in self._written:
            if part.large_file in self._broken_files:
                report.skipped += part.report.skipped
            else:
                present.update(part.present)
                _extend(report, part.report)
        report.warnings = [Remark(name, str(reason)) for name, reason in without_repeats(report.warnings)]
        report.converted = list(dict.fromkeys(report.converted))
        report.unknown_labels = list(dict.fromkeys(report.unknown_labels))
        self._report_rows(report, is_complete=True)

        ranks = np.concatenate([np.empty(0, np.int64), *(part.ranks for part in self._written)])
        kept = np.flatnonzero(np.repeat(is_whole, [len(part.ranks) for part in self._written]))
        order = kept[ranks[kept].argsort(kind="stable")]
        self._refuse_shared_rows(ranks[order])
        for name in self._present.keys() - present.keys():
            writer.remove(name)
        if not np.array_equal(order, np.arange(len(ranks))):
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

    def _report_rows(self, report: Report, is_complete: bool) -> None:
        """Skip or refuse the table's bad rows, and in the end those that no structure has claimed."""
        matcher = self._selection.matcher
        for remark in matcher.take_faults(is_complete) if matcher else ():
            self._options.skip_or_raise(remark, report)

    def _scale(self, block: Block, atoms_read: Integers, report: Report) -> None:
        """Report the reduced structures, and shrink their extensive properties with their cells."""
        atoms_kept = np.diff(block.ptr)
        reduced = np.flatnonzero(atoms_kept < atoms_read)
        if not len(reduced):
            return
        report.reduced += map(
            Reduction, block.ids.take(reduced), atoms_read[reduced].tolist(), atoms_kept[reduced].tolist()
        )
        for name, values in block.properties.items():
            if self._options.grows(name):
                cells = (atoms_read // atoms_kept).reshape(-1, *[1] * (values.ndim - 1))
                block.properties[name] = (values / cells).astype(nan_dtype(values.dtype))

    def _refuse_shared_rows(self, rows: Integers) -> None:
        """Raise if several structures have the id of one row of labels. The `rows` are sorted."""
        matcher = self._selection.matcher
        repeats = rows[1:][rows[1:] == rows[:-1]]
        if matcher and matcher.table.labels and len(repeats):
            table, row = matcher.table, int(repeats[0])
            raise StructureError(
                printable(f"{table.place(row)}: several structures have the id {table.ids[row]!r}, ")
                + "but the row has the labels of one. Give each structure an id and a row of its own."
            )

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


def refuse_rare_names(present: Counter[str], num_structures: int) -> None:
    """Raise if too many labels and tags are each `present` in only a few structures."""
    if len(present) <= _MOST_RARE_NAMES:
        return
    rare = [name for name, count in present.items() if 2 * count < num_structures]
    if len(rare) > _MOST_RARE_NAMES:
        raise StructureError(
            f"More than {_MOST_RARE_NAMES:,} labels and tags, such as {rare[:3]}, are missing from most "
            "structures, which is the limit. Give the structures the same keys, or name a few in labels."
        )


def _count_present(block: Block) -> dict[str, int]:
    """Return for each label and tag the number of structures that have it."""
    first_rows = block.ptr[:-1][np.diff(block.ptr) > 0]
    rows = {name: values[first_rows] for name, values in block.atom_properties.items()} | block.properties
    counts = {name: int(np.count_nonzero(np.diff(texts.ptr))) for name, texts in block.tags.items()}
    for name, values in rows.items():
        counts[name] = int((~np.isnan(values).all(axis=tuple(range(1, values.ndim)))).sum())
    return counts


def _extend(report: Report, other: Report) -> None:
    for kind, entries in vars(other).items():
        if isinstance(entries, list):
            getattr(report, kind).extend(entries)
