"""What `Collate` takes, and its options and refusals."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from lazygraph import StructureError, Structures
from lazygraph.alignn import Collate
from lazygraph.structures import concatenate
from tests.alignn import reference
from tests.alignn.collating import MARKS, collate, labelled_records
from tests.alignn.reference import assert_same_batch, prototype_records
from tests.samples import copper, mixed_batch, random_structure, single

pytestmark = MARKS


def test_every_kind_of_input_gives_the_same_batch():
    jarvis = [
        pytest.importorskip("jarvis.core.atoms").Atoms.from_dict(r["atoms"]) for r in prototype_records(4)
    ]
    records = prototype_records(4)
    targets = [record["target"] for record in records]
    ase = [atoms.ase_converter() for atoms in jarvis]
    pymatgen = [pytest.importorskip("pymatgen.io.ase").AseAtomsAdaptor.get_structure(atoms) for atoms in ase]
    build = collate(tie_tolerance=1e-4)
    expected = build(records)
    for structures in (jarvis, [record["atoms"] for record in records], ase, pymatgen):
        assert_same_batch(build(list(zip(structures, targets, strict=True))), expected)
    assert_same_batch(build(Structures.from_objects(zip(ase, targets, strict=True))), expected)
    assert_same_batch(
        build(record | {"atoms": atoms} for record, atoms in zip(records, jarvis, strict=True)), expected
    )
    assert_same_batch(pickle.loads(pickle.dumps(build))(records), expected)
    assert_same_batch(build(records[0]), build(records[:1]))


@pytest.mark.parametrize("kind", ["dgl", "torch"])
def test_it_serves_as_the_collate_fn_of_a_worker(kind):
    pytest.importorskip(kind)
    build, records = collate(backend=kind), prototype_records(8)
    batches = torch.utils.data.DataLoader(records, batch_size=4, num_workers=1, collate_fn=build)
    for batch, start in zip(batches, (0, 4), strict=True):
        assert_same_batch(batch, build(records[start : start + 4]), tolerance=0)


@pytest.mark.parametrize("dtype", ["float64", "bfloat", torch.float16])
def test_every_float_has_the_dtype(dtype):
    build = collate(dtype=dtype)
    g, lg, lattices, targets = build([(copper(), 1)])
    tensors = [*g.ndata.values(), *g.edata.values(), *lg.edata.values(), lattices, targets]
    assert {tensor.dtype for tensor in tensors} == {build.dtype}


def test_a_tie_tolerance_makes_the_graph_survive_rotation():
    rotations = torch.linalg.qr(torch.randn(20, 3, 3, dtype=torch.float64, generator=torch.manual_seed(0))).Q
    crystal = copper()
    rotated = concatenate(
        [crystal.replace(positions=crystal.positions @ turn, cell=crystal.cell @ turn) for turn in rotations]
    )
    exact, tolerant = (collate(max_neighbors=5, tie_tolerance=width)(rotated)[0] for width in (0, None))
    assert len(exact.batch_num_edges.unique()) > 1
    assert tolerant.batch_num_edges.tolist() == [48] * 20


def test_open_axes_stay_open_and_get_a_lattice_that_gives_the_positions_back():
    structures = mixed_batch(3)
    structures = structures.replace(cell=structures.cell * structures.pbc.unsqueeze(2))
    g, _, lattices, _ = collate(dtype="float64")(structures)
    owners = g.node_batch_id
    assert not g.edata["images"][~structures.pbc[owners[g.src]]].any()
    positions = torch.einsum("ni,nij->nj", g.ndata["frac_coords"], lattices[owners])
    torch.testing.assert_close(positions, structures.positions, atol=1e-4, rtol=0)
    torch.testing.assert_close(lattices[structures.pbc], structures.cell[structures.pbc])
    torch.testing.assert_close(g.ndata["V"], torch.linalg.det(lattices).abs()[owners])
    assert (g.ndata["V"] > 1).all()
    assert torch.equal(lattices[-1], 500 * torch.eye(3, dtype=torch.float64))


def test_a_cutoff_does_not_grow_for_an_atom_that_can_have_no_neighbor():
    far_pair = single([[0, 0, 0], [0, 0, 9.5]])
    g, *_ = collate(neighbor_strategy="radius_graph", cutoff=4.0)(single([0, 0, 0]) + far_pair + single([]))
    assert g.batch_num_edges.tolist() == [0, 2, 0]


def test_gradients_reach_the_positions():
    structure = random_structure(np.random.default_rng(0), 3)
    positions = structure.positions.clone().requires_grad_()
    build = collate(neighbor_strategy="pure_torch", cutoff=3.0, max_neighbors=3, dtype="float64")
    assert torch.autograd.gradcheck(
        lambda at: build(structure.replace(positions=at))[0].edata["r"], positions
    )


def test_a_config_has_its_own_defaults_and_names_the_labels_in_the_loss(tmp_path):
    reference.require_alignn()
    model = {"name": "alignn_atomwise_pure", "stresswise_weight": 0.1}
    config = {"neighbor_strategy": "pure_torch", "max_neighbors": None, "target": "target", "model": model}
    (tmp_path / "config.json").write_text(json.dumps(config))
    records = [
        record | {"atomwise_grad": record["forces"], "stresses": record["stress"]}
        for record in labelled_records()
    ]
    labels = {"target_grad": "atomwise_grad", "target_stress": "stresses"}
    options = {
        "neighbor_strategy": "pure_torch",
        "max_neighbors": None,
        "cutoff": 5.0,
        "three_body_cutoff": 3.5,
    }
    expected = collate(**options, **labels)(records)
    for source in (config, tmp_path / "config.json", _training_config(config)):
        assert_same_batch(Collate.from_config(source, device="cpu")(records), expected)
    assert "stresses" not in Collate.from_config(config, device="cpu")(copper())[0].ndata
    with pytest.raises(StructureError, match="no label 'force'"):
        Collate.from_config(config, target_grad="force", device="cpu")(records)
    with pytest.raises(ValueError, match="cutof"):
        Collate.from_config({"cutof": 4.0})


def _training_config(config):
    return pytest.importorskip("alignn.config").TrainingConfig(**config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neighbor_strategy": "voronoi"}, "'voronoi', but must be one of 'k-nearest'"),
        ({"atom_features": "magpie"}, "atom_features is 'magpie'"),
        ({"max_neighbors": None}, "max_neighbors is None"),
        ({"cutoff": -1}, "cutoff is -1"),
        ({"neighbor_strategy": "pure_torch", "cutoff": 3, "three_body_cutoff": 4}, "must not exceed"),
        ({"neighbor_strategy": "fast_graph", "tie_tolerance": 1e-4}, "keeps no ties"),
        ({"target_atomwise": "magmom", "target_additional_output": "magmom"}, "label 'magmom' cannot go"),
        ({"backend": "pyg"}, "backend is 'pyg'"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"threads": 0}, "threads is 0"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        collate(**options)


def test_alignns_surprises_are_announced():
    with pytest.warns(UserWarning, match="three_body_cutoff applies to pure_torch"):
        collate(three_body_cutoff=3.0)
    with pytest.warns(UserWarning, match="squares"):
        collate(neighbor_strategy="radius_graph_jarvis")


@pytest.mark.parametrize(
    "change",
    [
        {"numbers": [0, 6, 6, 6]},
        {"numbers": [6, 6, 6, 118]},
        {"cell": np.zeros((1, 3, 3))},
        {"cell": np.full((1, 3, 3), np.nan)},
    ],
)
def test_a_bad_structure_is_named(change):
    with pytest.raises(StructureError, match="odd"):
        collate()(copper() + single([0, 0, 0]) + copper(ids=["odd"], **change) + copper())


def test_without_dgl_the_graphs_are_pure_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    assert type(Collate(device="cpu")(copper())[0]).__name__ == "TorchGraph"
    with pytest.raises(ImportError, match=r"pip install dgl==1\.1\.3"):
        Collate(backend="dgl")


def test_a_broken_dgl_is_not_passed_over_in_silence(monkeypatch, tmp_path):
    (tmp_path / "dgl.py").write_text("import torchdata_of_another_age")
    monkeypatch.delitem(sys.modules, "dgl", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match=r"torchdata_of_another_age.*pip install dgl==1\.1\.3"):
        assert Collate().backend == "torch"


def test_importing_it_imports_neither_alignn_nor_dgl():
    code = "import sys, lazygraph.alignn; print({'alignn', 'dgl', 'jarvis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
