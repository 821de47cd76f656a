"""ALIGNN's published model: its own class, the same with `fuse`, and the network of `lazygraph train`.

Run as `python -m bench.fused`, or name the parts: `cpu` and `gpu`.
"""

import copy
import time
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from bench.common import best_seconds, print_table
from bench.networks import (
    MODELS,
    Step,
    alignns_model,
    our_config,
    peak_cpu_bytes,
    predict,
    read_crystals,
    run_parts,
    train,
)
from lazygraph.alignn import Collate, fuse
from lazygraph.alignn.model import Alignn
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.benchmark.measure import Work
from lazygraph.common.tf32 import tf32_products

# The CPU gets few crystals, to end in minutes. Training on forces takes the longest.
CPU_CRYSTALS, FORCE_CRYSTALS, GPU_CRYSTALS = 8, 3, 64
CPU_ROUNDS, GPU_ROUNDS = 2, 10


def prepare(
    step: Step, backend: Any, num_crystals: int, forces: bool, device: str
) -> tuple[dict[str, Work], int]:
    """Return the step of each model, all with the same weights and graphs, and the number of triplets."""
    crystals = read_crystals()[:num_crystals]
    plain = alignns_model(backend, forces).to(device)
    models: dict[str, Any] = {"ALIGNN": plain, "With `fuse`": fuse(copy.deepcopy(plain))}
    if device != "cpu" and not forces:  # A compiled model has no second derivatives.
        models["With `torch.compile`"] = torch.compile(copy.deepcopy(plain))
    collate = Collate(backend=backend, device=device, target="formation_energy_per_atom")
    # Models write into their batch, so each gets its own.
    works: dict[str, Work] = {
        name: partial(step, model, collate(crystals)[:-1]) for name, model in models.items()
    }

    config = our_config(backend, forces)
    ours, graph = Alignn(config).to(device), NetworkGraphs(config, torch.device(device))(crystals)
    ours.load_state_dict(plain.state_dict())
    works["Our network"] = partial(step, ours, graph, forces)
    return works, len(collate(crystals)[1].edata["h"])


def compare(measure: str, models: Iterable[str], figures: list[float]) -> dict[str, str]:
    """Return a row with each model's figure, and how many times better it is than the first."""
    first, *others = figures
    cells = [f"{first:,.1f}", *(f"{figure:,.1f} ({first / figure:.2f})" for figure in others)]
    return {"Measure": measure} | dict(zip(models, cells, strict=True))


def report_cpu() -> None:
    for backend in MODELS if find_spec("dgl") else ["torch"]:
        rows = []
        for name, step, count, forces in [
            ("Training step", train, CPU_CRYSTALS, False),
            ("Prediction", predict, CPU_CRYSTALS, False),
            ("Training on forces", train, FORCE_CRYSTALS, True),
        ]:
            works, triplets = prepare(step, backend, count, forces, "cpu")
            peaks = [peak_cpu_bytes(work) / 1e3 / triplets for work in works.values()]
            times = [1e6 * best / triplets for best in best_seconds(works.values(), CPU_ROUNDS)]
            rows.append(compare(f"{name}, {count} crystals: peak memory, kB", works, peaks))
            rows.append(compare("Time, µs", works, times))
        print_table(f"`{MODELS[backend][0]}` on one CPU thread, for each triplet:", rows)


def peak_gpu_bytes(work: Work) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def gpu_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def report_gpu() -> None:
    if not torch.cuda.is_available():
        print("The part gpu is not measured: torch sees no GPU.")
        return
    # As in `lazygraph train`, only the training of a property model multiplies in TF32.
    for name, step, count, forces, uses_tf32 in [
        ("Training step", train, GPU_CRYSTALS, False, True),
        ("Prediction", predict, GPU_CRYSTALS, False, False),
        ("Training on forces", train, GPU_CRYSTALS // 2, True, False),
    ]:
        works, _ = prepare(step, "torch", count, forces, "cuda")
        with tf32_products(uses_tf32):
            best_seconds(works.values(), 2, gpu_clock)  # compiles
            times = [1e3 * best for best in best_seconds(works.values(), GPU_ROUNDS, gpu_clock)]
            peaks = [peak_gpu_bytes(work) / 1e9 for work in works.values()]
        products = "TF32" if uses_tf32 else "float32"
        title = f"{name}, {count} crystals, {products}, on {torch.cuda.get_device_name()}:"
        print_table(title, [compare("Peak memory, GB", works, peaks), compare("Time, ms", works, times)])


if __name__ == "__main__":
    run_parts({"cpu": report_cpu, "gpu": report_gpu}, need_alignn=["cpu", "gpu"])
