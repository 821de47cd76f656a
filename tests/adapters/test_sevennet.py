import pytest
import torch

from lazygraph import StructureError, Structures
from lazygraph.adapters.sevennet import Collate
from tests.adapters.inputs import assert_within, real_frames, varied_atoms
from tests.adapters.packages import need

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _installed(model_packages):
    need("sevenn")


def their_batch(frames, cutoff, modals=None):
    from sevenn.train.dataload import graph_build
    from torch_geometric.data import Batch

    graphs = graph_build(frames, cutoff, transfer_info=False, y_from_calc=True, allow_unlabeled=True)
    for graph, modal in zip(graphs, modals or (), strict=False):
        graph["data_modality"] = modal
    return Batch.from_data_list(graphs)


def test_the_batch_has_sevennets_fields_and_labels():
    from torch_geometric.data import Batch

    frames = varied_atoms()
    frames[1].calc = None
    ours, theirs = Collate(5.0)(frames), their_batch(frames, 5.0)
    assert type(ours) is type(theirs)
    assert set(theirs.keys()) - set(ours.keys()) <= {"data_info"}
    for batch in (ours, Batch.from_data_list(ours.to_data_list())):
        for name in set(ours.keys()) - {"edge_index", "edge_vec"}:
            assert_within(batch[name], theirs[name], 0, name)
        assert sorted(batch.edge_index.T.tolist()) == sorted(theirs.edge_index.T.tolist())
    assert ours.stress[0].isfinite().all()
    assert ours.stress[1].isnan().all()


@pytest.mark.parametrize(
    ("weights", "source"), [("7net-0", varied_atoms), ("7net-mf-0", varied_atoms), ("7net-0", real_frames)]
)
def test_results_and_losses_are_those_of_sevennets_path(weights, source):
    from sevenn.train.loss import ForceLoss, PerAtomEnergyLoss, StressLoss
    from sevenn.util import load_checkpoint

    frames = sorted(source(), key=len)[:2] if source is real_frames else source()
    model = load_checkpoint(weights).build_model().requires_grad_(False).eval()
    model.set_is_batch_data(True)
    structures, modals = Structures.from_objects(frames), None
    if model.modal_map:
        modals = [list(model.modal_map)[index % 2] for index in range(len(frames))]
        structures = structures.replace(tags={"data_modality": modals})
    ours = model(Collate(model.cutoff, atomic_numbers=model.type_map)(structures))
    theirs = model(their_batch(frames, model.cutoff, modals))
    # The model is float32, and adds its edges in the order given. Without a box, the stress is 1,000 virials.
    scales = {
        "inferred_total_energy": 1 / theirs.num_atoms,
        "inferred_force": 1,
        "inferred_stress": (theirs.cell_volume.clamp(max=100) / 100).unsqueeze(1),
    }
    for name, scale in scales.items():
        torch.testing.assert_close(ours[name] * scale, theirs[name] * scale, rtol=1e-5, atol=1e-4)
    for kind in (PerAtomEnergyLoss, ForceLoss, StressLoss):
        loss = kind(criterion=torch.nn.MSELoss())
        assert loss.get_loss(ours).item() == pytest.approx(loss.get_loss(theirs).item(), rel=1e-3)


def test_every_structure_needs_a_modality_if_one_has_it():
    structures = Structures.from_objects(varied_atoms()[:2]).replace(tags={"data_modality": ["PBE", ""]})
    assert Collate(5.0, modal="R2SCAN")(structures).data_modality == ["R2SCAN"] * 2
    with pytest.raises(StructureError, match="made-up-1 has no tag 'data_modality'") as caught:
        Collate(5.0)(structures)
    assert caught.value.index == 1
