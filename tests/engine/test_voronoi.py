"""`Voronoi`: the faces and their areas, on every back end, and wherever a graph goes afterwards."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from lazygraph import (
    BudgetSampler,
    Graph,
    GraphBuilder,
    GraphTooLargeError,
    LineGraph,
    Loader,
    StructureError,
    Voronoi,
)
from lazygraph.engine.cpu import CpuEngine
from lazygraph.engine.job import Stage
from lazygraph.engine.tensors import geometry_of
from lazygraph.potential import evaluate
from lazygraph.structures import concatenate
from lazygraph.transforms import Rotate
from tests.engine.checks import assert_identical, assert_matches_oracle, edge_rows
from tests.engine.test_padded import assert_all_nan, assert_sound
from tests.engine.test_properties import for_all, line_graphs, reorder, repeat, rotate, seeds, skew, translate
from tests.native import SANITIZE
from tests.samples import (
    FCC,
    arrays_of,
    copper,
    mixed_sites,
    random_structure,
    real_geometry,
    single,
    supercell,
)

SQRT2, SQRT3 = np.sqrt([2, 3])
HEXAGONAL = np.array([[1, 0, 0], [-0.5, SQRT3 / 2, 0], [0, 0, np.sqrt(8 / 3)]])
CLOSE_PACKED = [1 / (2 * SQRT2)] * 12
TRUNCATED_OCTAHEDRON = [1 / 8] * 6 + [3 * SQRT3 / 16] * 8
# Fractions, the cell, and each atom's areas in rising order.
LATTICES = {
    "simple cubic": ([[0, 0, 0]], np.eye(3), [1] * 6),
    "fcc": (FCC, SQRT2 * np.eye(3), CLOSE_PACKED),
    "primitive fcc": ([[0, 0, 0]], (1 - np.eye(3)) / SQRT2, CLOSE_PACKED),
    "bcc": ([[0, 0, 0], [0.5, 0.5, 0.5]], np.eye(3), TRUNCATED_OCTAHEDRON),
    "primitive bcc": ([[0, 0, 0]], 0.5 - np.eye(3), TRUNCATED_OCTAHEDRON),
    "hcp": ([[0, 0, 0], [1 / 3, 2 / 3, 0.5]], HEXAGONAL, CLOSE_PACKED),
    "simple hexagonal": ([[0, 0, 0]], HEXAGONAL, [SQRT3 / 2] * 2 + [2 * SQRT2 / 3] * 6),
}
AREA = {"edge_features": {"root": lambda graph: graph.face_areas.sqrt()}}


def lattice(name, scale=3.0):
    fractions, cell, _ = LATTICES[name]
    return single(scale * np.array(fractions) @ cell, scale * cell)


def disordered(seed=0, sizes=(5, 0, 1, 3)):
    rng = np.random.default_rng(seed)
    return concatenate([random_structure(rng, size) for size in sizes])


def cage(count, radius=6.0):
    """An atom with a face for each of `count` atoms on a sphere around it."""
    heights, angles = np.linspace(-1, 1, count + 2)[1:-1], 2.399963 * np.arange(count)
    widths = np.sqrt(1 - heights**2)
    sphere = np.column_stack([widths * np.cos(angles), widths * np.sin(angles), heights])
    return single([[0, 0, 0], *radius * sphere], 2.2 * radius * np.eye(3), ids=["cage"])


@st.composite
def crystals(draw):
    """Disordered, or a lattice that is perfect or nearly so. Some have vacuum."""
    rng = draw(seeds)
    if draw(st.booleans()):
        structure = random_structure(rng, draw(st.integers(1, 6)))
    else:
        structure = lattice(draw(st.sampled_from(list(LATTICES))))
    positions, cell, _ = arrays_of(structure)
    positions = positions + draw(st.sampled_from([0, 0, 1e-15, 1e-12, 1e-3])) * rng.normal(
        size=positions.shape
    )
    return single(positions, cell * [[1], [1], [draw(st.sampled_from([1, 1, 4]))]])


def areas_by_atom(graph):
    return [areas.sort().values for areas in graph.face_areas.split(graph.edge_index[0].bincount().tolist())]


def assert_cells_fill_space(graph, tolerance=1e-9):
    """A cell is the pyramids on its faces, and its faces close it."""
    centres = graph.edge_index[0]
    pyramids = graph.face_areas * graph.distances / 6
    volumes = torch.zeros_like(graph.cell[:, 0, 0]).index_add(0, graph.batch[centres], pyramids)
    torch.testing.assert_close(
        volumes, graph.cell.det().abs() * (graph.num_atoms > 0), rtol=tolerance, atol=0
    )
    normals = graph.vectors * (graph.face_areas / graph.distances)[:, None]
    gaps = torch.zeros_like(graph.positions).index_add(0, centres, normals)
    assert gaps.abs().max() <= tolerance * graph.face_areas.max()
    reverse = graph.reverse_index()
    assert (reverse >= 0).all()
    assert torch.equal(graph.face_areas[reverse], graph.face_areas)


@pytest.mark.parametrize("min_area", [1e-6, 0])
@pytest.mark.parametrize("name", LATTICES)
def test_perfect_lattices_are_exact(backend, name, min_area):
    rng, perfect = np.random.default_rng(0), lattice(name)
    changed = [change(perfect, rng)[0] for change in (rotate, skew, repeat)]
    graph = backend.build(concatenate([perfect, *changed]), Voronoi(min_area))
    for areas in areas_by_atom(graph):
        np.testing.assert_allclose(areas, 9 * np.array(LATTICES[name][2]), rtol=1e-12)


def test_any_crystal_matches_the_oracle(backend):
    rules = st.sampled_from([Voronoi(), Voronoi(0.5)])

    @for_all(
        backend, st.lists(crystals(), min_size=1, max_size=2), rules, st.none() | line_graphs, st.booleans()
    )
    def check(parts, rule, line_graph, is_wide):
        batch = concatenate(parts)
        dtype, index_dtype = (torch.float64, torch.int64) if is_wide else (torch.float32, torch.int32)
        graph = backend.build(batch, rule, line_graph, dtype=dtype, index_dtype=index_dtype)
        assert_matches_oracle(graph, batch, rule, line_graph)
        counts = backend.builder(rule, line_graph).count(batch)
        assert torch.equal(counts.num_edges, graph.num_edges)
        assert torch.equal(counts.num_triplets, graph.num_triplets)


def test_cells_fill_space_and_are_invariant(backend):
    @for_all(backend, crystals(), st.sampled_from([rotate, translate, reorder, skew, repeat]), seeds)
    def check(structure, change, rng):
        changed, original_atoms = change(structure, rng)
        graph = backend.build(structure + changed, Voronoi())
        assert_cells_fill_space(graph, tolerance=1e-6)
        areas = areas_by_atom(graph)
        for found, atom in zip(areas[len(structure.numbers) :], original_atoms, strict=True):
            torch.testing.assert_close(found, areas[atom], rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", LATTICES)
def test_lattices_that_are_off_by_any_amount_stay_closed(backend, name):
    rng, (positions, cell, _) = np.random.default_rng(1), arrays_of(supercell(lattice(name), (2, 1, 1)))
    noises = np.logspace(-16, -3, 4 if backend.is_slow else 200)
    batch = concatenate(
        [single(positions + noise * rng.normal(size=positions.shape), cell) for noise in noises]
    )
    assert_cells_fill_space(backend.build(batch, Voronoi(0)))


@pytest.mark.parametrize("name", ["crystals", "mofs", "slabs"])
def test_real_structures_agree_with_the_peer_pymatgen(name):
    local_env, core = (pytest.importorskip(f"pymatgen.{part}") for part in ("analysis.local_env", "core"))
    batch = real_geometry(name, 4 if name == "slabs" else 12)
    if name == "mofs":
        batch = batch[batch.num_atoms.argsort()[:2]]
    for structure in batch.replace(pbc=torch.ones_like(batch.pbc)):
        positions, cell, _ = arrays_of(structure)
        positions = positions @ np.linalg.inv(cell) % 1 @ cell
        graph = GraphBuilder(Voronoi(), device="cpu", dtype=torch.float64)(single(positions, cell))
        theirs = core.Structure(cell, ["C"] * len(positions), positions, coords_are_cartesian=True)
        peer = local_env.VoronoiNN(cutoff=graph.distances.max().item() + 3, compute_adj_neighbors=False)
        rows, expected = edge_rows(graph)[:, :5].tolist(), {}
        centres = range(0, len(positions), 1 + len(positions) // 4)
        for centre in centres:
            for face in peer.get_voronoi_polyhedra(theirs, centre).values():
                if face["area"] > 1e-6:
                    site = face["site"]
                    shift = np.rint(site.frac_coords - theirs[site.index].frac_coords).astype(int)
                    expected[(centre, site.index, *shift.tolist())] = face["area"]
        found = {
            tuple(row): area
            for row, area in zip(rows, graph.face_areas.tolist(), strict=True)
            if row[0] in centres
        }
        assert found == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("name", ["crystals", "mofs", "slabs"])
def test_real_cells_fill_space_alike_on_every_back_end(backend, name):
    batch = real_geometry(name, {"crystals": 100, "mofs": 5, "slabs": 60}[name])
    if backend.is_slow:  # one MOF, or three of the others
        batch = batch[int(batch.num_atoms.argmin())] if name == "mofs" else batch[:3]
    batch = batch.replace(pbc=torch.ones_like(batch.pbc))
    graph = backend.build(batch, Voronoi(0))
    assert_cells_fill_space(graph)
    assert_same_faces_as_on_the_cpu(graph, batch, Voronoi(0))


def assert_same_faces_as_on_the_cpu(graph, batch, rule):
    # The back end's fixture takes over every builder, so the C++ engine is called directly.
    job = GraphBuilder(rule, device="cpu", dtype=torch.float64)._job()
    fields, _ = CpuEngine("portable").run(geometry_of(batch), [], job, Stage.EXPAND)
    faces = [
        sorted(zip(edge_rows(each).tolist(), each.face_areas.tolist(), strict=True))
        for each in (graph, Graph(**fields))
    ]
    assert faces[0] == faces[1]


@pytest.mark.parametrize("vacuum", [20, 1e3, 1e6])
def test_a_slab_with_any_vacuum(backend, vacuum):
    slab = single([[0, 0, 0], [0, 0, 3], [0, 0, 6]], np.diag([3, 3, 6 + vacuum]))
    surface = [9] * 2 + [3 * (3 + vacuum) / 2] * 4
    for areas, expected in zip(
        areas_by_atom(backend.build(slab, Voronoi())), [surface, [9] * 6, surface], strict=True
    ):
        np.testing.assert_allclose(areas, expected, rtol=1e-9)


def test_a_molecule_in_a_wide_box(backend):
    water = single([[0, 0, 0], [0.76, 0.59, 0], [-0.76, 0.59, 0]], 1e4 * HEXAGONAL)
    assert_cells_fill_space(backend.build(water, Voronoi()))


def test_cells_with_many_faces(backend):
    # A GPU has room for 72 in shared memory.
    batch = (cage(90, radius=3.0) if backend.is_slow else cage(1000, radius=15.0)) + copper()
    graph = backend.build(batch, Voronoi(0), LineGraph(2.0))
    assert (graph.edge_index[0] == 0).sum() == batch.num_atoms[0] - 1
    assert_cells_fill_space(graph)
    assert_same_faces_as_on_the_cpu(graph, batch, Voronoi(0))


def test_a_cell_with_too_many_faces_is_refused():
    with pytest.raises(GraphTooLargeError, match=r"'cage'.*more than 4,000 faces"):
        GraphBuilder(Voronoi(), device="cpu")(copper() + cage(4100, radius=35.0))


def test_a_face_as_large_as_min_area_is_no_edge(backend):
    rng, prism = np.random.default_rng(0), single([0, 0, 0], np.diag([2.0, 2.0, 3.0]))
    batch = concatenate([rotate(prism, rng)[0] for _ in range(8)])
    for min_area, edges in ((3.999, 6), (4, 4), (6, 0)):
        graph = backend.build(batch, Voronoi(min_area), LineGraph())
        assert graph.num_edges.tolist() == [edges] * 8
        assert graph.face_areas.shape == (8 * edges,)


def test_a_large_crystal_is_the_same_on_every_run_and_thread_count(backend):
    if backend.is_slow and SANITIZE:
        pytest.skip("takes half a minute")
    batch = disordered(sizes=[520, 3] if backend.is_slow else [1100] + [3, 30] * 20)
    first = backend.build(batch, Voronoi(), LineGraph(1.5), threads=1)
    assert_same_faces_as_on_the_cpu(first, batch, Voronoi())
    for threads in () if backend.is_slow else (1, 3):
        assert_identical(backend.build(batch, Voronoi(), LineGraph(1.5), threads=threads), first)
    alone = backend.build(batch[-1], Voronoi(), LineGraph(1.5))
    assert torch.equal(first.face_areas[-len(alone.face_areas) :], alone.face_areas)


BROKEN = {
    "molecule": (single([[0, 0, 0], [1, 0, 0]]), r"pbc=\[False, False, False\].*three periodic axes"),
    "slab": (copper(pbc=[[True, False, True]]), r"pbc=\[True, False, True\].*cell with vacuum"),
    "same place": (single([[0, 0, 0], [1, 1, 1], [1, 1, 1]], 3 * np.eye(3)), "two atoms.*in one place"),
    "same place in the next cell": (single([[0.1, 0, 0], [3.1, 0, 0]], 3 * np.eye(3)), "in one place"),
    "in metres": (single([0, 0, 0], 3e-10 * np.eye(3)), "all lengths are in Å"),
    "not finite": (single([np.nan, 0, 0], 3 * np.eye(3)), "not finite"),
    "flat cell": (single([0, 0, 0], np.ones((3, 3))), "linearly dependent"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_refusals_name_the_structure(backend, kind):
    broken, message = BROKEN[kind]
    batch, build = lattice("bcc") + broken.replace(ids=["culprit"]), backend.builder(Voronoi(), LineGraph())
    padded = build.padded(batch, max_edges=200, max_triplets=9)
    assert_sound(padded, batch, 200, 9)
    assert_all_nan(padded)
    assert padded.face_areas.isnan().all()
    for call in (build, build.count, lambda _: padded.check()):
        with pytest.raises(StructureError, match=f"'culprit'.*{message}") as caught:
            call(batch)
        assert caught.value.index == 1


def test_the_areas_count_towards_max_bytes(backend):
    assert backend.builder(Voronoi(), max_bytes=48 * 48)(copper()).num_edges.item() == 48
    with pytest.raises(GraphTooLargeError, match="48 edges"):
        backend.builder(Voronoi(), max_bytes=48 * 48 - 1)(copper())


@pytest.mark.parametrize("min_area", [-1e-9, float("nan"), float("inf"), "1", True, None])
def test_bad_min_area(min_area):
    with pytest.raises(ValueError, match="must be a finite area in Å²"):
        Voronoi(min_area)


def test_a_padded_graph_has_the_areas(backend):
    batch, build = disordered().to(backend.device), backend.builder(Voronoi(), LineGraph(2.0), **AREA)
    graph = build(batch)
    edges, triplets = len(graph.distances), len(graph.cosines)
    padded = build.padded(batch, max_edges=edges + 2, max_triplets=triplets)
    padded.check()
    assert torch.equal(padded.face_areas[:edges], graph.face_areas)
    torch.testing.assert_close(padded.edge_features["root"][edges:], padded.distances[edges:])
    misfit = build.padded(batch, max_edges=edges, max_triplets=triplets)
    assert misfit.face_areas.isnan().all()
    with pytest.raises(GraphTooLargeError, match=f"max_edges={edges + 1}"):
        misfit.check()


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch 2.4")
def test_a_step_compiles_whole():
    build = GraphBuilder(Voronoi(), device="cpu", **AREA)

    def step(batch):
        graph = build.padded(batch, max_edges=200)
        return graph, graph.edge_features["root"].sum()

    torch.compiler.reset()
    graph, total = torch.compile(step, fullgraph=True, backend="aot_eager")(disordered())
    assert_identical(graph, step(disordered())[0])
    torch.testing.assert_close(total, graph.face_areas.sqrt().sum())


def test_a_gpu_is_waited_for_once_or_not_at_all(stand_in, each_gpu):
    build, batch = GraphBuilder(Voronoi(), LineGraph(), device=each_gpu), copper().to(each_gpu)
    assert build(batch).face_areas.device == each_gpu
    for call, waits in ((build, 1), (lambda batch: build.padded(batch, max_edges=50, max_triplets=600), 0)):
        with stand_in.record() as operations:
            call(batch)
        assert sum(operation.waits_at is not None for operation in operations) == waits


def test_a_graph_with_gradients_has_no_areas():
    build, batch = GraphBuilder(Voronoi(), LineGraph()), disordered()
    graph = build(batch)
    for name in ("positions", "cell"):
        moving = batch.replace(**{name: getattr(batch, name).clone().requires_grad_()})
        for each in (build(moving), build.padded(moving, max_edges=200, max_triplets=3000)):
            assert each.distances.requires_grad
            assert each.face_areas is None
        with torch.no_grad():
            assert torch.equal(build(moving).face_areas, graph.face_areas)
    assert graph.with_geometry(graph.positions + 0.1).face_areas is None
    assert graph.face_areas is not None

    def model(graph):
        assert graph.face_areas is None
        return torch.zeros_like(graph.cell[:, 0, 0]).index_add(
            0, graph.batch[graph.edge_index[0]], graph.distances
        )

    assert evaluate(model, graph).forces.abs().max() > 0


def test_the_areas_follow_the_graph():
    build = GraphBuilder(Voronoi(), LineGraph(), device="cpu", **AREA)
    graph = build(disordered())
    large = graph.select_edges(graph.face_areas > 2)
    assert_identical(large, GraphBuilder(Voronoi(2), LineGraph(), device="cpu")(disordered()))
    assert torch.equal(large.edge_features["root"], large.face_areas.sqrt())
    assert graph.to(torch.float64).face_areas.dtype is torch.float64
    assert torch.equal(pytree.tree_map(torch.zeros_like, graph).face_areas, 0 * graph.face_areas)
    assert torch.equal(pickle.loads(pickle.dumps(graph)).face_areas, graph.face_areas)
    half = GraphBuilder(Voronoi(), device="cpu", dtype=torch.bfloat16)
    assert torch.equal(pickle.loads(pickle.dumps(half))(disordered()).face_areas, graph.face_areas.bfloat16())


def test_given_edges_have_no_areas():
    build = GraphBuilder(Voronoi())
    graph = build(copper())
    given = build.from_edges(copper(), graph.edge_index, graph.shifts)
    assert (given.num_edges.item(), given.face_areas) == (48, None)


def test_pyg_gets_the_areas():
    pytest.importorskip("torch_geometric")
    graph = GraphBuilder(Voronoi(), device="cpu")(disordered(sizes=(5, 1)))
    assert torch.equal(graph.to_pyg()[1].face_areas, graph.face_areas[graph.num_edges[0] :])


def test_dgl_gets_the_areas():
    pytest.importorskip("dgl")
    graph = GraphBuilder(Voronoi(), LineGraph(), device="cpu")(disordered())
    assert torch.equal(graph.to_dgl().edata["face_areas"], graph.face_areas)
    assert torch.equal(graph.to_dgl_line_graph().ndata["face_areas"], graph.face_areas)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_loader_with_a_budget_and_a_transform(num_workers):
    build, data = GraphBuilder(Voronoi(), transforms=[Rotate()], device="cpu"), concatenate([copper()] * 4)
    sampler = BudgetSampler(data, build, max_edges=96)
    areas = torch.stack(
        [graph.face_areas for graph in Loader(data, build, batch_sampler=sampler, num_workers=num_workers)]
    )
    torch.testing.assert_close(areas, torch.full((2, 96), 3.615**2 / (4 * SQRT2)))


def test_a_loader_brings_the_areas_to_the_gpu(gpu):
    build = GraphBuilder(Voronoi(), device=gpu)
    [graph] = Loader(disordered(), build, batch_size=4)
    on_host = GraphBuilder(Voronoi(), device="cpu")(disordered()).pin_memory()
    assert on_host.face_areas.is_pinned()
    assert torch.equal(graph.face_areas.sort().values, on_host.to(gpu).face_areas.sort().values)


def test_a_mixed_site_has_one_cell():
    build, alloy = GraphBuilder(Voronoi()), mixed_sites()
    assert torch.equal(build(alloy).face_areas, build(single(*arrays_of(alloy))).face_areas)


def test_reducing_by_symmetry_keeps_the_areas_and_splits_by_them(backend):
    graph = backend.builder(Voronoi(), LineGraph())(lattice("bcc") + disordered())
    reduced = graph.reduce_symmetry()
    torch.testing.assert_close(reduced.face_areas[reduced.edge_class], graph.face_areas)
    assert len(reduced.edge_class[:28].unique()) == 2
    assert_identical(
        backend.builder(Voronoi(), LineGraph(), symmetry=True)(lattice("bcc") + disordered()), reduced
    )

    # Without triplets, only the areas tell the four sides at 3 Å from the top and the bottom.
    prism = single([0, 0, 0], [[3, 0, 0], [1, np.sqrt(8), 0], [0, 0, 3]])
    graph = backend.builder(Voronoi())(prism)
    reduced = graph.reduce_symmetry()
    assert sorted(reduced.edge_multiplicity.tolist()) == [2, 2, 4]
    torch.testing.assert_close(reduced.face_areas[reduced.edge_class], graph.face_areas)
