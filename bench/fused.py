"""ALIGNN's published model: its own class, the same with `fuse`, and the network of `lazygraph train`.

Run as `python -m bench.fused`, or name the parts: `cpu`, `cell` and `gpu`. The cell needs 12 GB of memory.
"""

import copy
import importlib
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from bench.common import DATA, print_table, read_data
from lazygraph import Structures
from lazygraph.alignn import Collate, fuse
from lazygraph.alignn.config import read_config
from lazygraph.alignn.model import Alignn
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.common.tf32 import tf32_products

PUBLISHED = {"alignn_layers": 4, "gcn_layers": 4, "hidden_features": 256, "atom_input_features": 92}
MODELS: dict[Any, tuple[str, str]] = {
    "torch": ("alignn_atomwise_pure", "ALIGNNAtomWisePure"),
    "dgl": ("alignn_atomwise", "ALIGNNAtomWise"),
}
# The CPU gets few crystals, to end in minutes. Training on forces takes the longest.
CPU_CRYSTALS, FORCE_CRYSTALS, GPU_CRYSTALS, CELL_ATOMS = 8, 3, 64, 1000
CPU_ROUNDS, GPU_ROUNDS = 2, 10

Work = Callable[[], object]
Run = Callable[[], Iterable[Any]]  # Gives a model's output and its forces.
Step = Callable[[nn.Module, Run], None]
Row = dict[str, str]


@cache
def read_crystals() -> Structures:
    return read_data("crystals")


def train(model: nn.Module, run: Run) -> None:
    losses = [output.abs().mean() for output in run() if output is not None and output.requires_grad]
    torch.stack(losses).sum().backward()
    model.zero_grad()


@torch.no_grad()
def predict(model: nn.Module, run: Run) -> None:
    model.eval()
    run()


def find_forces(model: nn.Module, run: Run) -> None:
    model.eval()
    run()


def alignns_model(backend: str, forces: bool) -> nn.Module:
    name, class_name = MODELS[backend]
    module = importlib.import_module(f"alignn.models.{name}")
    config = getattr(module, f"{class_name}Config")(name=name, calculate_gradient=forces, **PUBLISHED)
    torch.manual_seed(0)
    return getattr(module, class_name)(config)


def prepare(
    step: Step,
    backend: Any,
    structures: Structures,
    forces: bool,
    device: str = "cpu",
    compiled: bool = False,
) -> tuple[dict[str, Work], int]:
    """Return the step of each model, all with the same weights and graphs, and the number of triplets."""
    plain = alignns_model(backend, forces).to(device)
    models: dict[str, Any] = {"ALIGNN": plain, "With `fuse`": fuse(copy.deepcopy(plain))}
    if compiled:
        models["With `torch.compile`"] = torch.compile(copy.deepcopy(plain))
    collate = Collate(backend=backend, device=device, target=next(iter(structures.properties), None))

    def work(model: Any) -> Work:
        batch = collate(structures)[:-1]
        return lambda: step(model, lambda: map(model(batch).get, ["out", "grad"]))

    config = read_config({"model": {"name": MODELS[backend][0], "calculate_gradient": forces, **PUBLISHED}})
    ours, graph = Alignn(config).to(device), NetworkGraphs(config, torch.device(device))(structures)
    ours.load_state_dict(plain.state_dict())
    works = {name: work(model) for name, model in models.items()}
    works["Our network"] = lambda: step(ours, lambda: map(ours(graph, forces).get, ["out", "forces"]))
    return works, len(collate(structures)[1].edata["h"])


def peak_cpu_bytes(work: Work) -> int:
    """Return the most that torch has allocated at once, besides the weights and the batch."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns() if hasattr(event, "start_ns") else event.start_us())
    return max(accumulate(event.nbytes() for event in events))


def peak_gpu_bytes(work: Work) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def gpu_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def best_seconds(works: Collection[Work], rounds: int, clock: Callable[[], float]) -> list[float]:
    """The works take turns, so that a busy machine slows them alike."""

    def seconds(work: Work) -> float:
        start = clock()
        work()
        return clock() - start

    return [
        min(times) for times in zip(*([seconds(work) for work in works] for _ in range(rounds)), strict=True)
    ]


def row(what: str, models: Iterable[str], figures: list[float]) -> Row:
    """Give each model's figure, and how many times better it is than the first."""
    cells = [f"{figure:,.1f} ({figures[0] / figure:.2f})" for figure in figures[1:]]
    return {"Measure": what} | dict(zip(models, [f"{figures[0]:,.1f}", *cells], strict=True))


def report_cpu(backend: str) -> None:
    crystals, rows = read_crystals(), []
    for what, step, count, forces in [
        ("Training step", train, CPU_CRYSTALS, False),
        ("Prediction", predict, CPU_CRYSTALS, False),
        ("Training on forces", train, FORCE_CRYSTALS, True),
    ]:
        works, triplets = prepare(step, backend, crystals[:count], forces)
        peaks = [peak_cpu_bytes(work) / 1e3 / triplets for work in works.values()]
        times = [
            1e6 * best / triplets for best in best_seconds(works.values(), CPU_ROUNDS, time.process_time)
        ]
        rows += [
            row(f"{what}, {count} crystals: peak memory, kB", works, peaks),
            row("Time, µs", works, times),
        ]
    print_table(f"`{MODELS[backend][0]}` on one CPU thread, for each triplet:", rows)


def large_cell() -> Structures:
    """A displaced supercell of the first real compound that fills `CELL_ATOMS` as a cube of cells."""
    crystals = read_crystals()
    candidates = crystals[crystals.num_atoms == CELL_ATOMS // 5**3][:20].to_ase()
    cell = next(atoms for atoms in candidates if len(set(atoms.numbers)) > 1).repeat(5)
    cell.rattle(0.05, seed=0)
    return Structures.from_objects([cell])


def report_cell(backend: str) -> None:
    works, triplets = prepare(find_forces, backend, large_cell(), True)
    peaks = [peak_cpu_bytes(work) / 1e9 for work in works.values()]
    rows = [row(f"Forces, {triplets:,} triplets: peak memory, GB", works, peaks)]
    print_table(f"`{MODELS[backend][0]}` on one cell of {CELL_ATOMS:,} atoms:", rows)


def report_gpu(device: str = "cuda") -> None:
    """As in `lazygraph train`, only the training of a property model multiplies in TF32."""
    for what, step, count, forces, uses_tf32 in [
        ("Training step", train, GPU_CRYSTALS, False, True),
        ("Prediction", predict, GPU_CRYSTALS, False, False),
        ("Training on forces", train, GPU_CRYSTALS // 2, True, False),
    ]:
        # A compiled model has no second derivatives.
        works, _ = prepare(step, "torch", read_crystals()[:count], forces, device, compiled=not forces)
        with tf32_products(uses_tf32):
            best_seconds(works.values(), 2, gpu_clock)  # compiles
            times = [1e3 * best for best in best_seconds(works.values(), GPU_ROUNDS, gpu_clock)]
            peaks = [peak_gpu_bytes(work) / 1e9 for work in works.values()]
        products = "TF32" if uses_tf32 else "float32"
        title = f"{what}, {count} crystals, {products}, on {torch.cuda.get_device_name()}:"
        print_table(title, [row("Peak memory, GB", works, peaks), row("Time, ms", works, times)])


def main() -> None:
    parts = sys.argv[1:] or ["cpu", "cell", "gpu"]
    if not set(parts) <= {"cpu", "cell", "gpu"}:
        sys.exit(f"The parts are cpu, cell and gpu, but these were named: {' '.join(parts)}")
    if not find_spec("alignn") or not DATA.exists():
        print("Not measured: it needs ALIGNN (`pip install alignn`) and the data (set LAZYGRAPH_SHARED).")
        return
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    if "cpu" in parts:
        for backend in MODELS if find_spec("dgl") else ["torch"]:
            report_cpu(backend)
    if "cell" in parts:
        report_cell("torch")
    if "gpu" in parts and torch.cuda.is_available():
        report_gpu()
    elif "gpu" in parts:
        print("The part gpu is not measured: torch sees no GPU.")


if __name__ == "__main__":
    main()
