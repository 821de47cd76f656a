"""Our settings, beside ALIGNN's own."""

import json

import pytest

from lazygraph.alignn.config import read_config, read_run
from tests.alignn import reference

pytestmark = reference.QUIET

NAMES = [
    "alignn",
    "alignn_atomwise",
    "alignn_atomwise_pure",
    "alignn_atomwise_pure_smooth",
    "ealignn_atomwise",
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "given", [{}, {"epochs": "7", "cutoff": 4, "use_amp": "true", "n_val": 3.0, "dataset": "user_data"}]
)
def test_keys_defaults_and_conversions_are_alignns(name, given):
    schema = pytest.importorskip("alignn.config").TrainingConfig
    # ALIGNN's default is "mse", although its trainer always takes "l1".
    given = given | {"model": {"name": name}, "output_dir": ".", "criterion": "l1"}
    # Its defaults for these two lose structures, and test on the end of a sorted table.
    given |= {"train_ratio": None, "keep_data_order": False}
    ours, theirs = read_config(given), schema(**given)
    written = json.loads(json.dumps(ours.to_dict()))
    assert written["model"] == theirs.model.model_dump()
    assert schema(**written) == theirs
    assert read_config(theirs).to_dict() == theirs.model_dump()
    assert read_config(written) == ours


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cutof": 4}, r"'cutof' is no setting of ALIGNN \(did you mean 'cutoff'\?\)"),
        ({"model": {"name": "alignn", "use_penalty": False}}, "'use_penalty' is no setting of alignn"),
        ({"model": {"name": "cgcnn"}}, "name is 'cgcnn', but must be one of lazygraph, "),
        ({"model": []}, "name is None"),
        ({"batch_size": 0}, "batch_size is 0, but must be a whole number from 1 up"),
        ({"epochs": 2.5}, "epochs is 2.5"),
        ({"epochs": None}, "epochs is None"),
        ({"cutoff": "far"}, "cutoff is 'far', but must be a finite number"),
        ({"cutoff": [1]}, "must be a finite number"),
        ({"use_amp": 2}, "must be true or false"),
        ({"filename": 3}, "must be text"),
        ({"optimizer": "adam"}, "must be one of adamw, sgd"),
    ],
)
def test_a_faulty_key_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        read_config(given)


@pytest.mark.parametrize("text", ["[]", "{", "[" * 100_000])
def test_a_faulty_file_is_named(tmp_path, text):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(ValueError, match=r"mine\.json is not a config of ALIGNN"):
        read_config(tmp_path / "mine.json")


def test_beside_weights_only_the_keys_of_a_prediction_must_be_right(tmp_path):
    faults = {"device": "cuda:0", "scheduler": "step", "epochs": -1, "dataset": "mine", "cutoff": 7}
    (tmp_path / "config.json").write_text(json.dumps(faults))
    assert read_run(tmp_path)[0].cutoff == 7
    for fault in ({"cutoff": None}, {"model": {"name": "alignn", "dropout": 0.1}}):
        (tmp_path / "config.json").write_text(json.dumps(fault))
        with pytest.raises(ValueError, match=r"cutoff|dropout"):
            read_run(tmp_path)


def test_a_key_that_a_saved_config_lacks_acts_as_before_it_existed():
    saved = read_config({"model": {"name": "alignn_atomwise_pure"}} | {"neighbor_strategy": "pure_torch"})
    assert saved.uses_zbl
    older = saved.to_dict()
    del older["model"]["use_zbl"]
    assert not read_config(older).uses_zbl
    assert read_config(older).model.use_penalty
