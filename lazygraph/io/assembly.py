"""The last stage, gather: from the outcomes of jobs to one dataset and its report."""

import warnings
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazygraph.common.printable import printable
from lazygraph.convert.frames import Block, nan_dtype
from lazygraph.errors import StructureError
from lazygraph.io.options import Options
from lazygraph.io.store.columns import BlockWriter
from lazygraph.io.tables.matching import IdMatcher
from lazygraph.report import LabelNote, Reduction, Remark, Report, headlines
from lazygraph.structures import Structures
from lazygraph.structures.mixtures import is_occupant
from lazygraph.structures.ragged import Integers


class Outcome(NamedTuple):
    block: Block
    ranks: Integers
    atoms_read: Integers
    uneven: list[Remark]  # The properties left out of `block` because their shapes differ.
    report: Report


class Assembly:
    """Joins outcomes, and gives them the rows of `matcher`, whose table is too large to go with each job."""

    def __init__(
        self, matcher: IdMatcher | None, report: Report, options: Options, writer: BlockWriter
    ) -> None:
        self.report = report
        self._matcher = matcher
        self._options = options
        self._writer = writer
        self._ranks: list[Integers] = []
        self._present: Counter[str] = Counter()
        self._unscaled: dict[str, None] = {}
        self._noted: set[str] = set()
        self._converted: dict[Remark, None] = {}

    def add(self, outcome: Outcome) -> None:
        block, ranks, atoms_read, uneven, report = outcome
        for kind in ("skipped", "ignored", "ordered", "converted"):
            getattr(self.report, kind).extend(getattr(report, kind))
        for remark in report.warnings:
            if remark.reason not in self._noted:
                self.report.warnings.append(Remark(remark.id, str(remark.reason)))
            if isinstance(remark.reason, LabelNote):
                self._noted.add(remark.reason)
        if self._matcher is not None:
            for remark in self._matcher.take_faults(is_complete=False):
                self._options.skip_or_raise(remark, self.report)
            self._matcher.claim([remark.id for remark in report.skipped])
            block, ranks, kept = self._matcher.label(block, self.report)
            atoms_read = atoms_read[kept]
        if not len(ranks):
            return
        self._scale(block, atoms_read)
        self._converted |= dict.fromkeys(block.converted)
        for remark in uneven:
            self._writer.leave_out(remark)
        self._present.update(_count_present(block))
        self._writer.append(block)
        self._ranks.append(ranks)

    def to_structures(self) -> Structures:
        """Complete the report, and return the structures in their final order."""
        writer = self._writer
        for remark in self._matcher.take_faults(is_complete=True) if self._matcher else ():
            self._options.skip_or_raise(remark, self.report)
        if not len(writer) and (skipped := self.report.skipped):
            raise StructureError(
                f"No structure is left after skipping {len(skipped):,}. The first was {skipped[0].reason}"
            )
        if not len(writer) and self.report.ignored:
            raise StructureError(
                f"No file holds a structure; {self.report.ignored[0]} does not. Check the path."
            )
        unknown = set(self._options.extensive or ()) - writer.properties.keys()
        if unknown and len(writer):
            raise StructureError(
                f"extensive names {sorted(unknown)}, but the properties are {list(writer.properties)}. "
                "Name only those."
            )
        self.report.warnings += writer.uneven.values()
        self.report.warnings += [
            Remark(name, f"{writer.no_room_for(name)} It is left out. Load without a store to keep it.")
            for name in writer.extra_tags
        ]
        self.report.converted = list(dict.fromkeys([*self.report.converted, *self._converted]))
        self.report.incomplete = {
            name: len(writer) - self._present[name]
            for name in (*writer.properties, *writer.atom_properties)
            if self._present[name] < len(writer) and not is_occupant(name)
        }
        ranks = np.concatenate(self._ranks or [np.empty(0, np.int64)])
        if (ranks[1:] < ranks[:-1]).any():
            writer.reorder(ranks.argsort(kind="stable"))
        return writer.to_structures(self.report)

    def warn(self) -> None:
        """Say once what a user who never opens the report should still know."""
        if self._unscaled:
            message = (
                f"Primitive cells replaced {len(self.report.reduced):,} of the structures, whose properties "
                f"{list(self._unscaled)} were not scaled. Name those that grow with the cell in "
                "extensive=[...], or pass extensive=[] if none does."
            )
            warnings.warn(printable(message), stacklevel=3)
        for message in headlines(self.report):
            warnings.warn(message, stacklevel=3)

    def _scale(self, block: Block, atoms_read: Integers) -> None:
        """Report the reduced structures, and shrink their extensive properties with their cells."""
        atoms_kept = np.diff(block.ptr)
        reduced = np.flatnonzero(atoms_kept < atoms_read)
        if not len(reduced):
            return
        self.report.reduced += map(
            Reduction, block.ids.take(reduced), atoms_read[reduced].tolist(), atoms_kept[reduced].tolist()
        )
        for name, values in block.properties.items():
            if self._options.is_extensive(name):
                cells = (atoms_read // atoms_kept).reshape(-1, *[1] * (values.ndim - 1))
                block.properties[name] = (values / cells).astype(nan_dtype(values.dtype))
            elif self._options.extensive is None and _has_value(values[reduced]).any():
                self._unscaled[name] = None


def _count_present(block: Block) -> dict[str, int]:
    first_rows = block.ptr[:-1][np.diff(block.ptr) > 0]
    rows = {name: values[first_rows] for name, values in block.atom_properties.items()} | block.properties
    return {name: int(_has_value(values).sum()) for name, values in rows.items()}


def _has_value(values: NDArray[Any]) -> NDArray[np.bool_]:
    return ~np.isnan(values).all(axis=tuple(range(1, values.ndim)))
