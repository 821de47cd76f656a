"""Every strategy's graphs against those that ALIGNN builds, caches and collates."""

import numpy as np
import pytest
import torch

from lazygraph import GraphBuilder, Radius
from lazygraph.alignn import Collate
from tests.alignn import reference
from tests.alignn.reference import alignn_batch, assert_same_batch, ends_of, prototype_records

pytestmark = [reference.QUIET, pytest.mark.filterwarnings("ignore:As in ALIGNN")]

SAMPLES = {
    "prototypes": lambda: prototype_records(12),
    "alignn_sample": lambda: reference.sample_records()[::3],
    "alignn_sample_ff": lambda: reference.force_records()[::10],
    "crystals": lambda: reference.real_records("crystals", 16, 60),
    "mofs": lambda: reference.real_records("mofs", 2, 120),
    "slabs": lambda: reference.real_records("slabs", 12, 30),
}
CAPPED = ("fast_graph", "torch_graph", "pure_torch")
# No shell of the samples lies on these, where ALIGNN's float32 would decide by rounding.
CUTOFF, THREE_BODY_CUTOFF = 4.3217, 3.1416


@pytest.fixture(params=SAMPLES)
def records(request):
    return SAMPLES[request.param]()


def compare(records, folder, backend="dgl", tolerance=reference.LENGTH_TOLERANCE, **options):
    theirs = alignn_batch(records, folder, backend, **options)
    assert_same_batch(
        Collate(backend=backend, device="cpu", tie_tolerance=0, **options)(records), theirs, tolerance
    )


def test_k_nearest_equals_alignn_on_all_of_its_sample(tmp_path):
    compare(reference.sample_records(), tmp_path, cutoff=8.0)


@pytest.mark.slow
def test_k_nearest_equals_alignn_on_200_real_crystals(tmp_path):
    compare(reference.real_records("crystals", 200, 200), tmp_path, cutoff=5.0)


@pytest.mark.parametrize(("kind", "use_canonize"), [("dgl", False), ("torch", True)])
def test_k_nearest(records, tmp_path, kind, use_canonize):
    compare(records, tmp_path, kind, cutoff=5.0, use_canonize=use_canonize)


@pytest.mark.parametrize("max_neighbors", [1, 5, 30])
def test_k_nearest_with_other_counts(tmp_path, max_neighbors):
    compare(prototype_records(8), tmp_path, cutoff=3.0, max_neighbors=max_neighbors)


@pytest.mark.parametrize("use_canonize", [True, False])
def test_k_nearest_on_every_engine(backend, tmp_path, use_canonize):
    records = prototype_records(3)
    options = {"max_neighbors": 4, "cutoff": 4.0, "use_canonize": use_canonize}
    theirs = alignn_batch(records, tmp_path, "torch", **options)
    ours = Collate(backend="torch", device=backend.device, tie_tolerance=0, **options)(records)
    assert_same_batch([part.to("cpu") for part in ours], theirs)


def test_radius_graph(records, tmp_path):
    compare(records, tmp_path, neighbor_strategy="radius_graph", cutoff=CUTOFF)


def test_radius_graph_jarvis(records, tmp_path):
    # ALIGNN fails on a cell of one atom. `r` holds squares, whose error is 2 * cutoff times a length's.
    records = [record for record in records if len(record["atoms"]["elements"]) > 1]
    tolerance = 2 * CUTOFF * reference.LENGTH_TOLERANCE
    options = {"neighbor_strategy": "radius_graph_jarvis", "cutoff": CUTOFF}
    compare([as_fractions(record) for record in records], tmp_path, tolerance=tolerance, **options)


def as_fractions(record):
    """JARVIS wraps the neighbors, so the `images` of a Cartesian atom on a face of the cell are a toss-up."""
    from jarvis.core.atoms import Atoms

    fractions = Atoms.from_dict(record["atoms"]).frac_coords.round(8)
    return record | {"atoms": record["atoms"] | {"coords": fractions.tolist(), "cartesian": False}}


@pytest.mark.parametrize("kind", ["dgl", "torch"])
def test_the_cutoff_grows_for_each_structure_alone(tmp_path, kind):
    options = {"neighbor_strategy": "radius_graph", "cutoff": 2.2317, "cutoff_extra": 0.3}
    compare(prototype_records(), tmp_path, kind, **options)
    g, *_ = Collate(backend=kind, device="cpu", **options)(prototype_records())
    assert g.edata["r"].norm(dim=1).max() > options["cutoff"] + 0.5


def test_where_alignn_fails_on_a_last_atom_without_edges(tmp_path):
    positions = [[0, 0, 0], [1.4, 0, 0], [0, 3.6, 0]]
    atoms = pytest.importorskip("ase").Atoms("CNO", positions, cell=20 * np.eye(3), pbc=True)
    records = [reference.to_record(atoms, "lonely")]
    options = {"cutoff": 2.0, "cutoff_extra": 0.85}
    for strategy in ("fast_graph", "radius_graph_jarvis"):
        with pytest.raises(pytest.importorskip("dgl").DGLError, match="number of nodes"):
            alignn_batch(records, tmp_path, neighbor_strategy=strategy, **options)
    g, *_ = Collate(neighbor_strategy="fast_graph", device="cpu", **options)(records)
    assert g.out_degrees().tolist() == [1, 1, 0]
    grown = Collate(neighbor_strategy="radius_graph_jarvis", device="cpu", **options)(records)
    assert_same_batch(
        grown, alignn_batch(records, tmp_path, neighbor_strategy="radius_graph_jarvis", cutoff=3.7)
    )


def test_where_alignn_misses_the_neighbors_of_atoms_outside_the_cell(tmp_path):
    inside = pytest.importorskip("ase").Atoms("CsCl", [[0, 0, 0], [2, 2, 2]], cell=4 * np.eye(3), pbc=True)
    outside = inside.copy()
    outside.translate([12, 0, 0])
    records = [reference.to_record(inside, "inside"), reference.to_record(outside, "outside")]
    options = {"neighbor_strategy": "radius_graph", "cutoff": CUTOFF}
    assert reference.sizes_of(Collate(device="cpu", **options)(records)[0])[1] == [28, 28]
    in_cell, out_of_cell = reference.sizes_of(alignn_batch(records, tmp_path, **options)[0])[1]
    assert out_of_cell < in_cell == 28


def without_lonely_last_atoms(records):
    """ALIGNN's fast_graph fails on those."""
    graphs = (GraphBuilder(Radius(CUTOFF), device="cpu")(record["atoms"]) for record in records)
    return [
        record
        for record, graph in zip(records, graphs, strict=True)
        if graph.ptr[-1] - 1 in graph.edge_index[0]
    ]


@pytest.mark.parametrize("strategy", CAPPED)
def test_strategies_without_a_cap(records, tmp_path, strategy):
    pytest.importorskip("matscipy")
    records = without_lonely_last_atoms(records) if strategy == "fast_graph" else records
    is_pure = strategy == "pure_torch"
    options = {"cutoff": CUTOFF, "three_body_cutoff": THREE_BODY_CUTOFF if is_pure else None}
    kind = "torch" if is_pure else "dgl"
    compare(records, tmp_path, kind, neighbor_strategy=strategy, max_neighbors=None, **options)


@pytest.mark.parametrize("strategy", CAPPED)
def test_a_cap_keeps_the_same_distances_whichever_ties_it_breaks(records, tmp_path, strategy):
    pytest.importorskip("matscipy")
    records = without_lonely_last_atoms(records) if strategy == "fast_graph" else records
    options = {"neighbor_strategy": strategy, "cutoff": CUTOFF, "max_neighbors": 7}
    ours, theirs = Collate(device="cpu", **options)(records), alignn_batch(records, tmp_path, **options)
    reference.assert_same_atoms(ours, theirs)
    (our_centres, our_lengths), (their_centres, their_lengths) = map(sorted_lengths, (ours[0], theirs[0]))
    np.testing.assert_array_equal(our_centres, their_centres)
    np.testing.assert_allclose(our_lengths, their_lengths, atol=2e-5)


def sorted_lengths(g):
    centres, lengths = ends_of(g)[0], g.edata["r"].norm(dim=1).numpy()
    order = np.lexsort([lengths, centres])
    return centres[order], lengths[order]


@pytest.mark.parametrize("kind", ["dgl", "torch"])
@pytest.mark.parametrize("strategy", CAPPED)
def test_a_cap_gives_the_same_graph_where_nothing_ties(tmp_path, strategy, kind):
    pytest.importorskip("matscipy")
    rng = np.random.default_rng(0)
    records = []
    for record in prototype_records(6):
        atoms = pytest.importorskip("jarvis.core.atoms").Atoms.from_dict(record["atoms"]).ase_converter()
        atoms = atoms.repeat(2)
        atoms.rattle(0.05, rng=rng)
        records.append(reference.to_record(atoms, record["jid"]))
    three_body_cutoff = THREE_BODY_CUTOFF if strategy == "pure_torch" else None
    options = {"cutoff": CUTOFF, "max_neighbors": 3, "three_body_cutoff": three_body_cutoff}
    compare(records, tmp_path, kind, neighbor_strategy=strategy, **options)


@pytest.mark.parametrize(
    ("strategy", "edges"), [("radius_graph", 32), ("fast_graph", 26), ("pure_torch", 26)]
)
def test_a_shell_exactly_on_the_cutoff(tmp_path, strategy, edges):
    pytest.importorskip("matscipy")
    atoms = pytest.importorskip("ase").Atoms("Po", cell=2 * np.eye(3), pbc=True)
    options = {"neighbor_strategy": strategy, "cutoff": 4.0, "max_neighbors": None}
    compare([reference.to_record(atoms, "cubic")], tmp_path, **options)
    assert Collate(device="cpu", **options)([(atoms, 1.0)])[0].num_edges() == edges


@pytest.mark.parametrize("kind", ["dgl", "torch"])
@pytest.mark.parametrize("strategy", ["k-nearest", "radius_graph", "pure_torch"])
def test_without_a_line_graph(tmp_path, strategy, kind):
    options = {"cutoff": CUTOFF, "max_neighbors": 12 if strategy == "k-nearest" else None}
    compare(prototype_records(4), tmp_path, kind, neighbor_strategy=strategy, line_graph=False, **options)


@pytest.mark.parametrize("features", ["atomic_number", "basic", "cfid", ("Z", "atom_mass")])
def test_atom_features(tmp_path, features):
    compare(prototype_records(4), tmp_path, cutoff=4.0, atom_features=features)


def test_lengths_and_angles_as_extra_features():
    graphs = reference.require_alignn()
    from jarvis.core.atoms import Atoms

    for record in prototype_records(8):
        theirs, _ = graphs.Graph.atom_dgl_multigraph(Atoms.from_dict(record["atoms"]), use_lattice_prop=True)
        ours, *_ = Collate(use_lattice_prop=True, tie_tolerance=0, device="cpu")(record)
        torch.testing.assert_close(ours.ndata["extra_features"], theirs.ndata["extra_features"])
