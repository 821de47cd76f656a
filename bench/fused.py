"""ALIGNN's published model with and without `fuse`, each figure beside its target.

Run as `python -m bench.fused`, or name the parts: `cpu`, `cell` and `gpu`. The cell needs 12 GB of memory.
"""

import copy
import importlib
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from bench.markdown_table import print_table
from bench.real_data import DATA, read_data
from lazygraph import Structures
from lazygraph.alignn import Collate, fuse

PUBLISHED = {"alignn_layers": 4, "gcn_layers": 4, "hidden_features": 256, "atom_input_features": 92}
MODELS: dict[Any, tuple[str, str]] = {
    "torch": ("alignn_atomwise_pure", "ALIGNNAtomWisePure"),
    "dgl": ("alignn_atomwise", "ALIGNNAtomWise"),
}
# The CPU gets few crystals, to end in minutes. Training on forces takes the longest.
CPU_CRYSTALS, FORCE_CRYSTALS, GPU_CRYSTALS, CELL_ATOMS = 8, 3, 64, 1000
CPU_ROUNDS, GPU_ROUNDS = 2, 10

Work = Callable[[], object]
Row = dict[str, str]


@cache
def read_crystals() -> Structures:
    return read_data("crystals")


def train(model: nn.Module, batch: Any) -> None:
    outputs = model(batch)
    loss = outputs["out"].abs().mean()
    (loss + outputs["grad"].abs().mean() if outputs["grad"].requires_grad else loss).backward()
    model.zero_grad()


@torch.no_grad()
def predict(model: nn.Module, batch: Any) -> None:
    model.eval()(batch)


def find_forces(model: nn.Module, batch: Any) -> None:
    model.eval()(batch)


def prepare(
    step: Callable[[Any, Any], None],
    backend: Any,
    structures: Structures,
    forces: bool,
    device: str = "cpu",
    compiled: bool = False,
) -> tuple[list[Work], int]:
    """Return the step of the plain, the fused and perhaps a compiled model, and the number of triplets."""
    name, class_name = MODELS[backend]
    module = importlib.import_module(f"alignn.models.{name}")
    config = getattr(module, f"{class_name}Config")(name=name, calculate_gradient=forces, **PUBLISHED)
    torch.manual_seed(0)
    plain = getattr(module, class_name)(config).to(device)
    models = [plain, fuse(copy.deepcopy(plain))]
    if compiled:
        models.append(torch.compile(copy.deepcopy(plain)))
    collate = Collate(backend=backend, device=device, target=next(iter(structures.properties), None))

    def work(model: Any) -> Work:
        batch = collate(structures)[:-1]
        return lambda: step(model, batch)

    return [work(model) for model in models], len(collate(structures)[1].edata["h"])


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


def best_seconds(works: list[Work], rounds: int, clock: Callable[[], float]) -> list[float]:
    """The works take turns, so that a busy machine slows them alike."""

    def seconds(work: Work) -> float:
        start = clock()
        work()
        return clock() - start

    return [
        min(times) for times in zip(*([seconds(work) for work in works] for _ in range(rounds)), strict=True)
    ]


def row(what: str, plain: float, fused: float, unit: str, target: float | None) -> Row:
    verdict = "" if target is None else f"{target:.2g}" + ("" if plain / fused >= target else ", missed")
    figures = {
        "Plain": f"{plain:,.1f} {unit}",
        "Fused": f"{fused:,.1f} {unit}",
        "Gain": f"{plain / fused:.2f}",
    }
    return {"Measure": what} | figures | {"Target": verdict}


def report_cpu(backend: str) -> None:
    crystals, rows = read_crystals(), []
    for what, step, count, forces, memory_target, time_target in [
        ("Training step", train, CPU_CRYSTALS, False, 3, 1.1),
        ("Prediction", predict, CPU_CRYSTALS, False, 3, 1.3),
        ("Training on forces", train, FORCE_CRYSTALS, True, 1 / 1.1, 1 / 1.1),
    ]:
        works, triplets = prepare(step, backend, crystals[:count], forces)
        plain, fused = (peak_cpu_bytes(work) / 1e3 / triplets for work in works)
        rows.append(row(f"{what}, {triplets:,} triplets: peak memory", plain, fused, "kB", memory_target))
        plain, fused = (1e6 * best / triplets for best in best_seconds(works, CPU_ROUNDS, time.process_time))
        rows.append(row(f"{what}: time", plain, fused, "µs", time_target))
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
    plain, fused = (peak_cpu_bytes(work) / 1e9 for work in works)
    rows = [row(f"Forces, {triplets:,} triplets: peak memory", plain, fused, "GB", 2.5)]
    print_table(f"`{MODELS[backend][0]}` on one cell of {CELL_ATOMS:,} atoms:", rows)


def report_gpu(device: str = "cuda") -> None:
    torch.set_float32_matmul_precision("high")
    crystals, rows = read_crystals(), []
    for what, count, forces, memory_target, time_target in [
        ("Training step", GPU_CRYSTALS, False, 3, 2),
        ("Training on forces", GPU_CRYSTALS // 2, True, 1 / 1.1, 1 / 1.1),
    ]:
        # A compiled model has no second derivatives.
        works, _ = prepare(train, "torch", crystals[:count], forces, device, compiled=not forces)
        best_seconds(works, 2, gpu_clock)  # compiles
        times = [1e3 * best for best in best_seconds(works, GPU_ROUNDS, gpu_clock)]
        peaks = [peak_gpu_bytes(work) / 1e9 for work in works]
        for measure, (plain, fused, *compiled), unit, target in [
            (f"{what}, {count} crystals: peak memory", peaks, "GB", memory_target),
            (f"{what}: time", times, "ms", time_target),
        ]:
            rows.append(row(measure, plain, fused, unit, target))
            rows += [row(f"{measure}, plain under `torch.compile`", it, fused, unit, None) for it in compiled]
    print_table(f"`{MODELS['torch'][0]}` on {torch.cuda.get_device_name()}, with TF32:", rows)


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
        print(f"H100, {GPU_CRYSTALS} crystals, TF32 (targets: 2 in time, 3 in memory): not measured, no GPU.")


if __name__ == "__main__":
    main()
