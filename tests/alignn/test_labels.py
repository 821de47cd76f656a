"""The targets and other labels that `Collate` attaches."""

import pytest
import torch

from lazygraph import StructureError
from tests.alignn import reference
from tests.alignn.collating import MARKS, STRATEGIES, collate, labelled_records
from tests.alignn.reference import alignn_batch, assert_same_batch, prototype_records
from tests.samples import copper

pytestmark = MARKS


@pytest.mark.parametrize("kind", ["dgl", "torch"])
def test_every_kind_of_label_equals_alignns(tmp_path, kind):
    options = {
        "target_atomwise": "charges",
        "target_grad": "forces",
        "target_stress": "stress",
        "target_additional_output": "dos",
    }
    reference.require_alignn()
    records = labelled_records()
    assert_same_batch(
        collate(backend=kind, **options)(records), alignn_batch(records, tmp_path, kind, **options)
    )


def test_classes_equal_alignns(tmp_path):
    records = [record | {"target": place % 2} for place, record in enumerate(prototype_records(4))]
    reference.require_alignn()
    ours = collate(backend="dgl", classification=True)(records)
    assert_same_batch(ours, alignn_batch(records, tmp_path, classification=True))
    assert ours[-1].dtype == torch.int64


def test_the_threshold_is_applied_after_the_factor_and_before_rounding_to_float32():
    pairs = [(copper(), target) for target in (0.04, 0.05, 0.05 + 1e-12)]
    assert collate(target_multiplication_factor=2, classification_threshold=0.1)(pairs)[-1].tolist() == [
        0,
        0,
        1,
    ]


def test_ases_labels_reach_the_trainers_names_and_units():
    stress, forces = torch.eye(3)[None] * 0.5, torch.rand(4, 3)
    structure = copper(properties={"energy": [-3.0], "stress": stress}, atom_properties={"forces": forces})
    g, *_, targets = collate(target="energy", target_grad="atomwise_grad", target_stress="stresses")(
        structure
    )
    assert targets.tolist() == [-3.0]
    torch.testing.assert_close(g.ndata["atomwise_grad"], forces)
    torch.testing.assert_close(g.ndata["stresses"], 80.1088 * torch.eye(3).expand(4, 3, 3))


@pytest.mark.filterwarnings("ignore:As in ALIGNN")
@pytest.mark.parametrize("options", STRATEGIES)
def test_no_label_replaces_the_geometry(options):
    for name in collate(**options)(copper())[0].ndata.keys() - {"atom_features"}:
        for option in ("target_atomwise", "target_grad", "target_stress", "target_additional_output"):
            with pytest.raises(ValueError, match=f"label '{name}' cannot go into g.ndata"):
                collate(**options, **{option: name})


def test_a_target_named_like_the_volume_leaves_it_alone():
    g, *_, targets = collate(target="V")(copper(properties={"V": [2.0]}))
    assert (targets.tolist(), g.ndata["V"].tolist()) == ([2.0], pytest.approx([3.615**3] * 4))


def test_several_properties_are_columns_of_the_target():
    structure = copper(properties={"gap": [1.5], "count": [3]})
    assert collate(target=["count", "gap"])(structure)[-1].tolist() == [[3.0, 1.5]]


def test_targets_are_nan_without_labels_and_a_warning_names_the_candidates():
    assert collate(classification=True)(copper())[-1].isnan().tolist() == [True]
    with pytest.warns(UserWarning, match=r"pass one of \['gap'\] as target"):
        assert collate()(copper(properties={"gap": [1.5]}))[-1].isnan().all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"forces": [[0, 0, 0]] * 9}, {"target_grad": "forces"}, r"Record odd: 'forces' has shape \(9, 3\)"),
        ({"stress": [0] * 6}, {"target_stress": "stress"}, r"Record odd: 'stress' has rows of shape \(6,\)"),
        ({"target": "high"}, {}, "Record odd: 'target' is 'high'"),
        ({"atoms": "POSCAR"}, {}, "Record 1 has no structure"),
        ({}, {"target": "gap"}, "no label 'gap'"),
        ({}, {"target_grad": "force"}, "no label 'force'"),
        ({}, {"classification_threshold": 0.5}, "apply to a single number"),
        ({"target": "na"}, {"classification": True}, "odd has the target NaN"),
    ],
)
def test_a_bad_record_is_named(change, options, message):
    first, second = labelled_records()[:2]
    with pytest.raises(ValueError, match=message):
        collate(**options)([first, second | {"jid": "odd"} | change])


def test_a_fraction_is_not_cut_down_to_a_class():
    with pytest.raises(StructureError, match=r"target 0\.7, which is no class"):
        collate(classification=True)(copper(properties={"target": [0.7]}))
