"""One helper that checks every invariant of a graph."""

import numpy as np
import torch

from tests.engine.oracle import expected_graph, lengths

# A few roundings of the output type.
TOLERANCE = {torch.float64: 1e-14, torch.float32: 1e-6}


def edge_rows(graph):
    added = torch.zeros(len(graph.shifts), dtype=torch.bool) if graph._added is None else graph._added
    return np.column_stack([graph.edge_index.T.numpy(), graph.shifts.numpy(), added.numpy()]).astype(np.int64)


def assert_matches_oracle(graph, structures, rule, line_graph=None):
    expected = expected_graph(structures, rule, line_graph)
    tolerance = TOLERANCE[graph.vectors.dtype]
    assert graph.num_atoms.tolist() == structures.num_atoms.tolist()
    assert graph.batch.tolist() == np.arange(len(structures)).repeat(structures.num_atoms.tolist()).tolist()
    assert graph.num_edges.tolist() == expected.num_edges
    assert graph.num_triplets.tolist() == expected.num_triplets

    rows = edge_rows(graph)
    assert graph.shifts.dtype == torch.int32
    assert (np.diff(rows[:, 0]) >= 0).all(), "edges are not grouped by centre"
    order = np.lexsort(rows.T[::-1])
    np.testing.assert_array_equal(rows[order], expected.edges)
    # Without fused multiply-add, every back end rounds alike.
    assert torch.equal(graph.vectors[order], torch.from_numpy(expected.vectors).to(graph.vectors.dtype))
    distances = lengths(expected.vectors)
    np.testing.assert_allclose(graph.distances[order], distances, rtol=tolerance)
    if expected.areas is None:
        assert graph.face_areas is None
    else:  # Qhull merges vertices that nearly coincide.
        np.testing.assert_allclose(graph.face_areas[order], expected.areas, rtol=tolerance, atol=1e-9)

    if line_graph is None:
        assert graph.triplet_index is None
        assert graph.cosines is None
        return
    assert (graph.triplet_index[0].diff() >= 0).all(), "triplets are not grouped by their first edge"
    triplets = np.argsort(order)[graph.triplet_index.T.numpy()]
    triplet_order = np.lexsort(triplets.T[::-1])
    np.testing.assert_array_equal(triplets[triplet_order], expected.triplets)
    first, second = (expected.vectors / distances[:, None])[expected.triplets.T]
    np.testing.assert_allclose(
        graph.cosines[triplet_order], -(first * second).sum(axis=1), rtol=0, atol=tolerance
    )
    assert (graph.cosines.abs() <= 1).all()


def tensors_of(graph):
    return {name: value for name, value in vars(graph).items() if isinstance(value, torch.Tensor)}


def assert_identical(graph, other):
    """The same bits, in the same order."""
    tensors, others = tensors_of(graph), tensors_of(other)
    assert tensors.keys() == others.keys()
    for name, tensor in tensors.items():
        assert torch.equal(tensor.cpu(), others[name].cpu()), name
