"""Host memory in training, on Linux: python -m bench.training_memory [store] [epochs]"""

import multiprocessing
import sys
import tempfile
import warnings
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np
import psutil

import lazygraph
from bench.footprint import MB, folder_bytes
from bench.real_data import read_data
from bench.training_data import BUILD, twice_the_largest
from lazygraph import BudgetSampler, GraphBuilder, Loader, Radius

RANKS, WORKERS = 2, 4
STORE_BYTES = 1e9
PATIENCE = 600  # seconds


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def read_in_full(store: Path, rank: int, barrier: Barrier) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    structures, build = lazygraph.load(store), GraphBuilder(Radius(2.0), device="cpu", threads=1)
    sampler = BudgetSampler(structures, build, max_atoms=6400, rank=rank, world_size=RANKS)
    loader = Loader(
        structures,
        build,
        batch_sampler=sampler,
        num_workers=WORKERS,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    for _ in loader:
        pass
    barrier.wait(PATIENCE)  # All have read,
    barrier.wait(PATIENCE)  # and have been measured.


def proportional_memory(store: Path) -> float:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(RANKS + 1)
    ranks = [context.Process(target=read_in_full, args=(store, rank, barrier)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    barrier.wait(PATIENCE)
    processes = [process for rank in ranks for process in family(psutil.Process(rank.pid))]
    assert len(processes) == RANKS * (1 + WORKERS)
    total = sum(process.memory_full_info().pss for process in processes)
    barrier.wait(PATIENCE)
    for rank in ranks:
        rank.join()
    return total


def store() -> None:
    crystals = read_data("crystals")
    with tempfile.TemporaryDirectory() as folder:
        tiny, large = Path(folder, "tiny"), Path(folder, "large")
        crystals.save(tiny)
        count = int(len(crystals) * STORE_BYTES / folder_bytes(tiny))
        crystals[np.arange(count) % len(crystals)].save(large)
        base, full = proportional_memory(tiny), proportional_memory(large)
        tiny_bytes, large_bytes = folder_bytes(tiny), folder_bytes(large)
    print(
        f"PSS of {RANKS} ranks of {WORKERS} workers: {base / MB:.0f} MB with a store of "
        f"{tiny_bytes / MB:.0f} MB, {full / MB:.0f} MB with one of {large_bytes / MB:.0f} MB "
        f"({count:,} crystals): {(full - base) / large_bytes:.2f} times the store (target 1.3)"
    )


def epochs() -> None:
    structures = read_data("crystals") + read_data("mofs")
    sampler = BudgetSampler(structures, BUILD, max_triplets=twice_the_largest(structures))
    for workers in (0, 2):
        loader = Loader(structures, BUILD, batch_sampler=sampler, num_workers=workers)
        peaks = [max(psutil.Process().memory_info().rss for _ in loader) for _ in range(20)]
        print(
            f"peak resident memory with {workers} workers: {peaks[1] / MB:.1f} MB in epoch 2, "
            f"{peaks[19] / MB:.1f} MB in epoch 20: {peaks[19] / peaks[1] - 1:+.1%} (target within 2%); "
            f"all epochs {[round(peak / MB) for peak in peaks]}"
        )


if __name__ == "__main__":
    benchmarks = {"epochs": epochs, "store": store}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
