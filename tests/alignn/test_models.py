"""The same weights give the same results on ALIGNN's batches and on ours."""

import importlib

import pytest
import torch

from lazygraph.alignn import Collate
from tests.alignn import reference
from tests.alignn.reference import TINY_MODEL, alignn_batch

pytestmark = reference.QUIET

MODELS = {
    "alignn": ("ALIGNN", "dgl"),
    "alignn_atomwise": ("ALIGNNAtomWise", "dgl"),
    "alignn_atomwise_pure": ("ALIGNNAtomWisePure", "torch"),
    "ealignn_atomwise": ("eALIGNNAtomWise", "dgl"),
}


def outputs_on_both(name, records, folder, model_options, **options):
    reference.require_alignn()
    class_name, kind = MODELS[name]
    module = importlib.import_module(f"alignn.models.{name}")
    torch.manual_seed(0)
    config = getattr(module, f"{class_name}Config")(name=name, **TINY_MODEL, **model_options)
    model = getattr(module, class_name)(config).eval()
    batches = (
        Collate(backend=kind, device="cpu", tie_tolerance=0, **options)(records),
        alignn_batch(records, folder, kind, **options),
    )
    return [model(batch[:-1]) for batch in batches]


@pytest.mark.parametrize("sample", ["prototypes", "alignn_sample", "crystals"])
@pytest.mark.parametrize("name", ["alignn", "alignn_atomwise", "alignn_atomwise_pure"])
@pytest.mark.slow
def test_predictions(tmp_path, name, sample):
    records = {
        "prototypes": reference.prototype_records,
        "alignn_sample": lambda: reference.sample_records()[::3],
        "crystals": lambda: reference.real_records("crystals", 16, 60),
    }[sample]()
    model_options = {} if name == "alignn" else {"calculate_gradient": False}
    outputs = outputs_on_both(name, records, tmp_path, model_options, cutoff=5.0)
    ours, theirs = outputs if name == "alignn" else (output["out"] for output in outputs)
    assert theirs.std() > 1e-2
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("alignn_atomwise", {"neighbor_strategy": "k-nearest"}),
        ("alignn_atomwise", {"neighbor_strategy": "radius_graph"}),
        ("ealignn_atomwise", {"neighbor_strategy": "radius_graph"}),
        ("alignn_atomwise_pure", {"neighbor_strategy": "radius_graph"}),
        (
            "alignn_atomwise_pure",
            {"neighbor_strategy": "pure_torch", "max_neighbors": None, "three_body_cutoff": 3},
        ),
    ],
)
def test_energies_forces_and_stresses(tmp_path, name, options):
    records = reference.force_records()[::12]
    ours, theirs = outputs_on_both(name, records, tmp_path, {"stresswise_weight": 1.0}, cutoff=4.0, **options)
    for key in ("out", "grad", "stresses"):
        scale = float(theirs[key].detach().abs().max())
        assert scale > 1e-4
        torch.testing.assert_close(ours[key], theirs[key], atol=1e-3 * scale, rtol=0)
    torch.testing.assert_close(ours["out"], theirs["out"], atol=1e-4, rtol=0)
