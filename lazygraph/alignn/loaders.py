"""`get_train_val_loaders`, which takes the place of ALIGNN's."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from lazygraph.alignn.collate import Collate
from lazygraph.alignn.records import gather_dataset, labelled_rows
from lazygraph.alignn.splits import (
    RankSampler,
    SetSize,
    Split,
    prepare_batch,
    refuse_to_replace_split,
    shuffled,
    side_files,
    split_rows,
)
from lazygraph.data.loader import Loader
from lazygraph.errors import needs_extra
from lazygraph.io.load import load

__all__ = ["get_train_val_loaders"]

# What the target "all" of the data set "qm9_dgl" stands for.
_ALL_OF_QM9 = ("mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "U0", "U", "H", "G", "Cv")


def get_train_val_loaders(
    dataset: str = "dft_3d",
    dataset_array: Any = None,
    target: str | Sequence[str] = "formation_energy_peratom",
    target_atomwise: str | None = "",
    target_grad: str | None = "",
    target_stress: str | None = "",
    target_additional_output: str | None = "",
    atom_features: str = "cgcnn",
    neighbor_strategy: str = "k-nearest",
    n_train: int | None = None,
    n_val: int | None = None,
    n_test: int | None = None,
    train_ratio: float | None = None,
    val_ratio: float | None = 0.1,
    test_ratio: float | None = 0.1,
    batch_size: int = 5,
    standardize: bool = False,
    line_graph: bool = True,
    split_seed: int = 123,
    workers: int = 0,
    pin_memory: bool = True,
    save_dataloader: bool = False,
    filename: str = "./",
    id_tag: str = "jid",
    use_canonize: bool = True,
    cutoff: float = 8.0,
    cutoff_extra: float = 3.0,
    max_neighbors: int | None = 12,
    three_body_cutoff: float | None = None,
    classification_threshold: float | None = None,
    target_multiplication_factor: float | None = None,
    standard_scalar_and_pca: bool = False,
    keep_data_order: bool = False,
    output_features: int = 1,
    output_dir: str | os.PathLike[str] | None = None,
    world_size: int = 0,
    rank: int = 0,
    use_lmdb: bool = True,
    use_pure_torch: bool = False,
    read_existing: bool = False,
    dtype: str = "float32",
    *,
    primitive: bool = False,
    tie_tolerance: float = 0.0,
    device: torch.device | str | int | None = None,
) -> tuple[Loader, Loader, Loader | None, Callable[..., Any]]:
    """Return ALIGNN's training, validation and test loaders, and its `prepare_batch`, without any cache.

    The arguments up to `dtype` are ALIGNN's, and give its held-out sets, batches and side files.
    `standardize` and `output_features` change nothing there either, and `use_lmdb` and `read_existing` choose
    among caches. Unlike ALIGNN's, these loaders lose no structure to rounding or to a last validation batch.

    Args:
        dataset_array: ALIGNN's records, a `Structures`, anything else that `Collate` takes, or a dataset
            of those. It is never changed. None downloads JARVIS's `dataset`.
        primitive: reduce crystals to their primitive cells, as `load` does.
        tie_tolerance: as for `Collate`. Zero gives ALIGNN's own graphs.
        device: as for `Collate`.
    """
    if save_dataloader:
        raise ValueError(
            "save_dataloader is true, but these loaders hold no graph to save. Set it to false; "
            "`lazygraph pack` saves the structures."
        )
    if standard_scalar_and_pca:
        raise ValueError(
            "standard_scalar_and_pca is true, with which ALIGNN scales its predictions but not its targets. "
            "Set it to false. `lazygraph train` scales the targets by itself."
        )
    collate = Collate(
        neighbor_strategy=neighbor_strategy,
        cutoff=cutoff,
        max_neighbors=max_neighbors,
        atom_features=atom_features,
        use_canonize=use_canonize,
        cutoff_extra=cutoff_extra,
        # ALIGNN's callers pass it with every strategy.
        three_body_cutoff=three_body_cutoff if neighbor_strategy == "pure_torch" else None,
        line_graph=line_graph,
        tie_tolerance=tie_tolerance,
        target=_ALL_OF_QM9 if (dataset, target) == ("qm9_dgl", "all") else target,
        target_atomwise=target_atomwise,
        target_grad=target_grad,
        target_stress=target_stress,
        target_additional_output=target_additional_output,
        classification_threshold=classification_threshold,
        target_multiplication_factor=target_multiplication_factor,
        # As in ALIGNN, the default follows torch's, which the trainer sets.
        dtype=None if dtype == "float32" else dtype,
        backend="torch" if use_pure_torch else "auto",
        device=device,
    )
    labels = collate._labels
    if dataset_array is None:
        with needs_extra("alignn"):
            from jarvis.db import figshare
        dataset_array = figshare.data(dataset)
    structures, ids = gather_dataset(dataset_array, labels, id_tag)
    if primitive:
        structures = load([structures], primitive=True)
    rows = labelled_rows(structures, labels)
    sizes = (
        SetSize("train", n_train, train_ratio),
        SetSize("val", n_val, val_ratio),
        SetSize("test", n_test, test_ratio),
    )
    order = rows if keep_data_order else shuffled(rows, split_seed)
    train, val, test = (Split(structures, part, ids) for part in split_rows(order, *sizes))
    if not len(train):
        raise ValueError(f"The training set is empty, of {len(rows):,} structures with a target. Enlarge it.")
    if not len(val):
        warnings.warn(
            "The validation set is empty, so ALIGNN's trainer cannot choose a best epoch. Use last_model.pt.",
            stacklevel=2,
        )

    folder, splits = Path(output_dir or "."), {"train": train, "val": val, "test": test}
    refuse_to_replace_split(folder, splits)
    if rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in side_files(structures, labels, splits, filename):
            (folder / name).write_bytes(content)

    common: dict[str, Any] = {"num_workers": workers, "pin_memory": pin_memory}
    test_loader = Loader(test, collate, batch_size=1, **common) if len(test) else None
    # Workers that persist draw no new seed, so this decides the shuffles of later epochs.
    common |= {"batch_size": batch_size, "persistent_workers": workers > 0}
    if world_size > 1:
        train_loader = Loader(train, collate, sampler=RankSampler(train, world_size, rank), **common)
    else:
        train_loader = Loader(train, collate, shuffle=True, drop_last=True, **common)
    # Each rank validates on all, since equal parts would leave some structures out.
    return train_loader, Loader(val, collate, **common), test_loader, prepare_batch
