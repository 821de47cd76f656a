"""Running `lazygraph train` and `lazygraph predict`, and ALIGNN's own in their place."""

import csv
import importlib
import io
import json
import os
import shutil
import subprocess
import sys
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
OUR_MODEL = {"name": "lazygraph", "alignn_layers": 1, "gcn_layers": 1, "hidden_features": 16}
FORCE_FIELD = {"name": "alignn_atomwise_pure", "stresswise_weight": 0.05, **TINY_MODEL}
DGL_FORCE_FIELD = FORCE_FIELD | {"name": "alignn_atomwise"}
SMALL_MODEL = {"alignn_layers": 1, "gcn_layers": 1, "atom_input_features": 92, "hidden_features": 8}
# To this model an atom's own image is 1 Å away, where rounding would decide the penalty.
E_FORCE_FIELD = SMALL_MODEL | {"name": "ealignn_atomwise", "use_penalty": False}
CLASSES = {
    "alignn": "ALIGNN",
    "alignn_atomwise": "ALIGNNAtomWise",
    "alignn_atomwise_pure": "ALIGNNAtomWisePure",
    "alignn_atomwise_pure_smooth": "ALIGNNAtomWisePureSmooth",
    "ealignn_atomwise": "eALIGNNAtomWise",
}
CONFIG = {
    "epochs": 3,
    "batch_size": 2,
    "keep_data_order": True,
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
    return run(*training(source, output), *flags, **options)


def train_with_alignn(source, **options):
    from alignn.train_alignn import train_for_folder

    train_for_folder(root_dir=str(source), config_name="config.json", output_dir="theirs", **options)


def train_with_both(source, model, *flags, theirs=None, **options):
    """Train from the same weights, with one batch an epoch, so that the shuffles do not matter."""
    options |= dict.fromkeys(("batch_size", "n_train", "n_val", "n_test"), 4)
    start = f"{untrained_folder(model, **options)}/best_model.pt"
    shutil.copy(start, "model/current_model.pt")
    write_config(model, **options)
    train_with_alignn(source, restart_model_path="model/current_model.pt", **theirs or {})
    train(source, "--restart_model_path", start, *flags)
    reference.assert_same_training(Path("ours"), Path("theirs"))


def predict(*arguments):
    return list(csv.DictReader(io.StringIO(run("predict", *arguments).stdout)))


def values_of(rows):
    texts = ("id", "unseen_elements")
    return np.array([[float(value) for key, value in row.items() if key not in texts] for row in rows])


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
    """`config` is ALIGNN's or ours."""
    settings = config.model.to_dict() if hasattr(config.model, "to_dict") else dict(config.model)
    module, name = importlib.import_module(f"alignn.models.{config.model.name}"), CLASSES[config.model.name]
    return getattr(module, name)(getattr(module, f"{name}Config")(**settings))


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
        result = result if isinstance(result, dict) else {"out": result}
        yield {name: values.detach().numpy() for name, values in result.items()}


def alignns_predictions(folder, crystals):
    return np.array([result["out"].reshape(-1) for result in alignns_results(folder, crystals)])


def read_json(*path):
    return json.loads(Path(*path).read_text())


def read_rows(*path):
    return list(csv.DictReader(io.StringIO(Path(*path).read_bytes().decode())))


def weights_in(*path):
    return torch.load(Path(*path), weights_only=True)


def compounds(count=4):
    """They are displaced, so they have forces. The fourth has a bond of about 0.8 Å."""
    from ase.build import bulk

    names = ("GaP", "SiC", "ZnS", "AlN", "BN", "ZnO", "AlP", "BeS", "GaN", "BP", "MgS", "InN")
    frames = [bulk(name, "zincblende", 5.2) for name in names[:count]]
    frames[1] *= (2, 1, 1)
    frames[3].positions[1] = 0.45
    for place, atoms in enumerate(frames):
        atoms.rattle(0.05, seed=place)
        atoms.info["id"] = f"crystal {place}"
    return frames


def write_compounds():
    """Twelve of ALIGNN's records, with invented labels."""
    random, records = np.random.default_rng(0), []
    for atoms in compounds(12):
        labels = {"forces": random.normal(size=(len(atoms), 3)).tolist(), "stresses": np.eye(3).tolist()}
        records.append(reference.to_record(atoms, atoms.info["id"], total_energy=random.normal(), **labels))
    Path("data").mkdir()
    Path("data/id_prop.json").write_text(json.dumps(records))
    return "data"


def start(*arguments, before="", launcher=(), **environment):
    """Run the command in a process of its own, after the code `before`."""
    Path("command.py").write_text(f"{before}\nfrom lazygraph.cli import app\napp()\n")
    command = [sys.executable, *launcher, "command.py", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)


def finish(process, status=0):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == status, output
    return output


def training(source, output="ours"):
    return "train", "--root_dir", source, "--config_name", "config.json", "--output_dir", output


def write_json(path, value):
    Path(path).write_text(json.dumps(value))


def metal_frames(count, symbols=("Cu",)):
    """Strained and rattled cells of four or eight atoms, with the labels of ASE's potential EMT."""
    from ase.build import bulk
    from ase.calculators.emt import EMT

    random, frames = np.random.default_rng(0), []
    for place in range(count):
        atoms = bulk("Cu", a=random.uniform(3.5, 3.8), cubic=True).repeat((1 + place % 2, 1, 1))
        atoms.symbols = random.choice(symbols, len(atoms))
        atoms.rattle(0.06, seed=place)
        atoms.info["id"], atoms.calc = f"frame-{place}", EMT()
        atoms.get_stress()
        results = {name: atoms.calc.results[name] for name in ("energy", "forces", "stress")}
        atoms.calc, atoms.arrays["forces"] = None, results.pop("forces")
        atoms.info |= results
        frames.append(atoms)
    return frames


def write_metal_frames(path, count):
    import ase.io

    ase.io.write(path, metal_frames(count))


def salts(count):
    """Rock salts that all differ, of which each has the id of its place."""
    from ase.build import bulk

    names = [metal + halogen for halogen in ("F", "Cl", "Br", "I") for metal in ("Li", "Na", "K")]
    frames = [bulk(names[place % 11], "rocksalt", 4.5 + 0.05 * place) for place in range(count)]
    for place, atoms in enumerate(frames):
        atoms.info["id"] = f"salt-{place}.vasp"
    return frames


def write_salts(count, **columns):
    """Write them with a table, whose `gap` is by default the length of their bond."""
    frames = salts(count)
    Path("salts").mkdir()
    for atoms in frames:
        atoms.write(Path("salts", atoms.info["id"]))
    columns = {"gap": [atoms.get_distance(0, 1) for atoms in frames]} | columns
    rows = [["id", *columns], *zip([atoms.info["id"] for atoms in frames], *columns.values(), strict=True)]
    Path("salts/id_prop.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return "salts"


def train_quickly(source, *flags, output="ours", fails=False, model=None, **options):
    """Train a tiny model of our own, by default for one epoch."""
    config = {"epochs": 1, "model": model or {"name": "lazygraph", **TINY_MODEL}} | options
    Path("config.json").write_text(json.dumps(config))
    return train(source, *flags, output=output, fails=fails)
