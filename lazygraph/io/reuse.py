"""Whether a store serves a call of `load`: one among the sources, or the one that the call would write."""

import hashlib
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lazygraph.common.printable import printable
from lazygraph.errors import StoreError, StructureError
from lazygraph.io.formats.parsing import File
from lazygraph.io.options import TOLERANCE, LabelChoice, Options
from lazygraph.io.sources import FileSet, Part
from lazygraph.io.store import StoredStructures, open_store
from lazygraph.io.tables import LabelTable
from lazygraph.labels import is_total
from lazygraph.report import Provenance, Remark, provenance_of
from lazygraph.structures import Structures
from lazygraph.structures.core import from_block, to_block
from lazygraph.structures.elements import MAIN_OCCUPANT, is_occupant

# Raise it when the same files come to be read differently, so that stores of them are packed again.
_READER_REVISION = 7


class _OverwriteError(StoreError, ValueError):
    """The store to write is a source, and would lose something."""


def usable_source_store(
    parts: Iterable[Part], has_table: bool, options: Options, destination: str | os.PathLike[str] | None
) -> StoredStructures | None:
    """Return the source if it is one store that needs no reading. Raise if packing would spoil a source."""
    listed = parts if isinstance(parts, list) else []
    stores = [part for part in listed if isinstance(part, StoredStructures)]
    are_final = [stays_as_packed(store, options, has_table) for store in stores]
    is_unchanged = all(are_final) and not has_table
    paths = [store._path for store in stores]
    is_in_place = destination is not None and Path(destination).expanduser().resolve() in paths
    if is_in_place and not (is_unchanged and options.choice.changes_nothing):
        raise _OverwriteError(
            f"These options would overwrite the source, {destination}. Choose another store."
        )
    is_only_part = len(listed) == len(stores) == 1
    needs_no_copy = is_in_place or destination is None
    return stores[0] if is_only_part and is_unchanged and needs_no_copy else None


def open_if_current(path: str | os.PathLike[str] | None, fingerprint: str | None) -> Structures | None:
    """Return the store at `path` if it opens and was packed from the source with this fingerprint."""
    if path is None or fingerprint is None:
        return None
    try:
        store = open_store(path)
    except StoreError:
        return None
    if store._manifest.source != fingerprint:
        return None
    for message in store._manifest.warnings:
        warnings.warn(message, stacklevel=3)
    return store


def fingerprint_of(parts: Iterable[Part], targets: File | LabelTable | None, options: Options) -> str | None:
    """Return a digest that changes with the files and options, or None for objects, which have none."""
    if not isinstance(parts, list):
        return None
    digest = hashlib.sha256(repr((_READER_REVISION, options)).encode())
    for part in parts:
        if isinstance(part, StoredStructures):
            digest.update(part._manifest.digest.encode())
        elif isinstance(part, FileSet):
            digest.update(part.listing.name.encode())
            for path in part.paths():
                digest.update(_signature(path))
    if isinstance(targets, File):
        digest.update(b"targets" + _signature(str(targets.path)))
    elif targets is not None:
        digest.update(ascii((targets.ids, targets.faults, targets.notes)).encode())
        for name, values in targets.labels.items():
            digest.update(ascii((name, values.dtype, values.shape)).encode() + values.tobytes())
        for name, texts in targets.tags.items():
            digest.update(ascii(name).encode() + texts.ptr.tobytes() + texts.data.tobytes())
    return digest.hexdigest()


def _signature(path: str) -> bytes:
    """Return what changes whenever the file does."""
    try:
        status = Path(path).stat()
    except OSError:
        return ascii(path).encode()
    # Unlike the time of modification, that of the last change cannot be set back.
    return ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()


def stays_as_packed(store: StoredStructures, options: Options, has_table: bool) -> bool:
    """Tell whether the store's cells are those that `options` ask for. Raise if they cannot be made so."""
    provenance = provenance_of(store)
    unmet = _unmet_option(store, options, has_table)
    if unmet is not None:
        raise StoreError(
            f"The store {store._path} cannot honour {unmet}. Leave that out, or load the original files."
        )
    if options.disorder == "majority" and MAIN_OCCUPANT in store.atom_properties:
        return False
    if options.primitive is False:
        return True
    if options.primitive is None and options.tolerance == TOLERANCE:
        return True
    return bool(provenance.primitive) and options.tolerance in (TOLERANCE, provenance.tolerance)


def _unmet_option(store: StoredStructures, options: Options, has_table: bool) -> str | None:
    """Return an option that asks to undo a part of the packing, and why it does."""
    provenance = provenance_of(store)
    if options.elements:
        return "elements, since it holds elements and no atom types"
    if options.reader == "alignn" and provenance.reader != "alignn":
        return 'reader="alignn", since lazygraph\'s reader packed it'
    if options.disorder == "mix" and store.report.ordered:
        return 'disorder="mix", since it was packed with only the main element of each site'
    if not provenance.reduced:
        return None
    if options.primitive is False:
        return "primitive=False, since it holds primitive cells"
    if options.tolerance not in (TOLERANCE, provenance.tolerance):
        return f"tolerance={options.tolerance:g}, since its cells were reduced with another"
    for name, source in options.choice.pick({name: name for name in store.properties}).items():
        was_scaled = None if provenance.extensive is None else source in provenance.extensive
        # Beside a table, `extensive` may be meant only to say that its labels are not to be scaled.
        is_stated = options.extensive is not None and (name in options.extensive or not has_table)
        if is_stated and options.grows(name) != was_scaled:
            scaled = "an unrecorded choice" if was_scaled is None else f"extensive={provenance.extensive}"
            return f"extensive={options.extensive}, since its cells were reduced with {scaled}"
        if options.grows(name) and not is_total(source) and not was_scaled:
            return f"the name {name!r} for {source!r}, which was not scaled when its cells were reduced"
    return None


def check_new_labels(structures: Structures, names: Iterable[str], options: Options) -> None:
    """Raise if a table would give reduced cells a label that may be that of a larger cell."""
    risky = [name for name in names if options.grows(name) is not False]
    if risky and provenance_of(structures).reduced:
        raise StructureError(
            f"The source holds primitive cells, but the table's {risky} may be those of the original cells. "
            "Load the original files with the table. If the labels hold for the primitive cells as they are, "
            "say so with primitive=True, or for a total with extensive=[]."
        )


def renamed_provenance(provenance: Provenance, choice: LabelChoice) -> Provenance:
    """Return `provenance` with its labels under their new names."""

    def renamed(names: list[str] | None) -> list[str] | None:
        return None if names is None else list(choice.pick(dict.fromkeys(names)))

    return provenance._replace(
        extensive=renamed(provenance.extensive), of_alignn=renamed(provenance.of_alignn)
    )


def with_chosen_labels(store: Structures, choice: LabelChoice) -> Structures:
    """Return the store with the chosen labels. All that is unchanged stays memory-mapped."""
    if choice.changes_nothing:
        return store
    block = to_block(store)
    conversion = choice.apply(block)
    offered = [
        name for name in (*store.properties, *store.atom_properties, *store.tags) if not is_occupant(name)
    ]
    choice.check_found(offered, {*block.properties, *block.atom_properties}, block.tags, {})
    report = replace(
        store.report,
        warnings=[*store.report.warnings, *(Remark("units", str(note)) for note in conversion.notes)],
        incomplete=choice.pick(store.report.incomplete),
        converted=conversion.converted,
    )
    for note in conversion.notes:
        warnings.warn(printable(note), stacklevel=3)
    chosen = from_block(block, report)
    provenance = renamed_provenance(provenance_of(store), choice)
    chosen._reading = provenance._replace(converted=list(map(list, conversion.converted)))._asdict()
    return chosen
