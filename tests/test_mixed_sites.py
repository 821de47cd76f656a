"""What takes mixed sites weights their elements, and what cannot refuses them."""

import numpy as np
import pytest
import torch

from lazygraph import GraphBuilder, Radius, StructureError, load
from lazygraph.features import ElementTable
from lazygraph.transforms import Rotate
from tests.samples import copper, mixed_sites

ROWS = {"C": [5, 5], "O": [1, 0], "Mg": [10, 20], "Fe": [100, -100], "Li": [5, 0]}
WEIGHTED = [[1, 0], [37, -16], [2, 0]]
REFUSAL = 'Structure alloy: site 1 is 70% Mg and 30% Fe, but .* needs one element.*disorder="majority"'


def builder(rows=ROWS, **options):
    return GraphBuilder(Radius(3.0), atom_features={"x": ElementTable(rows)}, **options)


def batch():
    return copper() + mixed_sites()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_site_has_the_weighted_sum_of_its_rows(dtype):
    graph = builder(dtype=dtype, transforms=[Rotate()])(batch())
    expected = torch.tensor([[5, 5]] * 4 + WEIGHTED, dtype=dtype)
    for each in (graph, graph.with_geometry(batch().positions, batch().cell)):
        torch.testing.assert_close(each.atom_features["x"], expected)


def test_a_missing_minor_element_is_named():
    build = builder({symbol: row for symbol, row in ROWS.items() if symbol != "Fe"})
    with pytest.raises(StructureError, match="Structure alloy has an atom of Fe"):
        build(batch())
    with pytest.raises(StructureError, match="Structure alloy has an atom of Fe"):
        build.padded(batch(), max_edges=999).check()


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch 2.4")
def test_mixed_sites_and_tags_compile_whole_and_once(tmp_path):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    build, counter = builder(), CompileCounterWithBackend("aot_eager")

    def step(structures):
        return build.padded(structures.replace(positions=structures.positions + 1), max_edges=99)

    compiled = torch.compile(step, fullgraph=True, backend=counter)
    (mixed_sites(tags={"split": ["train"]}) + mixed_sites(tags={"split": ["validation"]})).save(tmp_path)
    for structures, split in zip(load(tmp_path), ("train", "validation"), strict=True):
        graph = compiled(structures)
        graph.check()
        assert graph.tags == {"split": [split, ""]}
        torch.testing.assert_close(graph.atom_features["x"][:-1], torch.tensor(WEIGHTED).float())
    assert counter.frame_count == 1


def test_new_labels_do_not_take_the_occupants():
    for labels in (None, {"charges": [1, 2, 3]}):
        graph = builder()(mixed_sites().replace(atom_properties=labels))
        np.testing.assert_allclose(graph.atom_features["x"], WEIGHTED, rtol=1e-6)
    assert mixed_sites().replace(numbers=[8, 12, 3], atom_properties=None).atom_properties == {}


def test_a_label_cannot_pass_for_occupants():
    with pytest.raises(StructureError, match=r"'occupant_0' has rows of shape \(\)"):
        builder()(copper(atom_properties={"occupant_0": [1.0] * 4}))


def test_ase_takes_only_the_ordered_structures():
    with pytest.raises(StructureError, match=REFUSAL):
        batch().to_ase()
    [atoms] = batch()[0].to_ase()
    assert set(atoms.arrays) == {"numbers", "positions"}


@pytest.mark.parametrize("project", ["chgnet", "matgl"])
def test_a_potential_takes_only_the_ordered_structures(project):
    pytest.importorskip(project)
    collate = pytest.importorskip(f"lazygraph.adapters.{project}").Collate(device="cpu")
    with pytest.raises(StructureError, match=REFUSAL):
        collate(batch())
    assert repr(collate(batch()[0])) == repr(collate(copper()))


@pytest.mark.parametrize(
    ("needs", "convert", "numbers"),
    [
        ("torch_geometric", lambda graph: graph.to_pyg().to_dict(), "z"),
        ("dgl", lambda graph: dict(graph.to_dgl().ndata), "numbers"),
    ],
)
def test_a_converted_batch_has_no_atomic_numbers_that_would_mislead(needs, convert, numbers):
    pytest.importorskip(needs)
    with pytest.raises(StructureError, match=f"{REFUSAL}.*ElementTable"):
        convert(GraphBuilder(Radius(3.0), device="cpu")(batch()))
    fields = convert(builder(device="cpu")(mixed_sites()))
    assert numbers not in fields
    np.testing.assert_allclose(fields["x"], WEIGHTED, rtol=1e-6)
    assert convert(builder(device="cpu")(batch()[0]))[numbers].tolist() == [6] * 4
