"""What the benchmarks of the network share: the published model, its steps, and how to measure them."""

import importlib
import os
import sys
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from bench.common import DATA, read_data
from lazygraph import Structures
from lazygraph.alignn.config import Config, read_config
from lazygraph.benchmark.measure import Work

PUBLISHED = {"alignn_layers": 4, "gcn_layers": 4, "hidden_features": 256, "atom_input_features": 92}
# For each back end of `Collate`, the name of ALIGNN's model and of its class.
MODELS: dict[Any, tuple[str, str]] = {
    "torch": ("alignn_atomwise_pure", "ALIGNNAtomWisePure"),
    "dgl": ("alignn_atomwise", "ALIGNNAtomWise"),
}

# It takes a model, and then the model's arguments.
Step = Callable[..., None]


@cache
def read_crystals() -> Structures:
    return read_data("crystals")


def alignns_model(backend: str = "torch", forces: bool = False) -> nn.Module:
    name, class_name = MODELS[backend]
    module = importlib.import_module(f"alignn.models.{name}")
    config = getattr(module, f"{class_name}Config")(name=name, calculate_gradient=forces, **PUBLISHED)
    torch.manual_seed(0)
    return getattr(module, class_name)(config)


def our_config(backend: str = "torch", forces: bool = False, **settings: float) -> Config:
    """Return the config with which our network is `alignns_model`."""
    model = {"name": MODELS[backend][0], "calculate_gradient": forces, **PUBLISHED, **settings}
    return read_config({"model": model})


def train(model: nn.Module, *arguments: object) -> None:
    """Compute the gradients of a loss on the output and on any forces, which ALIGNN calls "grad"."""
    outputs = model.train()(*arguments)
    learned = [outputs[name] for name in ("out", "forces", "grad") if name in outputs]
    torch.stack([output.abs().mean() for output in learned if output.requires_grad]).sum().backward()
    model.zero_grad()


@torch.no_grad()
def predict(model: nn.Module, *arguments: object) -> None:
    model.eval()(*arguments)


def peak_cpu_bytes(work: Work) -> int:
    """Return the most that torch has allocated at once, besides the weights and the batch."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns() if hasattr(event, "start_ns") else event.start_us())
    return max(accumulate(event.nbytes() for event in events))


def run_parts(parts: Mapping[str, Work], need_alignn: Collection[str]) -> None:
    """Run the parts that the command line names, or else all, on one thread."""
    names = sys.argv[1:] or list(parts)
    if not set(names) <= parts.keys():
        sys.exit(f"The parts are {', '.join(parts)}, but these were named: {' '.join(names)}")
    lacks_alignn = any(name in need_alignn for name in names) and not find_spec("alignn")
    if lacks_alignn or not DATA.exists():
        print("Not measured: it needs ALIGNN (`pip install alignn`) and the data (set LAZYGRAPH_SHARED).")
        return
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    for name in names:
        parts[name]()
