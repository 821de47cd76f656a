from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from lazygraph import GraphBuilder, LineGraph, Nearest, Radius, StructureError, Structures
from lazygraph.features import (
    BesselBasis,
    CosineEnvelope,
    FourierBasis,
    GaussianBasis,
    LegendreBasis,
    PolynomialEnvelope,
    SphericalHarmonics,
    angles,
    coordination_numbers,
    unit_vectors,
)
from tests.samples import copper, mixed_batch, real_geometry, single


def smooth_features():
    return {
        "atom_features": {"coordination": partial(coordination_numbers, envelope=CosineEnvelope(9.0))},
        "edge_features": {
            "gaussian": GaussianBasis(0, 4, 3),
            "bessel": BesselBasis(9.0, 2),
            "envelope": PolynomialEnvelope(9.0),
            "harmonics": SphericalHarmonics(2),
            "unit": unit_vectors,
        },
        "triplet_features": {"legendre": LegendreBasis(3), "fourier": FourierBasis(3)},
    }


def outputs_of(graph):
    features = graph.atom_features | graph.edge_features | graph.triplet_features
    return torch.cat(
        [each.flatten() for each in (graph.vectors, graph.distances, graph.cosines, *features.values())]
    )


def tracked(*tensors):
    return tuple(tensor.clone().requires_grad_() for tensor in tensors)


def assert_twice_differentiable(function, inputs):
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, nondet_tol=1e-10)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, nondet_tol=1e-10)


def test_builder_is_twice_differentiable(backend):
    batch = mixed_batch(5, sizes=(2, 2))
    build = backend.builder(Nearest(2), LineGraph(), dtype=torch.float64, **smooth_features())

    def outputs(positions, cell):
        return outputs_of(build(batch.replace(positions=positions, cell=cell)))

    inputs = tracked(batch.positions, batch.cell)
    torch.testing.assert_close(outputs(*inputs), outputs_of(build(batch)), rtol=0, atol=1e-13)
    assert_twice_differentiable(outputs, inputs)


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
def test_with_geometry_is_twice_differentiable(backend, index_dtype):
    options = smooth_features() | {"dtype": torch.float64, "index_dtype": index_dtype}
    graph = backend.builder(Nearest(2), LineGraph(), **options)(mixed_batch(5, sizes=(2, 0, 3)))
    torch.testing.assert_close(outputs_of(graph.with_geometry()), outputs_of(graph), rtol=0, atol=1e-13)
    inputs = tracked(graph.positions, graph.cell, torch.full_like(graph.cell, 0.01))
    assert_twice_differentiable(lambda *inputs: outputs_of(graph.with_geometry(*inputs)), inputs)
    assert not graph.vectors.requires_grad


def test_with_geometry_gives_the_graph_of_the_moved_structure():
    batch = mixed_batch(1, sizes=(4, 3))
    build = GraphBuilder(Nearest(3), LineGraph(), dtype=torch.float64, device="cpu", **smooth_features())
    positions, strain = batch.positions + 1e-5 * batch.positions.sin(), 1e-6 * torch.arange(9.0).view(3, 3)
    deformation = torch.eye(3) + strain.double()
    expected = build(batch.replace(positions=positions @ deformation, cell=batch.cell @ deformation))
    moved = build(batch).with_geometry(positions, strain=strain)
    for read in (outputs_of, attrgetter("positions"), attrgetter("cell")):
        torch.testing.assert_close(read(moved), read(expected), rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_angles_are_twice_differentiable_and_finite_when_straight(backend, dtype):
    features = {"angle": angles, "sines": FourierBasis(2, sines=True)}
    build = backend.builder(Radius(0.5), LineGraph(exclude=None), dtype=dtype, triplet_features=features)
    chain_and_loner = single([[0.1 * n, 0.2 * n, 0.3 * n] for n in (0, 1, 2, 9)]) + single([[0, 0, 0]])
    (positions,) = tracked(chain_and_loner.positions)
    for graph in (
        build(chain_and_loner.replace(positions=positions)),
        build(chain_and_loner).with_geometry(positions),
    ):
        (forces,) = torch.autograd.grad(outputs_of(graph).sum(), positions, create_graph=True)
        (curvature,) = torch.autograd.grad(forces.square().sum(), positions)
        assert forces.abs().max() < 10
        assert curvature.abs().max() < 1000
        assert not forces[3:].any()
    if dtype is torch.float64:
        bent = tracked(positions.detach() + 0.05 * torch.eye(5, 3))
        assert_twice_differentiable(lambda x: outputs_of(graph.with_geometry(x)), bent)


def test_straight_angle_keeps_its_curvature(backend):
    chain = single([[0.1 * n, 0.2 * n, 0.3 * n] for n in range(3)])
    build = backend.builder(Radius(0.5), LineGraph(), dtype=torch.float64)
    graph = build(chain)
    for rebuild in (lambda x: build(chain.replace(positions=x)), graph.with_geometry):
        hessian = torch.autograd.functional.hessian(lambda x, f=rebuild: f(x).cosines.sum(), chain.positions)
        # Moving the middle atom sideways by s bends each of two cosines to -1 + 2 s^2 / d^2.
        sideways = torch.tensor([2.0, -1.0, 0.0], dtype=torch.float64) / 5**0.5
        torch.testing.assert_close(float(sideways @ hessian[1, :, 1] @ sideways), 8 / 0.14)


@pytest.mark.filterwarnings("ignore:The envelope")
def test_a_batch_without_edges_has_zero_gradients(backend):
    atom, build = (
        single([[0, 0, 0]], 9 * np.eye(3)),
        backend.builder(Radius(1.0), LineGraph(), **smooth_features()),
    )
    inputs = tracked(atom.positions, atom.cell)
    for graph in (
        build(atom.replace(positions=inputs[0], cell=inputs[1])),
        build(atom).with_geometry(*inputs),
    ):
        assert not any(each.any() for each in torch.autograd.grad(outputs_of(graph).sum(), inputs))


def test_a_graphs_own_tensors_lead_to_its_distances():
    pair = single([[0, 0, 0], [0, 2, 0]])
    graph = GraphBuilder(Radius(3.0))(pair.replace(positions=tracked(pair.positions)[0]))
    on_atoms, on_edges = torch.autograd.grad(graph.distances.sum(), [graph.positions, graph.vectors])
    assert on_atoms.tolist() == [[0, -2, 0], [0, 2, 0]]
    assert on_edges.tolist() == [[0, 1, 0], [0, -1, 0]]
    with torch.no_grad():
        assert not GraphBuilder(Radius(3.0))(pair.replace(positions=graph.positions)).vectors.requires_grad


def test_with_geometry_suits_autocast_and_torch_func():
    graph = GraphBuilder(Nearest(3), LineGraph(), device="cpu", **smooth_features())(
        mixed_batch(1, sizes=(3,))
    )
    strain = torch.full((3, 3), 0.01)

    def total(strain):
        return outputs_of(graph.with_geometry(strain=strain)).sum()

    expected = total(strain)
    with torch.autocast("cpu"):
        assert total(strain).equal(expected)
    torch.testing.assert_close(
        torch.func.jacfwd(total)(strain), torch.func.grad(total)(strain), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"positions": torch.zeros(3, 3)}, r"positions .* shape \(4, 3\)"),
        ({"positions": np.zeros((4, 3))}, "positions is a ndarray"),
        ({"cell": torch.eye(3)}, r"cell .* shape \(1, 3, 3\)"),
        ({"strain": torch.zeros(6)}, r"strain .* or \(3, 3\)"),
        ({"positions": torch.zeros(4, 3, dtype=torch.bfloat16)}, "too coarse"),
    ],
)
def test_with_geometry_refuses(arguments, message):
    with pytest.raises(StructureError, match=message):
        GraphBuilder(Radius(3.0))(copper()).with_geometry(**arguments)


def assert_pair_potential_is_ases(structures, build, sigma):
    """ASE shifts Lennard-Jones to zero at the cutoff, which changes neither forces nor stresses."""
    lennard_jones = pytest.importorskip("ase.calculators.lj").LennardJones
    positions, strain = tracked(structures.positions, torch.zeros_like(structures.cell))
    deformation = torch.eye(3) + strain
    for_atoms = deformation.repeat_interleave(structures.num_atoms, dim=0)
    strained = structures.replace(
        positions=(positions[:, None] @ for_atoms)[:, 0], cell=structures.cell @ deformation
    )
    forces, virials = [], []
    for atoms in structures.to_ase():
        # ASE gives a stress only with three cell vectors, and those of open axes do not matter.
        atoms.cell = atoms.cell.complete()
        atoms.calc = lennard_jones(sigma=sigma, epsilon=1.0, rc=build.neighbors.cutoff)
        forces.append(atoms.get_forces())
        virials.append(atoms.get_stress(voigt=False) * atoms.get_volume())
    for graph in (build(strained), build(structures).with_geometry(positions, strain=strain)):
        sixth = (sigma / graph.distances) ** 6
        slopes = torch.autograd.grad(2 * (sixth**2 - sixth).sum(), [positions, strain])
        np.testing.assert_allclose(-slopes[0], np.vstack(forces), rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(slopes[1], virials, rtol=1e-9, atol=1e-9)


def test_forces_and_stresses_are_ases(backend):
    make = pytest.importorskip("ase.build")
    frames = [
        make.bulk("NaCl", "rocksalt", 5.0),
        make.fcc111("Cu", (1, 2, 2), vacuum=4),
        make.molecule("CH3OH"),
    ]
    for atoms in frames:
        atoms.rattle(0.1)
    build = backend.builder(Radius(3.7), dtype=torch.float64)
    assert_pair_potential_is_ases(Structures.from_objects(frames), build, sigma=1.2)


@pytest.mark.parametrize("name", ["crystals", "slabs", "molecules"])
def test_forces_and_stresses_of_real_structures_are_ases(name):
    build = GraphBuilder(Radius(5.0), dtype=torch.float64)
    assert_pair_potential_is_ases(real_geometry(name, 8), build, sigma=1.2)


def test_graph_keeps_the_tangents_of_its_structures(backend):
    structure = single([[0, 0, 0], [0, 0, 1]])
    with forward_ad.dual_level():
        moving = forward_ad.make_dual(structure.positions, 3 * structure.positions)
        graph = backend.build(structure.replace(positions=moving), Radius(2.0)).with_geometry()
        assert forward_ad.unpack_dual(graph.distances).tangent.tolist() == [3, 3]
