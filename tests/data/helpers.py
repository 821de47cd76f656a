"""Datasets and checks that the tests of training share."""

from types import SimpleNamespace

import numpy as np
import torch

from lazygraph import GraphBuilder, LineGraph, Radius, Structures
from tests.samples import mixed_batch


def labelled(count, seed=0, most_atoms=30):
    """Structures whose `target` is their index."""
    sizes = np.random.default_rng(seed).integers(1, most_atoms + 1, count)
    structures = mixed_batch(seed, sizes)
    return structures.replace(
        ids=[f"s{seed}-{index}" for index in range(count)],
        properties={"target": torch.arange(count, dtype=torch.float64)},
        atom_properties={"forces": structures.positions.sin()},
    )


def builder(device="cpu", **options):
    return GraphBuilder(Radius(4.0), LineGraph(3.0), device=device, **options)


def with_counts(edges, triplets=None):
    """One-atom structures and a stand-in for a builder, for sizes that would be slow to make."""
    count = len(edges)
    structures = Structures(
        np.ones(count, int),
        np.zeros((count, 3)),
        np.zeros((count, 3, 3)),
        np.zeros((count, 3), bool),
        np.arange(count + 1),
    )
    counts = SimpleNamespace(
        num_atoms=structures.num_atoms,
        num_edges=torch.as_tensor(edges),
        num_triplets=torch.as_tensor(edges if triplets is None else triplets),
    )
    return structures, SimpleNamespace(count=lambda _: counts)


def ids_of(batches):
    return [list(batch.ids) for batch in batches]


def tensors_of(batch):
    found = {}
    for name, value in vars(batch).items():
        for key, item in value.items() if isinstance(value, dict) else [("", value)]:
            if isinstance(item, torch.Tensor):
                found[name, key] = item
    return found


def assert_same(batch, expected):
    assert type(batch) is type(expected)
    assert list(batch.ids) == list(expected.ids)
    torch.testing.assert_close(tensors_of(batch), tensors_of(expected), rtol=0, atol=0, equal_nan=True)
