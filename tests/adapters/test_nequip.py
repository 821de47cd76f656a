import pytest
import torch
from ase.data import chemical_symbols

from lazygraph import StructureError
from lazygraph.adapters.nequip import Collate, register
from tests.adapters.inputs import assert_within, elements_of, real_frames, rows_of, varied_atoms
from tests.adapters.packages import need

pytestmark = pytest.mark.slow

CUTOFF = 4.5


@pytest.fixture(scope="module", autouse=True)
def _registered(model_packages):
    need("nequip")
    from nequip.utils.global_state import set_global_state

    set_global_state()
    register()
    register()


def names_of(frames):
    return [chemical_symbols[number] for number in reversed(elements_of(frames))]


def their_frames(frames, **options):
    from nequip.data import from_ase
    from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper

    mapper = ChemicalSpeciesToAtomTypeMapper(names_of(frames))
    return [mapper(from_ase(atoms, **options)) for atoms in frames]


def edges_of(data):
    return sorted(rows_of(data["edge_index"].T, data["edge_cell_shift"]))


def seeded_nequip(**options):
    from nequip.model import NequIPGNNModel

    return NequIPGNNModel(num_features=4, radial_mlp_width=8, **options)


def seeded_allegro(**options):
    need("allegro")
    from allegro.model import AllegroModel

    embedding = {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"}
    return AllegroModel(
        1, radial_chemical_embed=embedding, num_scalar_features=8, num_tensor_features=4, **options
    )


@pytest.mark.parametrize(
    ("make", "source"),
    [(seeded_nequip, varied_atoms), (seeded_nequip, real_frames), (seeded_allegro, varied_atoms)],
)
def test_results_are_those_of_nequips_path(make, source):
    from nequip.data.AtomicDataDict import batched_from_list
    from nequip.data.transforms import NeighborListTransform

    frames = source()
    sizes = {"r_max": CUTOFF, "num_layers": 2, "avg_num_neighbors": 10.0}
    model = make(seed=0, model_dtype="float64", type_names=names_of(frames), **sizes)
    own, hooked = NeighborListTransform(CUTOFF), NeighborListTransform(CUTOFF, backend="lazygraph")

    def bare():
        return their_frames(frames, exclude_keys=["stress"])

    expected = batched_from_list([own(frame) for frame in bare()])
    theirs = model(expected.copy())
    for data in (
        batched_from_list([hooked(frame) for frame in bare()]),
        hooked(batched_from_list(bare())),
        Collate(names_of(frames), CUTOFF)(frames),
    ):
        assert edges_of(data) == edges_of(expected)
        ours = model(data)
        for name in ("total_energy", "forces", "stress"):
            assert theirs[name].nan_to_num().abs().max() > 1e-4
            assert_within(ours[name], theirs[name], 1e-10, name)


def test_the_batch_has_nequips_fields_and_labels():
    from nequip.data import compute_neighborlist_
    from nequip.data.AtomicDataDict import batched_from_list, frame_from_batched

    frames = [atoms for atoms in varied_atoms() if atoms.pbc.all()]
    ours = Collate(names_of(frames), CUTOFF)(frames)
    theirs = compute_neighborlist_(batched_from_list(their_frames(frames)), CUTOFF)
    assert type(ours) is dict
    assert set(ours) == set(theirs)
    for name in set(ours) - {"edge_index", "edge_cell_shift"}:
        assert_within(ours[name], theirs[name], 0, name)
    assert ours["edge_cell_shift"].dtype == theirs["edge_cell_shift"].dtype
    assert edges_of(frame_from_batched(ours, 1)) == edges_of(frame_from_batched(theirs, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_back_end_keeps_nequips_contract(dtype):
    from nequip.data import compute_neighborlist_

    for frame in their_frames(varied_atoms()):
        frame |= {"pos": frame["pos"].to(dtype).requires_grad_(), "cell": frame["cell"].to(dtype)}
        ours, theirs = (
            compute_neighborlist_(frame.copy(), CUTOFF, name) for name in ("lazygraph", "matscipy")
        )
        assert all(ours[name] is values for name, values in frame.items())
        assert {name: (values.dtype, values.shape) for name, values in ours.items()} == {
            name: (values.dtype, values.shape) for name, values in theirs.items()
        }
        assert edges_of(ours) == edges_of(theirs)

    pair = compute_neighborlist_({"pos": torch.eye(3, dtype=dtype)[:2]}, CUTOFF, "lazygraph")
    assert (set(pair), pair["edge_index"].tolist()) == ({"pos", "edge_index"}, [[0, 1], [1, 0]])
    with pytest.raises(StructureError, match="vector"):
        compute_neighborlist_(pair | {"pbc": torch.ones(1, 3, dtype=torch.bool)}, CUTOFF, "lazygraph")
