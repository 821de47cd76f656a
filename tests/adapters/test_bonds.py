"""CHGNet's index tables on every back end."""

import itertools

import pytest
import torch

from lazygraph import LineGraph, Radius
from tests.adapters.inputs import rows_of
from tests.samples import mixed_batch, single

pytest.importorskip("chgnet")

from lazygraph.adapters.chgnet import bond_tables


def tables_of(backend, structures):
    graph = backend.builder(Radius(3.5), LineGraph(2.8), dtype=torch.float64, index_dtype=torch.int32)(
        structures
    )
    return graph.to("cpu"), [table.cpu() for table in bond_tables(graph)]


@pytest.mark.parametrize("cells_away", [0, 10**7], ids=["near", "too far for one key"])
def test_bonds_join_reverse_edges_and_angles_join_short_bonds(backend, cells_away):
    structures = mixed_batch(1, sizes=(3, 1, 0, 4, 2))
    structures.positions[0] += cells_away * structures.cell[0].sum(0)
    graph, (atom_graph, bond_of_edge, edge_of_bond, bond_graph) = tables_of(backend, structures)
    assert len(bond_graph) > 0
    edge_counts = graph.num_edges.tolist()
    for first_atom, pairs, global_pairs, shifts, lengths, bonds, earlier, angles in zip(
        graph.ptr[:-1],
        *(
            field.split(edge_counts)
            for field in (atom_graph, graph.edge_index.T, graph.shifts, graph.distances, bond_of_edge)
        ),
        edge_of_bond.split([count // 2 for count in edge_counts]),
        bond_graph.split(graph.num_triplets.tolist()),
        strict=True,
    ):
        assert rows_of(pairs + first_atom) == rows_of(global_pairs)
        edges, bonds = rows_of(pairs, shifts), bonds.tolist()
        reverses = [edges.index(row) for row in rows_of(pairs.flip(1), -shifts)]
        assert earlier[bonds].tolist() == [min(pair) for pair in enumerate(reverses)]
        short = [edge for edge, length in enumerate(lengths) if length <= 2.8]
        assert sorted(rows_of(angles)) == sorted(
            (edges[a][0], bonds[a], a, bonds[b], b)
            for a, b in itertools.permutations(short, 2)
            if edges[a][0] == edges[b][0]
        )


def test_a_structure_has_the_same_tables_in_any_batch(backend):
    structures = mixed_batch(2, sizes=(3, 4))
    structures.positions[0] += 10**7 * structures.cell[0].sum(0)
    (_, together), (_, alone) = tables_of(backend, structures), tables_of(backend, structures[1])
    for whole, part in zip(together, alone, strict=True):
        assert torch.equal(whole[-len(part) :], part)


def test_no_edges_give_empty_tables(backend):
    _, tables = tables_of(backend, single([0, 0, 0]))
    assert [table.shape for table in tables] == [(0, 2), (0,), (0,), (0, 5)]
