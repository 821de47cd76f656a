"""Running `lazygraph train` and `lazygraph predict`, and ALIGNN's own in their place."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.alignn import reference
from tests.alignn.reference import TINY_MODEL, prototype_records

MARKS = [
    pytest.mark.usefixtures("in_a_folder_of_its_own"),
    reference.QUIET,
    pytest.mark.filterwarnings("ignore:::spglib", "ignore:::pymatgen", "ignore:::torch"),
]
PROPERTY_MODEL = {
    "name": "alignn_atomwise",
    "calculate_gradient": False,
    "gradwise_weight": 0.0,
    "energy_mult_natoms": False,
    **TINY_MODEL,
}
FORCE_FIELD = {"name": "alignn_atomwise_pure", "stresswise_weight": 0.05, **TINY_MODEL}
CONFIG = {
    "epochs": 3,
    "batch_size": 2,
    "n_train": 8,
    "n_val": 2,
    "n_test": 2,
    "num_workers": 0,
    "cutoff": 4.0,
}


def run(*arguments, fails=False):
    from typer.testing import CliRunner

    from lazygraph.cli import app

    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == int(fails), result.output
    return result


def write_config(model=PROPERTY_MODEL, **options):
    Path("config.json").write_text(json.dumps(CONFIG | {"model": model} | options))


def train(source, *flags, output="ours", **options):
    paths = "--root_dir", source, "--config_name", "config.json", "--output_dir", output
    return run("train", *paths, *flags, **options)


def train_with_alignn(source, **options):
    from alignn.train_alignn import train_for_folder

    train_for_folder(root_dir=str(source), config_name="config.json", output_dir="theirs", **options)


def predict(*arguments):
    return list(csv.DictReader(io.StringIO(run("predict", *arguments).stdout)))


def values_of(rows):
    return np.array([[float(value) for key, value in row.items() if key != "id"] for row in rows])


def write_folder(folder, format, labels=lambda record: [record["target"]]):
    """Twelve crystals, every third in a doubled cell."""
    from jarvis.core.atoms import Atoms

    folder = Path(folder)
    folder.mkdir()
    rows = []
    for place, record in enumerate(prototype_records(12)):
        atoms = Atoms.from_dict(record["atoms"]).ase_converter().repeat((1 + (place % 3 == 0), 1, 1))
        rows.append([f"crystal-{place}.{format}", *labels(record)])
        if format == "cif":
            pytest.importorskip("pymatgen.io.ase").AseAtomsAdaptor.get_structure(atoms).to(
                folder / rows[-1][0]
            )
        else:
            atoms.write(folder / rows[-1][0], format="vasp", direct=True)
    (folder / "id_prop.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return folder


def read_with_jarvis(folder, rows, format):
    from jarvis.core.atoms import Atoms

    return [getattr(Atoms, f"from_{format}")(str(Path(folder, row["id"]))) for row in rows]


def alignns_model(config):
    from alignn.models.alignn import ALIGNN
    from alignn.models.alignn_atomwise import ALIGNNAtomWise
    from alignn.models.alignn_atomwise_pure import ALIGNNAtomWisePure
    from alignn.models.alignn_atomwise_pure_smooth import ALIGNNAtomWisePureSmooth
    from alignn.models.ealignn_atomwise import eALIGNNAtomWise

    kinds = {
        "alignn": ALIGNN,
        "alignn_atomwise": ALIGNNAtomWise,
        "alignn_atomwise_pure": ALIGNNAtomWisePure,
        "alignn_atomwise_pure_smooth": ALIGNNAtomWisePureSmooth,
        "ealignn_atomwise": eALIGNNAtomWise,
    }
    return kinds[config.model.name](config.model)


def untrained_folder(model=PROPERTY_MODEL, **options):
    from alignn.config import TrainingConfig

    config = TrainingConfig(**CONFIG | options, model=model)
    Path("model").mkdir()
    Path("model/config.json").write_text(config.model_dump_json())
    torch.manual_seed(0)
    torch.save(alignns_model(config).state_dict(), "model/best_model.pt")
    return "model"


def alignns_results(folder, crystals):
    """One at a time, with nothing but ALIGNN. `crystals` are JARVIS's."""
    from alignn.config import TrainingConfig
    from alignn.graphs import Graph

    config = TrainingConfig(**json.loads(Path(folder, "config.json").read_text()))
    config.model.classification = config.classification_threshold is not None
    model = alignns_model(config).eval()
    model.load_state_dict(torch.load(Path(folder, "best_model.pt"), weights_only=True))
    options = config.model_dump(include={"neighbor_strategy", "cutoff", "max_neighbors", "three_body_cutoff"})
    for atoms in crystals:
        graphs = Graph.atom_dgl_multigraph(atoms, **options)
        result = model([*graphs, torch.tensor(atoms.lattice_mat).float()])
        yield {name: values.detach().numpy() for name, values in result.items()}


def alignns_predictions(folder, crystals):
    return np.array([result["out"].reshape(-1) for result in alignns_results(folder, crystals)])
