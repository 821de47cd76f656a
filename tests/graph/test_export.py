"""`Graph` as a pytree, under `torch.export`, `make_fx` and `torch.compile`."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map

from lazygraph import Graph, GraphBuilder, LineGraph, Radius
from lazygraph.features import BesselBasis, ElementTable, LegendreBasis, coordination_numbers
from lazygraph.potential import evaluate
from tests.engine.checks import assert_identical
from tests.samples import mixed_batch

needs_export = pytest.mark.skipif(not hasattr(torch.export, "AdditionalInputs"), reason="needs torch 2.8")


def builder(**options):
    return GraphBuilder(
        Radius(3.2),
        LineGraph(2.8),
        atom_features={"element": ElementTable.cgcnn(), "degree": coordination_numbers},
        edge_features={"basis": BesselBasis(3.2, 3)},
        triplet_features={"angle": LegendreBasis(2)},
        dtype=torch.float64,
        device="cpu",
        **options,
    )


def graphs(build):
    for seed, sizes in enumerate([(4, 3), (5, 2, 6, 2), (3, 3, 8), (7,)]):
        ids = [f"{seed}-{size}" for size in sizes]
        yield build(mixed_batch(seed, sizes).replace(ids=ids, tags={"kind": ids}, properties={"q": sizes}))


def energies(graph):
    edges = graph.edge_features["basis"].sum(1)
    edges = edges.index_add(0, graph.triplet_index[0], graph.triplet_features["angle"].sum(1))
    atoms = graph.atom_features["degree"].index_add(0, graph.edge_index[0], edges)
    atoms = atoms * graph.atom_features["element"].sum(1)
    return atoms.new_zeros(graph.num_structures).index_add(0, graph.batch, atoms) * graph.properties["q"]


class Strained(torch.nn.Module):
    def forward(self, graph):
        return energies(graph.with_geometry(strain=0.01 * torch.eye(3)))


def test_the_leaves_are_the_tensors_and_the_rest_comes_back():
    build = builder()
    graph, other, *_ = graphs(build)
    copy = tree_map(torch.clone, Graph(**vars(graph), note="kept", weight=torch.ones(2)))
    assert (copy.ids, copy.tags, copy.note, copy.weight.tolist()) == (graph.ids, graph.tags, "kept", [1, 1])
    del copy.note, copy.weight
    assert_identical(copy, graph)
    assert Strained()(copy).equal(Strained()(graph))
    layout = tree_flatten(graph)[1]
    reordered = Graph(**dict(reversed(vars(other).items())))
    for same in (reordered, other.with_geometry(), other.select_edges(other.distances < 3)):
        assert tree_flatten(same)[1] == layout
    assert tree_flatten(Graph(**vars(graph), kelvin=1))[1] != tree_flatten(Graph(**vars(graph), kelvin=2))[1]


def test_a_padded_graph_keeps_its_status():
    graph = tree_map(torch.clone, builder().padded(mixed_batch(0), max_edges=2, max_triplets=2))
    with pytest.raises(MemoryError, match="max_edges"):
        graph.check()


@needs_export
@pytest.mark.slow
@pytest.mark.parametrize(("strict", "is_deferred"), [(False, False), (False, True), (True, True)])
def test_an_exported_program_takes_other_sizes_and_ids(strict, is_deferred):
    first, second, *others = graphs(builder(defer_features=is_deferred))
    sizes = torch.export.AdditionalInputs()
    sizes.add((first,))
    sizes.add((second,))
    program = torch.export.export(Strained(), (first,), dynamic_shapes=sizes, strict=strict)
    modules, program.example_inputs = [program.module()], None
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    for module in (*modules, torch.export.load(file).module()):
        for graph in (second, *others):
            torch.testing.assert_close(module(graph), Strained()(graph))


@needs_export
@pytest.mark.slow
def test_an_exported_graph_does_not_have_the_examples_ids():
    class Moved(torch.nn.Module):
        def forward(self, graph):
            return graph.with_geometry(2 * graph.positions)

    graph = next(graphs(builder()))
    moved = torch.export.export(Moved(), (graph,)).module()(graph)
    assert moved.positions.equal(2 * graph.positions)
    assert (moved.ids, moved.tags) == ((), {})


@needs_export
@pytest.mark.slow
def test_make_fx_traces_forces_for_any_size():
    def derivatives(graph):
        return tuple(evaluate(energies, graph, stress=True))

    second, first, *others = graphs(builder(defer_features=True))
    traced = make_fx(derivatives, tracing_mode="symbolic")(first)
    for graph in (second, *others):
        torch.testing.assert_close(traced(graph), derivatives(graph))


@needs_export
@pytest.mark.slow
def test_with_geometry_compiles_whole_for_any_size():
    torch.compiler.reset()
    traced = []
    compiled = torch.compile(
        Strained(), dynamic=True, fullgraph=True, backend=lambda module, _: traced.append(module) or module
    )
    build = builder(defer_features=True)
    Strained()(next(graphs(build)))  # The element table's first call keeps a copy, and would compile apart.
    for sizes in [(5, 2, 6, 2), (3, 3, 8, 4, 1, 2), (9, 9, 1, 2, 4)]:
        graph = build(mixed_batch(0, sizes).replace(properties={"q": sizes}))
        torch.testing.assert_close(compiled(graph), Strained()(graph))
    assert len(traced) == 1
