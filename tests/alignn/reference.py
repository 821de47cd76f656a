"""ALIGNN's own batches, and their comparison with ours up to the order of edges."""

import gzip
import io
import itertools
import json
from functools import cache

import numpy as np
import pytest
import torch

from lazygraph.benchmark.prototypes import load_prototypes
from tests.shared import shared_path

# ALIGNN's vectors come from a lattice rounded to 5 decimals.
LENGTH_TOLERANCE = 2e-4
QUIET = pytest.mark.filterwarnings(
    *(f"ignore:::{package}" for package in ("alignn", "dgl", "jarvis", "sklearn")),
    # From ALIGNN's builder. `pytest.warns` passes it on without its module.
    "ignore:__array__ implementation doesn't accept a copy keyword",
)
TINY_MODEL = {
    "alignn_layers": 1,
    "gcn_layers": 1,
    "atom_input_features": 92,
    "edge_input_features": 16,
    "triplet_input_features": 8,
    "embedding_features": 8,
    "hidden_features": 8,
}


def require_alignn():
    pytest.importorskip("dgl")
    return pytest.importorskip("alignn.graphs")


def to_record(atoms, name, **labels):
    """`atoms` is ASE's."""
    structure = {
        "lattice_mat": atoms.cell.array.tolist(),
        "coords": atoms.positions.tolist(),
        "elements": atoms.get_chemical_symbols(),
        "cartesian": True,
        "props": [""] * len(atoms),
    }
    return {"jid": name, "atoms": structure, "target": float(len(atoms)), **labels}


@cache
def prototype_records(count=24, max_atoms=6):
    """Small real crystals that need no shared data, labelled with a tenth of their volume per atom."""
    pytest.importorskip("ase")
    pytest.importorskip("pymatgen")
    crystals = load_prototypes()
    crystals = crystals[crystals.num_atoms <= max_atoms][:count].to_ase()
    for atoms in crystals:
        atoms.wrap()
    return [
        to_record(atoms, atoms.info["id"], target=float(atoms.get_volume() / len(atoms) / 10))
        for atoms in crystals
    ]


@cache
def real_atoms(name, count, max_atoms):
    read = pytest.importorskip("ase.io").read
    with gzip.open(shared_path(f"data/{name}.extxyz.gz"), "rt") as lines:
        frames = ([size, *itertools.islice(lines, int(size) + 1)] for size in lines)
        chosen = itertools.islice((frame for frame in frames if int(frame[0]) <= max_atoms), count)
        return read(io.StringIO("".join(itertools.chain.from_iterable(chosen))), ":", format="extxyz")


def real_records(name, count, max_atoms):
    crystals = [atoms.copy() for atoms in real_atoms(name, count, max_atoms)]
    if name == "slabs":  # ALIGNN misses neighbors of atoms that lie outside the cell.
        for atoms in crystals:
            atoms.wrap(pbc=True)
    return [to_record(atoms, atoms.info["id"]) for atoms in crystals]


@cache
def sample_records():
    atoms_class = pytest.importorskip("jarvis.core.atoms").Atoms
    return [
        {"jid": path.name, "atoms": atoms_class.from_poscar(path).to_dict(), "target": 0.1 * place}
        for place, path in enumerate(sorted(shared_path("data/alignn_sample").glob("POSCAR*")))
    ]


@cache
def force_records():
    records = json.loads(shared_path("data/alignn_sample_ff/id_prop.json").read_text())
    return [record | {"target": record["total_energy"]} for record in records]


def alignn_batch(records, folder, backend="dgl", **options):
    """The batch that ALIGNN's cache and collate function give."""
    require_alignn()
    from alignn import lmdb_dataset, pure_lmdb_dataset

    module = lmdb_dataset if backend == "dgl" else pure_lmdb_dataset
    options = {"neighbor_strategy": "k-nearest", "use_canonize": True, "target": "target"} | options
    dataset = module.get_torch_dataset(
        list(records), tmp_name=str(folder / "cache"), map_size=2**32, **options
    )
    samples = [dataset[index] for index in range(len(dataset))]
    dataset.close()
    return (dataset.collate_line_graph if options.get("line_graph", True) else dataset.collate)(samples)


def ends_of(graph):
    return torch.stack(graph.edges() if hasattr(graph, "edges") else (graph.src, graph.dst)).numpy()


def sizes_of(graph):
    sizes = graph.batch_num_nodes, graph.batch_num_edges
    return [(size() if callable(size) else size).tolist() for size in sizes]


def edge_kinds(g):
    """Number the edges by their ends and image, so that only true copies share a number."""
    ends, images = ends_of(g), g.edata["images"].numpy()
    # An atom's own image and its added reverse have the same ends and `images`, but opposite vectors.
    side = np.sign(g.edata["r"].numpy() @ [1, np.pi, np.e**3]) * (ends[0] == ends[1])
    kinds, numbers = np.unique(np.column_stack([*ends, images, side]), axis=0, return_inverse=True)
    return kinds, numbers.reshape(-1)


def assert_close(ours, theirs, tolerance, name):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=1e-6, msg=lambda text: f"{name}: {text}")


def assert_same_atoms(ours, theirs):
    """Everything but the edges."""
    assert [type(part) for part in ours] == [type(part) for part in theirs]
    assert sizes_of(ours[0]) == sizes_of(theirs[0])
    assert set(ours[0].ndata) == set(theirs[0].ndata)
    for name, values in theirs[0].ndata.items():
        # JARVIS rounds angles to 4 decimals.
        assert_close(ours[0].ndata[name], values, 1e-4 if name in ("V", "extra_features") else 1e-6, name)
    assert_close(ours[-2], theirs[-2], 0, "lattices")
    assert_close(ours[-1], theirs[-1], 0, "targets")


def assert_same_batch(ours, theirs, tolerance=LENGTH_TOLERANCE):
    assert_same_atoms(ours, theirs)
    ours, theirs = _in_order(ours), _in_order(theirs)
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert_close(ours[name], values, tolerance if name[-1] in "rdh" else 0, name)


def _in_order(batch):
    g, lg = batch[0], batch[1] if len(batch) == 4 else None
    kinds, numbers = edge_kinds(g)
    # Without canonizing, a forward edge and an added one can differ in their vectors alone.
    direction = g.edata["r"].numpy() @ [1, np.pi, np.e**3]
    order = np.lexsort([direction, numbers])
    fields = {"edges": torch.tensor(kinds[numbers[order]])}
    fields |= {f"g.{name}": values[order] for name, values in g.edata.items()}
    if lg is not None:
        is_new = (np.diff(numbers[order], prepend=-1) > 0) | (np.diff(direction[order], prepend=0) > 0.1)
        ranks = np.empty_like(order)
        ranks[order] = is_new.cumsum()
        first, second = ranks[ends_of(lg)]
        keys = first * (len(ranks) + 1) + second
        by_key = keys.argsort()
        fields |= {"triplets": torch.tensor(keys[by_key]), "sizes": torch.tensor(sizes_of(lg))}
        fields |= {f"lg.{name}": values[order] for name, values in lg.ndata.items()}
        fields |= {f"lg.edges.{name}": values[by_key] for name, values in lg.edata.items()}
    return fields


def assert_same_training(ours, theirs):
    """Both are folders that the trainer has written."""
    own = {"lazygraph.json", "predictions.csv", "metrics.json", "learning_curve.png", "parity.png"}
    own |= {"sets.npz", ".lazygraph.lock"}
    assert {path.name for path in ours.iterdir()} - own == {path.name for path in theirs.iterdir()}
    for name in ("history_train.json", "history_val.json"):
        our_losses, their_losses = (
            np.array(json.loads((folder / name).read_text())) for folder in (ours, theirs)
        )
        assert len(their_losses) == 3
        assert np.ptp(their_losses[:, 0]) > 1e-2, "losses that never move would agree whatever the graphs"
        np.testing.assert_allclose(our_losses, their_losses, atol=1e-3, rtol=0)
    assert (ours / "ids_train_val_test.json").read_text() == (theirs / "ids_train_val_test.json").read_text()
