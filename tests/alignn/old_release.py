"""Run by test_published.py with an older ALIGNN on its path: saves models, and what they give.

Each folder in the current one has a case.json, or a config.json and its weights, and gets a results.json.
"""

import json
import sys
from pathlib import Path

import dgl
import pydantic.v1
import torch
from jarvis.core.atoms import Atoms

release = sys.argv[1]
if release.startswith("2023"):
    sys.modules.update({"pydantic": pydantic.v1, "pydantic.typing": pydantic.v1.typing})

import alignn  # noqa: E402
from alignn.config import TrainingConfig  # noqa: E402
from alignn.graphs import Graph  # noqa: E402
from alignn.models.alignn import ALIGNN  # noqa: E402
from alignn.models.alignn_atomwise import ALIGNNAtomWise  # noqa: E402

assert release in Path(alignn.__file__).parts
crystals = [Atoms.from_poscar(path) for path in sorted(Path("../crystals").iterdir())]
for folder in Path().iterdir():
    is_new = (folder / "case.json").exists()
    config = TrainingConfig(**json.loads((folder / ("case.json" if is_new else "config.json")).read_text()))
    if is_new:  # As the trainer does it: the config is saved before the model becomes a classifier.
        (folder / "config.json").write_text(json.dumps(config.dict()))
    config.model.classification = config.classification_threshold is not None
    torch.manual_seed(0)
    model = (ALIGNN if config.model.name == "alignn" else ALIGNNAtomWise)(config.model).eval()
    if is_new:
        torch.save(model.state_dict(), folder / "best_model.pt")
    model.load_state_dict(torch.load(folder / "best_model.pt", map_location="cpu"))
    options = config.dict(include={"neighbor_strategy", "cutoff", "max_neighbors", "use_canonize"})
    results = []
    for atoms in crystals:
        inputs = Graph.atom_dgl_multigraph(atoms, **options)
        if config.model.classification and release < "2024":  # This one fails on a batch of one.
            result = model([dgl.batch([graph, graph]) for graph in inputs])["out"][0]
        else:
            result = model((*inputs, torch.tensor(atoms.lattice_mat)) if release > "2025" else inputs)
        result = result if isinstance(result, dict) else {"out": result}
        results.append({name: values.tolist() for name, values in result.items()})
    (folder / "results.json").write_text(json.dumps(results))
