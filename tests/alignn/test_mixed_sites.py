"""ALIGNN's features of mixed sites."""

from pathlib import Path

import numpy as np
import pytest
import torch

from lazygraph import StructureError
from lazygraph.alignn import get_train_val_loaders
from lazygraph.alignn.config import read_config
from lazygraph.alignn.reading import Reading
from lazygraph.alignn.train.data import LabelKeys, read_training_data
from lazygraph.structures import concatenate
from tests.alignn.collating import MARKS, STRATEGIES, collate
from tests.alignn.commands import predict, train, values_of, write_config
from tests.io.inputs import cif, write
from tests.samples import copper, mixed_sites

pytestmark = MARKS


def weighted(features="cgcnn"):
    from jarvis.core.specie import get_node_attributes

    rows = torch.tensor([get_node_attributes(symbol, features) for symbol in ("C", "O", "Mg", "Fe", "Li")])
    carbon, oxygen, magnesium, iron, lithium = rows.float()
    return torch.stack([*[carbon] * 4, oxygen, 0.7 * magnesium + 0.3 * iron, 0.4 * lithium])


@pytest.mark.filterwarnings("ignore:As in ALIGNN")
@pytest.mark.parametrize("options", [*STRATEGIES, {"atom_features": "atomic_number"}], ids=str)
def test_a_site_has_the_weighted_sum_of_its_features(options):
    g, ordered = (collate(**options)(each)[0] for each in (copper() + mixed_sites(), copper()))
    torch.testing.assert_close(g.ndata["atom_features"], weighted(options.get("atom_features", "cgcnn")))
    assert g.ndata.keys() == ordered.ndata.keys()


def test_the_loaders_keep_them(tmp_path):
    structures = concatenate([copper(), mixed_sites()] * 3).replace(properties={"target": range(6)})
    sizes = {"n_train": 2, "n_val": 2, "n_test": 2, "batch_size": 2, "keep_data_order": True}
    _, validation, *_ = get_train_val_loaders(
        dataset_array=structures,
        target="target",
        use_pure_torch=True,
        output_dir=tmp_path,
        device="cpu",
        **sizes,
    )
    [(g, *_)] = validation
    torch.testing.assert_close(g.ndata["atom_features"], weighted())


def test_the_repulsion_of_nuclei_gets_no_made_up_charge():
    structures = mixed_sites().replace(atom_properties={"forces": torch.zeros(3, 3)})
    charges = collate(neighbor_strategy="pure_torch")(structures)[0].ndata["Z"]
    assert (charges[0], charges[1:].isnan().all()) == (8, True)
    with pytest.raises(StructureError, match=r"Structure alloy: site 1 is 70% Mg .* pure_torch force field"):
        collate(neighbor_strategy="pure_torch", target_grad="forces")(structures)


def test_an_unknown_minor_element_is_refused():
    structures = mixed_sites()
    structures.atom_properties["occupant_1"][1, 0] = 110
    with pytest.raises(StructureError, match="Structure alloy has an atom of number 110"):
        collate()(structures)


@pytest.mark.filterwarnings("ignore:Using a target size")  # ALIGNN's trainer, on its test batches of one
@pytest.mark.usefixtures("in_a_folder_of_its_own")
def test_the_commands_train_on_the_shares_and_predict_from_them():
    """The crystals differ only in how much nickel stands in for copper."""
    shares = [index / 40 for index in range(1, 13)]
    files = {f"{x}.cif": cif([f"A Cu 0 0 0 {1 - x}", f"B Ni 0 0 0 {x}"], 2.6) for x in shares}
    write(Path("data"), files | {"id_prop.csv": "".join(f"{x}.cif,{x}\n" for x in shares)})
    write_config(epochs=1)
    train("data", "--disorder", "mix")
    assert len(np.unique(values_of(predict("ours", "data", "--disorder", "mix")))) == len(shares)
    structures, *_ = read_training_data(
        "data", read_config("config.json"), Reading("lazygraph"), LabelKeys(), disorder="mix"
    )
    assert structures.atom_properties["occupant_1"].tolist() == [[28, x] for x in shares]
