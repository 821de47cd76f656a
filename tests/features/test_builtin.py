"""Each built-in feature against a source that shares no code with it."""

import math

import numpy as np
import pytest
import torch
from scipy import interpolate, signal, special, stats

from lazygraph import GraphBuilder, LazygraphError, LineGraph, Radius, StructureError, Structures
from lazygraph.features import (
    BesselBasis,
    CosineEnvelope,
    ElementTable,
    FourierBasis,
    GaussianBasis,
    LegendreBasis,
    PolynomialEnvelope,
    SphericalHarmonics,
    angles,
    coordination_numbers,
    unit_vectors,
)
from lazygraph.structures.elements import SYMBOLS
from tests.samples import copper, mixed_batch, single

DISTANCES = torch.linspace(0, 6, 61, dtype=torch.float64)
COSINES = torch.linspace(-1, 1, 41, dtype=torch.float64)
EDGE_FEATURES = {
    "gaussian": GaussianBasis(0, 3, 20),
    "bessel": BesselBasis(3.0, 7),
    "cosine": CosineEnvelope(3.0),
    "polynomial": PolynomialEnvelope(3.0),
    "harmonics": SphericalHarmonics(3),
    "unit": unit_vectors,
}
TRIPLET_FEATURES = {"legendre": LegendreBasis(5), "fourier": FourierBasis(4, sines=True), "angle": angles}
ATOM_FEATURES = {"cgcnn": ElementTable.cgcnn(), "coordination": coordination_numbers}


def assert_equal(actual, expected, tolerance=1e-12):
    torch.testing.assert_close(actual, torch.as_tensor(expected), rtol=0, atol=tolerance)


def all_features(structures, **options):
    graph = GraphBuilder(
        Radius(3.0),
        LineGraph(),
        atom_features=ATOM_FEATURES,
        edge_features=EDGE_FEATURES,
        triplet_features=TRIPLET_FEATURES,
        **options,
    )(structures)
    return graph.atom_features | graph.edge_features | graph.triplet_features


def rows_of(table, numbers):
    atoms = Structures(
        numbers, np.zeros((len(numbers), 3)), np.zeros((1, 3, 3)), [[False] * 3], [0, len(numbers)], ["odd"]
    )
    build = GraphBuilder(Radius(1.0), atom_features={"z": table}, dtype=torch.float64, device="cpu")
    return build(atoms).atom_features["z"]


def test_gaussians():
    for basis, width in ((GaussianBasis(1, 5, 9), 0.5), (GaussianBasis(1, 5, 9, width=0.3), 0.3)):
        density = stats.norm.pdf(DISTANCES[:, None], np.linspace(1, 5, 9), width / math.sqrt(2))
        assert_equal(basis(DISTANCES), density * width * math.sqrt(math.pi))


def test_gaussians_end_in_zeros_and_not_in_subnormal_numbers():
    values = GaussianBasis(0, 6, 80)(DISTANCES.float())
    assert values[values != 0].min() > 1e-18
    assert (values == 0).float().mean() > 0.8


def test_bessels_are_spherical_bessel_functions_and_orthonormal():
    wavenumbers = np.arange(1, 9) * math.pi / 6
    expected = (
        math.sqrt(2 / 6) * wavenumbers * special.spherical_jn(0, DISTANCES.numpy()[:, None] * wavenumbers)
    )
    values = BesselBasis(6.0, 8)(DISTANCES)
    assert_equal(values, expected)
    weighted = values * DISTANCES[:, None]
    assert_equal(0.1 * weighted.T @ weighted, np.eye(8))


def test_cosine_envelope_is_half_a_hann_window():
    assert_equal(CosineEnvelope(5.0)(DISTANCES), np.pad(signal.windows.hann(101)[50:], (0, 10)))


@pytest.mark.parametrize("power", [1, 2, 6, 9])
def test_polynomial_envelope_is_fixed_by_its_ends(power):
    ends = interpolate.BPoly.from_derivatives([0, 5], [[1] + [0] * (power - 1), [0, 0, 0]])
    assert_equal(PolynomialEnvelope(5.0, power)(DISTANCES), ends(DISTANCES.clamp_max(5)))


@pytest.mark.parametrize("degree", [0, 1, 12])
def test_legendre_and_fourier(degree):
    orders, cosines = np.arange(degree + 1), COSINES.numpy()[:, None]
    assert_equal(LegendreBasis(degree)(COSINES), special.eval_legendre(orders, cosines))
    waves = np.exp(1j * orders * np.arccos(cosines))
    for learnable in (False, True):
        assert_equal(FourierBasis(degree, learnable=learnable)(COSINES), waves.real)
        basis = FourierBasis(degree, sines=True, learnable=learnable)
        assert_equal(basis(COSINES), np.hstack([waves.real, waves.imag[:, 1:]]))
        assert basis.size == 2 * degree + 1


@pytest.mark.parametrize(
    ("frequencies", "ends"),
    [([1.0, 2.0, 5.0], [-1.0, 1.0]), ([0.3, 1.7, 4.5], [1.0])],
    ids=["whole", "learned"],
)
def test_learnable_waves_have_two_derivatives_at_straight_angles_where_they_are_smooth(frequencies, ends):
    """cos(f acos x) is the hypergeometric function F(-f, f; 1/2; (1 - x) / 2)."""
    basis = FourierBasis(3, learnable=True).double()
    basis.load_state_dict({"frequencies": torch.tensor(frequencies, dtype=torch.float64)})
    x = torch.tensor([*ends, *np.nextafter(ends, 0), 0.4], dtype=torch.float64, requires_grad=True)
    for column, f in enumerate(frequencies, 1):
        derivative = basis(x)[:, column]
        for order in (1, 2):
            (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
            factor = (
                special.poch(-f, order) * special.poch(f, order) / special.poch(0.5, order) / (-2) ** order
            )
            series = special.hyp2f1(order - f, order + f, order + 0.5, (1 - x.detach().numpy()) / 2)
            assert_equal(derivative, factor * series if factor else 0 * x, 1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
def test_learnable_waves_give_the_force_constant_of_rock_salt(dtype, tolerance):
    sites = np.indices((2, 2, 2)).reshape(3, -1).T
    salt, basis = single(2.82 * sites, 5.64 * np.eye(3)), FourierBasis(4, learnable=True)
    build = GraphBuilder(Radius(3.0), LineGraph(exclude=None), dtype=torch.float64, device="cpu")
    graph, direction = build(salt), torch.eye(8, 3, dtype=torch.float64)

    def energy(step, dtype=torch.float64):
        return basis(graph.with_geometry(graph.positions + step * direction).cosines.to(dtype)).sum()

    step = torch.zeros((), dtype=torch.float64)
    constant = torch.autograd.functional.hessian(lambda step: energy(step, dtype), step)
    differences = (energy(1e-3) - 2 * energy(0) + energy(-1e-3)) / 1e-6
    assert constant.item() == pytest.approx(differences.item(), rel=tolerance)


@pytest.mark.parametrize("normalization", ["integral", "component", "norm"])
def test_harmonics_are_e3nns(normalization):
    o3 = pytest.importorskip("e3nn.o3")
    vectors = torch.tensor(
        np.vstack([np.random.default_rng(0).normal(size=(30, 3)), np.eye(4, 3), -np.eye(3)])
    )
    for degree in (0, 1, 11):
        expected = o3.spherical_harmonics(list(range(degree + 1)), vectors, True, normalization)
        assert_equal(SphericalHarmonics(degree, normalization=normalization)(vectors), expected, 1e-11)


def test_angles_directions_and_coordination_are_ases():
    neighbor_list = pytest.importorskip("ase.neighborlist").neighbor_list
    get_angles = pytest.importorskip("ase.geometry").get_angles
    structure = mixed_batch(3, sizes=(6,))
    graph = GraphBuilder(Radius(3.0), LineGraph(), dtype=torch.float64, device="cpu")(structure)
    first, second = graph.vectors[graph.triplet_index].numpy()
    assert_equal(angles(graph), np.radians(get_angles(-first, second)), 1e-7)
    centres, distances, vectors = neighbor_list("idD", structure.to_ase()[0], 3.0)
    assert_equal(coordination_numbers(graph), np.bincount(centres).astype(float))
    smooth = np.bincount(centres, np.cos(np.pi * distances / 6) ** 2)
    assert_equal(coordination_numbers(graph, CosineEnvelope(3.0)), smooth)
    assert_equal(unit_vectors(graph).sort(0).values, np.sort(vectors / distances[:, None], 0))


def test_a_perfect_crystal_has_exact_angles_in_float32():
    found = all_features(copper(), dtype=torch.float32)["angle"].rad2deg().round(decimals=3).unique()
    assert found.tolist() == [60, 90, 120, 180]


def test_cgcnn_is_jarviss():
    attributes_of = pytest.importorskip("jarvis.core.specie").get_node_attributes
    expected = np.array([attributes_of(symbol, "cgcnn") for symbol in SYMBOLS[1:101]], dtype=float)
    assert_equal(rows_of(ElementTable.cgcnn(), range(1, 101)), expected)


def test_chosen_properties():
    pytest.importorskip("pymatgen.core")
    masses = pytest.importorskip("ase.data").atomic_masses
    table = ElementTable.from_properties("atomic_mass", "X", "group")
    assert_equal(rows_of(table, [26, 8]), np.array([[masses[26], 1.83, 8], [masses[8], 3.44, 16]]), 1e-3)
    with pytest.raises(StructureError, match="odd has an atom of He"):
        rows_of(table, [8, 2])
    with pytest.raises(ValueError, match="no number 'charm'"):
        ElementTable.from_properties("charm")


def test_tables_keep_the_order_given():
    assert rows_of(ElementTable.one_hot(["O", 1]), [1, 8, 1]).tolist() == [[0, 1], [1, 0], [0, 1]]
    assert rows_of(ElementTable.one_hot(), [1, 118]).argmax(1).tolist() == [0, 117]
    assert rows_of(ElementTable({"O": -2, "H": 0.1}), [1, 8]).tolist() == [[0.1], [-2]]


@pytest.mark.parametrize(
    ("number", "name"), [(101, "Md"), (0, "X"), (-20, "number -20"), (126, "number 126")]
)
def test_a_missing_element_names_the_structure(number, name):
    with pytest.raises(StructureError, match=f"odd has an atom of {name},"):
        rows_of(ElementTable.cgcnn(), [6, number])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_lower_precision_is_only_the_rounding_of_the_result(dtype):
    batch = mixed_batch(1, sizes=(5, 0, 4))
    exact = all_features(batch, dtype=torch.float64)
    for name, values in all_features(batch, dtype=dtype).items():
        assert values.dtype == dtype
        torch.testing.assert_close(values.double(), exact[name], rtol=torch.finfo(dtype).eps, atol=2e-5)


def test_without_edges_features_keep_their_columns():
    lonely, full = all_features(single([[0, 0, 0]])), all_features(copper())
    for name, values in lonely.items():
        assert values.shape == (int(name in ATOM_FEATURES), *full[name].shape[1:])
    assert lonely["coordination"].tolist() == [0]


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: GaussianBasis(-1, 1, 5, **options),
        lambda **options: BesselBasis(1.0, 5, **options),
        lambda **options: FourierBasis(2, sines=True, **options),
    ],
)
def test_learnable_bases_start_as_the_fixed_ones_and_learn(make):
    basis, values = make(learnable=True), torch.linspace(0.1, 0.9, 6).reshape(2, 3)
    assert not list(make().parameters())
    assert basis(values).shape == (2, 3, 5)
    torch.testing.assert_close(basis(values), make()(values))
    parameters = dict(basis.double().named_parameters())

    def expand(values, *tensors):
        return torch.func.functional_call(basis, dict(zip(parameters, tensors, strict=True)), values)

    inputs = values.double().requires_grad_(), *parameters.values()
    assert parameters
    assert torch.autograd.gradcheck(expand, inputs)
    assert torch.autograd.gradgradcheck(expand, inputs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GaussianBasis(3, 1, 4),
        lambda: GaussianBasis(0, 1, 0),
        lambda: GaussianBasis(0, 1, 4, width=0),
        lambda: GaussianBasis(0, 1, 4, field="vectors"),
        lambda: BesselBasis(math.nan, 4),
        lambda: CosineEnvelope(-1),
        lambda: PolynomialEnvelope(3.0, 0),
        lambda: LegendreBasis(-1),
        lambda: SphericalHarmonics(2, normalization="unit"),
        lambda: ElementTable({"H": [1], "C": [1, 2]}),
        lambda: ElementTable.one_hot(["H", 1]),
        lambda: ElementTable.one_hot([200]),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(ValueError, match="but must"):
        make()


def test_angles_need_a_line_graph():
    with pytest.raises(LazygraphError, match="LineGraph"):
        LegendreBasis(2)(GraphBuilder(Radius(3.0))(copper()))


@pytest.mark.filterwarnings("ignore:lazygraph builds edges on the CPU")
def test_a_table_checks_elements_on_the_host_until_they_are_edited():
    """The device "meta" has no values, so any read from it is an error."""
    table = ElementTable.one_hot(["C"])
    build = GraphBuilder(Radius(3.0), atom_features={"element": table}, device="meta")
    graph = build(copper())
    assert graph.atom_features["element"].shape == table(graph).shape == (4, 1)
    graph.numbers.add_(1)
    with pytest.raises(NotImplementedError, match="meta"):
        table(graph)
