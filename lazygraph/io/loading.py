"""`load`: from any source to `Structures`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lazygraph.io import store as stores
from lazygraph.io.assembly import Assembly
from lazygraph.io.jobs import make_jobs, run_job
from lazygraph.io.options import Options
from lazygraph.io.parallel import map_in_order
from lazygraph.io.progress import progress_bar
from lazygraph.io.sources.source import Source, is_path
from lazygraph.io.store.columns import BlockWriter
from lazygraph.structures import Structures

__all__ = ["load"]


def load(
    source: Any,
    *,
    targets: Any = None,
    primitive: bool = True,
    tolerance: float = 1e-3,
    extensive: Iterable[str] | None = None,
    disorder: Literal["raise", "majority"] = "raise",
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
        primitive: reduce crystals to their primitive cells, unless they carry per-atom data.
        tolerance: how far, in Å, an atom may lie from its image in the smaller cell.
        extensive: the properties that shrink with the cell. None means `energy` and `free_energy`, and a
            warning that names the other properties of reduced structures.
        disorder: "majority" gives a partly occupied site to its main element.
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
    options = Options(bool(primitive), float(tolerance), extensive, disorder, errors, format)
    if workers is not None and (not isinstance(workers, int) or workers < 0):
        raise ValueError(f"workers must be a number of processes, or None, not {workers!r}.")
    if targets is None and _is_only_a_store(source, store):
        return stores.open_store(source)

    structures: Structures
    with ExitStack() as stack:
        parts = Source(source, targets, options, stack)
        if store is None:
            assembly = assemble(parts, options, BlockWriter(), workers, executor)
            structures = assembly.to_structures()
        else:
            fingerprint = parts.fingerprint()
            if (reused := stores.reuse(store, fingerprint)) is not None:
                return reused
            draft = stack.enter_context(stores.drafting(store))
            # Another rank may have built it while this one waited for the lock.
            if (reused := stores.reuse(store, fingerprint)) is not None:
                return reused
            assembly = assemble(parts, options, draft.writer(), workers, executor)
            draft.publish(assembly.finish(), assembly.report, fingerprint)
            structures = stores.open_store(store)
    assembly.warn()
    return structures


def _is_only_a_store(source: Any, store: str | os.PathLike[str] | None) -> bool:
    """Tell whether `source` is a store that need not be copied to another."""
    if not is_path(source) or not stores.is_store(path := Path(os.path.expanduser(source))):  # noqa: PTH111
        return False
    return store is None or Path(store).expanduser().resolve() == path.resolve()


def assemble(
    source: Source,
    options: Options,
    writer: BlockWriter,
    workers: int | None = None,
    executor: Executor | None = None,
) -> Assembly:
    """Read every entry of `source` into `writer`."""
    assembly = Assembly(source, options, writer)
    jobs = make_jobs(source.entries(), options)
    with (
        closing(map_in_order(partial(run_job, options=options), jobs, workers, executor)) as outcomes,
        progress_bar("Reading", source.expected_count()) as bar,
    ):
        for outcome in outcomes:
            assembly.add(outcome)
            bar.update(len(outcome.ranks) + len(outcome.report.skipped))
    return assembly
