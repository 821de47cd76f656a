"""What one training step of the published model asks of a GPU, counted on the stand-in device.

Run as `python -m bench.operations`. It needs a CPU build of torch, Triton and a C++ compiler, and no GPU.
"""

import tests.emulation.stand_in as stand_in  # isort: skip, as it must load before torch does

from collections.abc import Callable
from importlib.util import find_spec
from unittest import mock

import torch

from bench.common import DATA, print_table
from bench.networks import alignns_model, our_config, read_crystals
from lazygraph import Structures
from lazygraph.alignn import Collate, fuse
from lazygraph.alignn.conv import backends, triton_backend
from lazygraph.alignn.model import Alignn
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.alignn.train.loss import Objective
from lazygraph.labels import TARGET

DEVICE = torch.device("cuda", 0)
# These have 288,000 triplets, about the mean for 64 crystals. The first 64 have a fifth fewer.
CRYSTALS = slice(64, 128)
# With forces and stress or without, and with AMP or without.
STEPS = {"Property": (False, False), "Property, AMP": (False, True), "Forces and stress": (True, False)}


def our_loss(structures: Structures, forces: bool, symmetry: bool = False) -> Callable[[], torch.Tensor]:
    """Return the network and the loss of `lazygraph train`, on a batch that is already on the device."""
    config = our_config("dgl", forces, gradwise_weight=float(forces), stresswise_weight=float(forces))
    graph = NetworkGraphs(config, torch.device("cpu"), symmetry=symmetry)(structures).to(DEVICE)
    # The labels' values change no count.
    graph.properties[TARGET] = torch.zeros(len(structures), device=DEVICE)
    graph.properties["stress"] = torch.zeros(len(structures), 3, 3, device=DEVICE)
    graph.atom_properties["forces"] = torch.zeros(len(graph.numbers), 3, device=DEVICE)
    objective = Objective(Alignn(config), config).to(DEVICE)
    return lambda: objective(graph)[0]


def alignns_loss(structures: Structures, is_fused: bool) -> Callable[[], torch.Tensor]:
    model = alignns_model().to(DEVICE)
    model = fuse(model, symmetry=False) if is_fused else model
    collate = Collate(backend="torch", device="cpu", target="formation_energy_per_atom")
    batch = [part.to(DEVICE) for part in collate(structures)[:-1]]
    return lambda: model(batch)["out"].abs().mean()


def count(loss: Callable[[], torch.Tensor], amp: bool = False) -> dict[str, float]:
    """Count a forward and a backward pass. The kernels' self-check is no part of a step."""
    with (
        mock.patch.object(backends, "checked_backend", return_value=triton_backend.TRITON),
        stand_in.record(skip_arithmetic=True) as operations,
    ):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16, enabled=amp):
            value = loss()
        value.backward()
    return {
        "Operations": len(operations),
        "Waits": sum(operation.waits_at is not None for operation in operations),
        "GB moved": round(sum(operation.bytes for operation in operations) / 1e9, 1),
        "Peak GB": round((torch.cuda.max_memory_allocated() - before) / 1e9, 1),
    }


def main() -> None:
    if not DATA.exists():
        print("Not measured: it needs the data (set LAZYGRAPH_SHARED).")
        return
    crystals, counts = read_crystals()[CRYSTALS], {}
    if find_spec("alignn"):
        counts["`alignn_atomwise_pure`", "Property"] = count(alignns_loss(crystals, is_fused=False))
        counts["The same, with `fuse`", "Property"] = count(alignns_loss(crystals, is_fused=True))
    for step, (forces, amp) in STEPS.items():
        counts["`lazygraph train`", step] = count(our_loss(crystals, forces), amp)
    reduced = our_loss(crystals, forces=False, symmetry=True)
    counts["`lazygraph train`", "Property, reduced by symmetry"] = count(reduced)
    rows = [
        {"Model": model, "Step": step} | {name: f"{value:,}" for name, value in found.items()}
        for (model, step), found in counts.items()
    ]
    print_table(f"One training step of the published model on {len(crystals)} crystals:", rows)


if __name__ == "__main__":
    main()
