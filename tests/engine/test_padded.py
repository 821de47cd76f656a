"""Graphs of fixed shapes: the real part is `build`'s, the padding is sound, and a misfit is seen."""

import copy
import pickle

import numpy as np
import pytest
import torch

from lazygraph import GraphBuilder, GraphTooLargeError, LineGraph, Nearest, Radius, StructureError
from lazygraph.engine.job import RepeatingNearest
from lazygraph.features import BesselBasis, ElementTable, GaussianBasis, LegendreBasis, SphericalHarmonics
from lazygraph.structures import concatenate
from tests.engine.checks import assert_identical, tensors_of
from tests.engine.test_refusals import BROKEN
from tests.samples import copper, mixed_batch, real_geometry, single

RULES = {
    "nearest": (Nearest(4), LineGraph()),
    "radius": (Radius(3.0),),
    "pairs": (Radius(2.0, pairs={("C", "C"): 3.0, ("C", "H"): 4.0}), LineGraph()),
    "short triplets": (Radius(3.0), LineGraph(2.5, exclude=None)),
    "repeating": (RepeatingNearest(3, repeats="always"), LineGraph(exclude="same")),
}
FEATURES = {
    "atom_features": {"table": ElementTable({"C": [1.0, 2.0], "H": [3.0, 4.0]})},
    "edge_features": {
        "bessel": BesselBasis(6.0, 3),
        "gauss": GaussianBasis(0, 6, 3),
        "y": SphericalHarmonics(1),
    },
    "triplet_features": {"legendre": LegendreBasis(2)},
}
GEOMETRY = ("positions", "cell", "vectors", "distances", "cosines")


def labelled(sizes=(3, 0, 1, 6, 2)):
    batch = mixed_batch(1, sizes=sizes)
    forces = np.arange(3.0 * sum(sizes)).reshape(-1, 3)
    return batch.replace(properties={"kind": np.arange(len(sizes)) + 1}, atom_properties={"forces": forces})


def room(graph, edges=1, triplets=0):
    """The capacity with so many to spare."""
    wanted = None if graph.cosines is None else len(graph.cosines) + triplets
    return {"max_edges": len(graph.distances) + edges, "max_triplets": wanted}


def energies(graph):
    """A model that knows nothing of padding."""
    centres = graph.batch[graph.edge_index[0]]
    on_edges = torch.exp(-graph.distances) * graph.vectors[:, 0].cos()
    if graph.triplet_index is not None:
        first, second = graph.triplet_index
        on_edges = on_edges.index_add(0, first, graph.cosines**2 / graph.distances[second])
    return graph.cell.new_zeros(graph.num_structures).index_add(0, centres, on_edges)


def response(graph):
    positions, strain = (
        graph.positions.detach().requires_grad_(),
        torch.zeros_like(graph.cell).requires_grad_(),
    )
    values = energies(graph.with_geometry(positions, strain=strain))
    return values.detach(), *torch.autograd.grad(values.sum(), [positions, strain])


def assert_sound(graph, batch, max_edges, max_triplets):
    """What holds whether or not the batch fits."""
    graph = graph.to("cpu")
    assert graph.ids == [*batch.ids, "padding"]
    assert graph.num_atoms.tolist() == graph.ptr.diff().tolist() == [*batch.num_atoms.tolist(), 1]
    assert torch.equal(graph.batch.long(), torch.repeat_interleave(graph.num_atoms))
    assert graph.numbers.tolist() == [*batch.numbers.tolist(), [*batch.numbers.tolist(), 1][0]]
    assert graph.edge_index.shape == (2, max_edges)
    assert graph.edge_index.min() >= 0
    assert (graph.edge_index[0].diff() >= 0).all()
    owners = torch.repeat_interleave(graph.num_edges)
    assert all(torch.equal(graph.batch[end].long(), owners) for end in graph.edge_index)
    assert graph.num_edges[-1] >= 1
    if max_triplets is None:
        assert graph.triplet_index is None
        return
    first, second = graph.triplet_index
    assert len(first) == max_triplets
    assert (graph.triplet_index >= 0).all()
    assert (first.diff() >= 0).all()
    assert torch.equal(graph.edge_index[1, first], graph.edge_index[0, second])
    assert torch.equal(owners[first], torch.repeat_interleave(graph.num_triplets))


def assert_starts_with(padded, graph):
    for name, values in tensors_of(graph).items():
        longer = getattr(padded, name)
        start = longer[:, : values.shape[1]] if name.endswith("_index") else longer[: len(values)]
        assert start.dtype == values.dtype
        # Where the search runs on the CPU, so does a padded graph's line graph, which rounds in its own way.
        tolerance = 4 * torch.finfo(values.dtype).eps if name == "cosines" else 0
        torch.testing.assert_close(start, values, rtol=0, atol=tolerance, msg=name)


def assert_all_nan(graph):
    fresh = torch.rand(graph.positions.shape), torch.eye(3).expand(graph.cell.shape)
    for each in (graph, graph.with_geometry(), graph.with_geometry(*fresh)):
        assert all(values.isnan().all() for name in GEOMETRY if (values := getattr(each, name)) is not None)


@pytest.mark.parametrize("spare", [(1, 0), (1, 5), (2, 1), (2500, 700)], ids=str)
@pytest.mark.parametrize("rules", RULES)
def test_real_part_is_the_builders_and_the_padding_is_a_true_graph(backend, rules, spare):
    batch, build = labelled().to(backend.device), backend.builder(*RULES[rules], dtype=torch.float64)
    graph = build(batch)
    padded = build.padded(batch, **room(graph, *spare))
    padded.check()
    assert_sound(padded, batch, **room(graph, *spare))
    assert_starts_with(padded, graph)
    assert padded.properties["kind"].tolist() == [1, 2, 3, 4, 5, 0]
    assert padded.atom_properties["forces"].tolist() == [*batch.atom_properties["forces"].tolist(), [0, 0, 0]]
    assert padded.distances.min() > 0
    again = padded.with_geometry()
    for name in GEOMETRY:
        torch.testing.assert_close(getattr(again, name), getattr(padded, name))
    for found, expected in zip(response(padded), response(graph), strict=True):
        assert found.isfinite().all()
        torch.testing.assert_close(found[:-1], expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", ["crystals", "molecules", "slabs"])
def test_real_data_and_their_forces(backend, name):
    batch = real_geometry(name, 3 if backend.is_slow else 64)
    build = backend.builder(Nearest(12), LineGraph(), dtype=torch.float64)
    graph = build(batch)
    padded = build.padded(batch, **room(graph, 100, 1000))
    assert_starts_with(padded, graph)
    for found, expected in zip(response(padded), response(graph), strict=True):
        torch.testing.assert_close(found[:-1], expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dtypes_and_features(backend, dtype):
    build = backend.builder(*RULES["nearest"], **FEATURES, dtype=dtype, index_dtype=torch.int32)
    graph = build(labelled())
    padded = build.padded(labelled(), **room(graph, 3, 4))
    assert_starts_with(padded, graph)
    assert (padded.vectors.dtype, padded.atom_properties["forces"].dtype) == (dtype, torch.float32)
    for kind in FEATURES:
        for name, values in getattr(padded, kind).items():
            assert values.isfinite().all()
            expected = getattr(graph, kind)[name]
            torch.testing.assert_close(values[: len(expected)], expected)


def test_gradients_reach_the_structures_twice(backend):
    batch, build = labelled((2, 3)), backend.builder(*RULES["nearest"], dtype=torch.float64)
    capacity = room(build(batch), 5, 5)

    def derivatives(make):
        inputs = [batch.positions.clone().requires_grad_(), batch.cell.clone().requires_grad_()]
        energy = energies(make(batch.replace(positions=inputs[0], cell=inputs[1]))).sum()
        first = torch.autograd.grad(energy, inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    torch.testing.assert_close(derivatives(lambda moved: build.padded(moved, **capacity)), derivatives(build))


@pytest.mark.parametrize("batch", [copper()[:0], single([]), single([[0, 0, 0]])], ids=repr)
def test_padding_alone(backend, batch):
    padded = backend.builder(*RULES["nearest"]).padded(batch, max_edges=3, max_triplets=4)
    padded.check()
    assert_sound(padded, batch, 3, 4)
    assert padded.cosines.tolist() == [0] * 4


@pytest.mark.parametrize("spare", [(0, 0), (1, -1), (-20, 9)], ids=str)
def test_a_misfit_is_nan_and_check_gives_the_sizes_that_fit(backend, spare):
    batch, build = labelled().to(backend.device), backend.builder(*RULES["nearest"], **FEATURES)
    graph = build(batch)
    padded = build.padded(batch, **room(graph, *spare))
    assert_sound(padded, batch, **room(graph, *spare))
    assert_all_nan(padded)
    assert padded.num_edges[:-1].tolist() == [1, 0, 1, 1, 1]
    assert all(padded.edge_features[name].isnan().all() for name in ("bessel", "gauss"))
    values, slopes, _ = response(padded)
    assert values[[0, 2, 3, 4]].isnan().all()
    assert slopes.isnan().all()
    sizes = "max_edges={max_edges}, max_triplets={max_triplets},".format(**room(graph))
    for each in (padded, padded.with_geometry(), pickle.loads(pickle.dumps(padded.to("cpu")))):
        with pytest.raises(GraphTooLargeError, match=f"'mixed-3'.*{sizes}"):
            each.check()


@pytest.mark.parametrize(
    ("max_edges", "expected"), [(1, [0] * 5), (3, [1, 0, 1, 0, 0]), (5, [1, 0, 1, 1, 1])]
)
def test_a_misfit_gives_edges_while_there_is_room(backend, max_edges, expected):
    padded = backend.builder(*RULES["nearest"]).padded(labelled(), max_edges=max_edges, max_triplets=2)
    assert_sound(padded, labelled(), max_edges, 2)
    assert padded.num_edges[:-1].tolist() == expected


@pytest.mark.parametrize("kind", BROKEN)
def test_a_refused_batch_is_nan_and_check_raises_the_usual_error(backend, kind):
    broken, error, message = BROKEN[kind]
    batch = concatenate([copper(), broken.replace(ids=["culprit"]), copper()])
    padded = backend.builder(*RULES["nearest"]).padded(
        batch.to(backend.device), max_edges=500, max_triplets=9
    )
    assert_sound(padded, batch, 500, 9)
    assert_all_nan(padded)
    with pytest.raises(error, match=f"'culprit'.*{message}"):
        padded.check()


def test_a_broken_ptr_leaves_the_indices_valid(backend):
    batch = copper() + copper()
    batch.ptr = torch.tensor([0, 2**40, 8])
    padded = backend.builder(Radius(3.0)).padded(batch, max_edges=500)
    assert set(padded.edge_index.unique().tolist()) <= set(range(9))
    assert set(padded.batch.tolist()) <= {0, 1, 2}
    with pytest.raises(StructureError, match="ptr"):
        padded.check()


def test_a_batch_over_max_bytes_is_not_told_to_pad_to_more(backend):
    padded = backend.builder(Radius(3.0), max_bytes=1000).padded(copper(), max_edges=10)
    with pytest.raises(GraphTooLargeError, match="raise max_bytes"):
        padded.check()


def test_check_names_an_element_that_a_table_lacks(backend):
    table = ElementTable({"C": 1.0})
    build = backend.builder(Radius(3.0), atom_features={"kind": lambda graph: table(graph).argmax(1)})
    batch = copper() + copper(ids=["iron"], numbers=[6, 26, 6, 6])
    padded = build.padded(batch.to(backend.device), max_edges=100)
    with pytest.raises(StructureError, match="iron has an atom of Fe"):
        padded.check()
    build.padded(batch[0], max_edges=100).check()


def test_check_does_not_blame_numbers_that_have_changed_since():
    batch = copper(positions=copper().positions.clone().requires_grad_() * torch.nan)
    with torch.no_grad():
        padded = copy.deepcopy(GraphBuilder(Radius(3.0)).padded(batch, max_edges=99))
        original = GraphBuilder(Radius(3.0)).padded(batch, max_edges=99)
        batch.positions.zero_()
    for graph, message in ((padded, "atom 0 is at"), (original, "has changed since")):
        with pytest.raises(StructureError, match=message):
            graph.check()


def test_an_ordinary_graph_passes_check():
    assert GraphBuilder(Radius(3.0))(copper()).check() is None


def test_anything_that_a_builder_takes_is_transformed_and_padded():
    build = GraphBuilder(Radius(3.0), transforms=[lambda batch: batch.replace(cell=2 * batch.cell)])
    assert_identical(
        build.padded([copper()], max_edges=99),
        build.without_transforms().padded(copper(cell=2 * copper().cell), max_edges=99),
    )


@pytest.mark.parametrize(
    ("rules", "capacity", "name"),
    [
        ("radius", {"max_edges": 0}, "max_edges"),
        ("radius", {"max_edges": 10.0}, "max_edges"),
        ("radius", {"max_edges": 10, "max_triplets": 10}, "max_triplets"),
        ("nearest", {"max_edges": 10}, "max_triplets"),
        ("nearest", {"max_edges": 10, "max_triplets": -1}, "max_triplets"),
    ],
)
def test_bad_capacity(rules, capacity, name):
    with pytest.raises(ValueError, match=f"{name} is .*must be"):
        GraphBuilder(*RULES[rules]).padded(copper(), **capacity)


@pytest.mark.parametrize(
    ("options", "remedy"), [({"max_bytes": 1e6}, "max_bytes"), ({"index_dtype": torch.int32}, "int64")]
)
def test_a_capacity_past_the_limits_is_refused_at_once(options, remedy):
    with pytest.raises(GraphTooLargeError, match=remedy):
        GraphBuilder(Radius(3.0), **options).padded(copper(), max_edges=2**31)
