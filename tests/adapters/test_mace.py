import copy
import pickle

import numpy as np
import pytest
import torch

from lazygraph import Loader, StructureError, Structures
from lazygraph.adapters import mace
from lazygraph.adapters.mace import Collate, attach
from tests.adapters.inputs import assert_within, elements_of, real_frames, rows_of, varied_atoms
from tests.adapters.packages import need

pytestmark = pytest.mark.slow

CUTOFF = 4.5
HEADS = ["pbe", "scan", "Default"]
ELEMENTS = elements_of(varied_atoms())
OF_EDGES = {"edge_index", "shifts", "unit_shifts"}


@pytest.fixture(scope="module", autouse=True)
def _float64(model_packages):
    need("mace")
    torch.set_default_dtype(torch.float64)


def seeded_model(elements):
    from e3nn import o3
    from mace import modules

    torch.manual_seed(0)
    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    return modules.ScaleShiftMACE(
        r_max=CUTOFF,
        num_bessel=6,
        num_polynomial_cutoff=5,
        max_ell=2,
        interaction_cls=block,
        interaction_cls_first=block,
        num_interactions=2,
        num_elements=len(elements),
        hidden_irreps=o3.Irreps("4x0e + 4x1o"),
        MLP_irreps=o3.Irreps("4x0e"),
        atomic_energies=torch.randn(len(HEADS), len(elements)).numpy(),
        avg_num_neighbors=10.0,
        atomic_numbers=elements,
        correlation=2,
        gate=torch.nn.functional.silu,
        heads=HEADS,
        atomic_inter_scale=[1.0, 2.0, 3.0],
        atomic_inter_shift=[0.0, 0.1, 0.2],
    )


@pytest.fixture(scope="module")
def model():
    return seeded_model(ELEMENTS)


def as_for_mace(frames):
    """With labels under MACE's names, and heads. Some lack labels, and some have weights."""
    for index, atoms in enumerate(frames):
        results, atoms.calc = atoms.calc.results, None
        if index % 3 < 2:
            atoms.info["head"] = HEADS[index % 3]
        if index != 1:
            atoms.info["REF_energy"] = results["energy"]
        if index != 2:
            atoms.arrays["REF_forces"] = results["forces"]
        if "stress" in results:
            atoms.info["REF_stress"] = results["stress"]
    frames[0].info |= {"config_weight": 3.0, "config_forces_weight": 0.5, "REF_virials": np.arange(6.0)}
    frames[3].info |= {"config_type": "rare", "config_weight": 2.0, "dipole": np.ones(3), "total_spin": 3}
    frames[4].info |= {"total_charge": -1, "elec_temp": 300.0, "config_energy_weight": 7.0}
    frames[4].arrays["REF_charges"] = np.arange(len(frames[4])) / 10
    frames[5].arrays |= {"REF_magmom": frames[5].positions / 2, "REF_magforces": frames[5].positions / 3}
    frames[5].info |= {"polarizability": np.arange(9.0), "config_polarizability_weight": 0.25}
    return frames


def their_batch(frames, elements):
    from mace import data, tools

    keys, table = data.KeySpecification.from_defaults(), tools.AtomicNumberTable(elements)
    configs = [
        data.config_from_atoms(each, keys, {"rare": 5.0}, each.info.get("head", "Default")) for each in frames
    ]
    graphs = [data.AtomicData.from_config(config, table, CUTOFF, HEADS) for config in configs]
    return next(iter(tools.torch_geometric.dataloader.DataLoader(graphs, batch_size=len(graphs))))


def our_collate(model):
    names = {kind: f"REF_{kind}" for kind in ("energy", "forces", "stress")}
    return Collate(
        model.atomic_numbers, model.r_max, heads=model.heads, config_type_weights={"rare": 5.0}, **names
    )


def assert_same_fields(ours, theirs):
    assert set(ours.keys) == set(theirs.keys)
    for name in set(ours.keys) - OF_EDGES:
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-12, atol=1e-12, msg=name)
    edges = [rows_of(batch.edge_index.T, batch.unit_shifts) for batch in (ours, theirs)]
    assert sorted(edges[0]) == sorted(edges[1])
    first, second = (sorted(range(len(rows)), key=rows.__getitem__) for rows in edges)
    assert_within(ours.shifts[first], theirs.shifts[second], 1e-12)


def test_the_batch_and_its_parts_are_maces(model):
    frames = as_for_mace(varied_atoms())
    ours, theirs = our_collate(model)(frames), their_batch(frames, ELEMENTS)
    assert type(ours) is type(theirs)
    assert_same_fields(ours, theirs)
    joined = type(ours).from_data_list(ours.to_data_list()[::-1])
    assert_same_fields(joined, their_batch(frames[::-1], ELEMENTS))


@pytest.mark.parametrize("source", [varied_atoms, real_frames])
def test_results_and_losses_are_those_of_maces_path(source, model):
    from mace.modules import UniversalLoss, WeightedEnergyForcesStressLoss

    frames = as_for_mace(source()[:12:2] if source is real_frames else source())
    model = seeded_model(elements_of(frames)) if source is real_frames else model
    batches = our_collate(model)(frames), their_batch(frames, elements_of(frames))
    for options in ({"compute_stress": True}, {}):  # Only without the stress does it read `shifts`.
        ours, theirs = (model(batch.to_dict(), **options) for batch in batches)
        for name in ("energy", "forces", "stress")[: 2 + len(options)]:
            assert theirs[name].abs().max() > 1e-4
            assert_within(ours[name], theirs[name], 1e-10, name)
        for loss in [WeightedEnergyForcesStressLoss(), UniversalLoss()] if options else []:
            torch.testing.assert_close(loss(batches[0], ours), loss(batches[1], theirs), rtol=1e-12, atol=0)


def test_maces_evaluation_takes_a_loader(model):
    from mace.modules import WeightedEnergyForcesStressLoss
    from mace.tools import evaluate

    frames = as_for_mace(varied_atoms())
    loader = Loader(Structures.from_objects(frames), our_collate(model), batch_size=len(frames))
    outputs = {"forces": True, "virials": False, "stress": True}
    ours, theirs = (
        evaluate(model, WeightedEnergyForcesStressLoss(), batches, outputs, torch.device("cpu"))[1]
        for batches in (loader, [their_batch(frames, ELEMENTS)])
    )
    for name in ("loss", "mae_e", "rmse_f", "mae_stress"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-10)


def test_the_calculator_gives_the_same_results(model, monkeypatch):
    from mace.calculators import MACECalculator

    theirs, ours = (MACECalculator(models=copy.deepcopy(model), head="scan") for _ in range(2))
    assert attach(ours) is ours
    for atoms in varied_atoms():
        theirs.calculate(atoms)
        with monkeypatch.context() as patch:
            patch.delattr("mace.data.atomic_data.get_neighborhood")
            ours.calculate(atoms)
        for name in ("energy", "forces", "stress", "node_energy"):
            np.testing.assert_allclose(ours.results[name], theirs.results[name], rtol=0, atol=1e-10)

    atoms.info |= {"spin": 3, "charge": -1, "external_field": [0.0, 0.1, 0.2]}
    atoms.arrays["Qs"] = np.arange(3.0)
    batches = ours._atoms_to_batch(atoms), theirs._atoms_to_batch(atoms)
    for name in ("total_spin", "total_charge", "external_field", "charges"):
        assert_within(batches[0][name], batches[1][name], 0, name)
    atoms.numbers[0] = 79
    with pytest.raises(StructureError, match="HAuO has Au"):
        ours.calculate(atoms)


def test_a_calculator_that_pads_is_refused(model):
    from mace.calculators import MACECalculator

    with pytest.raises(ValueError, match="pads its graphs"):
        attach(MACECalculator(models=copy.deepcopy(model), pad_num_edges=100))
    with pytest.raises(TypeError, match="must be a MACECalculator"):
        attach(model)


def test_no_structure_goes_to_a_wrong_head_in_silence():
    structures = Structures.from_objects(varied_atoms()[:3]).replace(tags={"head": ["scan", "pbe", ""]})
    assert Collate(ELEMENTS, CUTOFF, heads=HEADS)(structures).head.tolist() == [1, 0, 2]
    collate = pickle.loads(pickle.dumps(Collate(ELEMENTS, CUTOFF, heads=HEADS, head="scan")))
    assert collate(structures).head.tolist() == [1, 1, 1]
    with pytest.raises(StructureError, match='made-up-2 has no tag "head"') as caught:
        Collate(ELEMENTS, CUTOFF, heads=HEADS[:2])(structures)
    assert caught.value.index == 2
    with pytest.raises(StructureError, match="made-up-0 has the head 'scan'"):
        Collate(ELEMENTS, CUTOFF, heads=["pbe"])(structures)
    with pytest.warns(UserWarning, match="all go to the first"):
        Collate(ELEMENTS, CUTOFF)(structures)
    with pytest.raises(ValueError, match="head is 'hse'"):
        Collate(ELEMENTS, CUTOFF, heads=HEADS, head="hse")


def test_one_missing_force_takes_the_weight_of_its_structure():
    structures = Structures.from_objects(varied_atoms()[:3])
    structures.atom_properties["forces"][4, 1] = torch.nan
    batch = Collate(ELEMENTS, CUTOFF, dtype=torch.float32)(structures)
    assert batch.forces_weight.tolist() == [1, 0, 1]
    assert batch.forces.isfinite().all()
    assert {values.dtype for _, values in batch if values.is_floating_point()} == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torch_gives_the_shifts_that_the_native_code_does(monkeypatch, dtype):
    collate = Collate(ELEMENTS, CUTOFF, dtype=dtype, device="cpu")
    native = collate(varied_atoms())
    monkeypatch.setattr(mace, "_shifts_natively", mace._shifts)
    by_torch = collate(varied_atoms())
    assert native.shifts.abs().max() > 1
    for name in ("shifts", "unit_shifts"):
        torch.testing.assert_close(native[name], by_torch[name])


def test_maces_own_names_are_read_by_default():
    frames = Structures.from_objects(varied_atoms()[:3])
    labels = {"energy": torch.arange(3.0), "stress": torch.rand(3, 6)}
    forces = torch.rand(len(frames.numbers), 3)
    usual = frames.replace(properties=labels, atom_properties={"forces": forces})
    marked = frames.replace(
        properties={f"REF_{name}": values for name, values in labels.items()},
        atom_properties={"REF_forces": forces},
    )
    found, expected = map(Collate(ELEMENTS, CUTOFF), (marked, usual))
    for name in ("energy", "forces", "stress"):
        assert torch.equal(found[name], expected[name])
        assert found[f"{name}_weight"].tolist() == [1, 1, 1]
